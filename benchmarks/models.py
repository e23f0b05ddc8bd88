"""A Hugging Face model under kernelyard and its peers. A ratio is the peer's time over ours.

    python benchmarks/models.py torch distilbert/distilgpt2
    python benchmarks/models.py onnx Xenova/all-MiniLM-L6-v2 --json

"cold" and "warm" are the seconds from a loaded model (for ONNX, a downloaded file) to its first result, with an empty
and a full cache. Each is measured in a new process. "call" is the best later call. It needs `transformers` for
`torch`, and `huggingface_hub` and `onnxruntime` for `onnx`.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from timing import best_seconds, hold_pytorch_to, machine

PEERS = {"torch": ("eager", "inductor"), "onnx": ("onnxruntime",)}
MEASURES = ("cold", "warm", "call")


def on_gpu(job):
    return job.target.startswith("cuda") and job.target != "cuda:interpreter"


def tokens(job):
    return np.random.default_rng(1).integers(5, 1000, (job.batch, job.tokens))


def reals(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def torch_starter(job, contender):
    """Loads the model. The function that it returns compiles it, and returns one that calls it."""
    hold_pytorch_to(job.target)
    # transformers would take kernels.py, in this folder, for its own package of that name.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(1)
    device = "cuda" if on_gpu(job) else "cpu"
    model = transformers.AutoModel.from_pretrained(job.model, dtype=torch.float32).to(device).eval()
    config, config.use_cache = model.config, False
    samples = {
        "input_ids": lambda: tokens(job),
        "pixel_values": lambda: reals(job.batch, 3, job.side, job.side),
        "input_features": lambda: reals(job.batch, config.num_mel_bins, 2 * config.max_source_positions),
        "input_values": lambda: reals(job.batch, 16000),
    }
    x = torch.from_numpy(samples[model.main_input_name]()).to(device)
    model = model.get_encoder() if config.is_encoder_decoder else model

    def start():
        options = {"target": job.target} if contender == "kernelyard" else None
        forward = model if contender == "eager" else torch.compile(model, backend=contender, options=options)

        @torch.no_grad()
        def call():
            return forward(x)[0].cpu()

        return call

    return start


def onnx_feed(path, job):
    """An argument for each input. An open size is the batch on the first axis, and the length or side on others."""
    import onnx

    graph = onnx.load(path, load_external_data=False).graph
    feed, weights = {}, {it.name for it in graph.initializer}
    for it in (it for it in graph.input if it.name not in weights):
        kind = it.type.tensor_type
        dtype, rank = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type), len(kind.shape.dim)
        usual = (job.batch, 3, job.side, job.side) if rank == 4 else (job.batch, *[job.tokens] * (rank - 1))
        shape = [size.dim_value or default for size, default in zip(kind.shape.dim, usual, strict=False)]
        values = tokens(job) if it.name == "input_ids" else np.full(shape, "mask" in it.name)
        feed[it.name] = (reals(*shape) if dtype.kind == "f" else values).astype(dtype)
    return feed


def onnx_starter(job, contender):
    def start():
        if contender == "kernelyard":
            import kernelyard

            [program] = kernelyard.build(job.path, target=job.target).programs
            return lambda: program(**job.feed)[0]
        import onnxruntime

        provider = "CUDAExecutionProvider" if on_gpu(job) else "CPUExecutionProvider"
        session = onnxruntime.InferenceSession(job.path, providers=[provider])
        return lambda: session.run(None, job.feed)[0]

    return start


def measure(job, contender, folder):
    """The seconds to the first result, the best call, and the result. Every cache is kept in `folder`."""
    for name in ("KERNELYARD_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR"):
        os.environ[name] = folder
    start = {"torch": torch_starter, "onnx": onnx_starter}[job.kind](job, contender)
    began = time.perf_counter()
    call = start()
    result = call()
    ready = time.perf_counter() - began
    return ready, best_seconds(call, job.seconds), np.asarray(result)


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, *arguments).result()


def compare(job):
    rows, reference = {}, None
    for contender in (*job.peers, "kernelyard"):
        with tempfile.TemporaryDirectory() as folder:
            (cold, call, first), (warm, again, second) = (in_new_process(job, contender, folder) for _ in range(2))
        reference = first if reference is None else reference
        error = max(float(np.abs(it - reference).max() / np.abs(reference).max()) for it in (first, second))
        rows[contender] = {"cold": cold, "warm": warm, "call": min(call, again), "error": error}
    ours = rows["kernelyard"]
    return {
        "model": job.model,
        "target": job.target,
        "machine": machine(),
        "seconds": rows,
        "ratios": {peer: {key: rows[peer][key] / ours[key] for key in MEASURES} for peer in job.peers},
        "agree": all(row["error"] < 1e-3 for row in rows.values()),
    }


def show(outcome):
    print(f"{outcome['model']} on {outcome['target']} ({outcome['machine']})")
    print(f"{'':12} {'cold s':>8} {'warm s':>8} {'call ms':>9} {'error':>8}   ratios: {', '.join(MEASURES)}")
    for name, row in outcome["seconds"].items():
        ratios = ", ".join(f"{ratio:.2f}" for ratio in outcome["ratios"].get(name, {}).values())
        print(
            f"{name:12} {row['cold']:8.2f} {row['warm']:8.2f} {row['call'] * 1e3:9.2f} {row['error']:8.0e}   {ratios}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=PEERS)
    parser.add_argument("model", help="a name on Hugging Face, or a local folder (torch) or file (onnx)")
    parser.add_argument("--target", default="cpu", help="a cuda target puts the peers on the GPU too")
    parser.add_argument("--peers", nargs="+", help="by default all; results are compared with the first one's")
    parser.add_argument("--file", default="onnx/model.onnx", help="the ONNX file in the model's repository")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--side", type=int, default=224, help="of an image")
    parser.add_argument("--seconds", type=float, default=2, help="for which each process repeats the call")
    parser.add_argument("--json", action="store_true")
    job = parser.parse_args()
    job.peers = job.peers or PEERS[job.kind]
    if not set(job.peers) <= set(PEERS[job.kind]):
        parser.error(f"the peers for {job.kind} are: {', '.join(PEERS[job.kind])}")
    if job.kind == "onnx":
        from huggingface_hub import hf_hub_download

        job.path = job.model if job.model.endswith(".onnx") else hf_hub_download(job.model, job.file)
        job.feed = onnx_feed(job.path, job)
    outcome = compare(job)
    if job.json:
        print(json.dumps(outcome))
    else:
        show(outcome)
    return int(not outcome["agree"])


if __name__ == "__main__":
    sys.exit(main())
