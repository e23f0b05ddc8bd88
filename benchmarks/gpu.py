"""Checks kernelyard's kernels on this machine's NVIDIA GPU, then races them against Inductor and a device copy.

    python benchmarks/gpu.py [PATH...] [--every N]

Without paths it uses its own graphs. "GPU" is the time of one call among many that a CUDA graph replays; "call" is the
wall time of one call from Python. "copy" moves as many bytes as the graph's inputs, outputs and updates hold.
It needs a CUDA build of PyTorch, and exits with 1 if any result is wrong.
"""

import argparse
import json
import math
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

import torch
from aten import can_race, in_torch
from torch._dynamo.exc import TorchDynamoException

import kernelyard
from kernelyard.backends.base.errors import KernelyardError
from kernelyard.backends.ir.dimensions import shape_at
from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.ir.ops import Kind
from kernelyard.orchestrator.runtime.program import Program
from kernelyard.orchestrator.runtime.verify import Verdict, random_arguments, verify

# Smaller kernels are timed mostly in the GPU's cache, or by their launch.
LARGE_BYTES = 2**27
CALLS, REPLAYS = 10, 5


class Times(NamedTuple):
    """Seconds per call."""

    gpu: float
    call: float


class Race(NamedTuple):
    ours: Times
    inductor: Times
    copy: Times
    large_elementwise: bool


def own_graphs() -> dict[str, Any]:
    """Graph JSON for the kinds of kernel that training and inference spend their time in."""

    def graph(dtype: str, shapes: list[list[int]], *ops: tuple[str, list[Any], dict[str, Any]]) -> dict[str, Any]:
        inputs = [{"name": name, "dtype": dtype, "shape": shape} for name, shape in zip("xyz", shapes, strict=False)]
        steps = [{"op": op, "inputs": given, "output": f"t{n}", **more} for n, (op, given, more) in enumerate(ops)]
        return {"inputs": inputs, "outputs": [steps[-1]["output"]], "nodes": [{"name": "node", "ops": steps}]}

    def attention(dtype: str, query: list[int], keys: list[int], causal: bool) -> dict[str, Any]:
        return graph(dtype, [query, keys, keys], ("nn.Attention", ["x", "y", "z"], {"causal": causal}))

    def product(dtype: str, rows: int, depth: int, columns: int) -> dict[str, Any]:
        return graph(dtype, [[rows, depth], [columns, depth]], ("MatMul", ["x", "y"], {"transpose_b": True}))

    big, rows = [16384, 2048], {"axis": 1, "keep_dims": True}
    softmax = [("ReduceMax", ["x"], rows), ("Sub", ["x", "t0"], {}), ("Exp", ["t1"], {}), ("ReduceSum", ["t2"], rows)]
    return {
        "axpy": graph("float32", [big, big], ("Mul", ["x", 0.9], {}), ("Add", ["t0", "y"], {})),
        "axpy_small": graph("float32", [[4096], [4096]], ("Mul", ["x", 0.9], {}), ("Add", ["t0", "y"], {})),
        "bias_tanh_half": graph("float16", [big, big[1:]], ("Add", ["x", "y"], {}), ("Tanh", ["t0"], {})),
        "softmax": graph("float32", [big], *softmax, ("Div", ["t2", "t3"], {})),
        "column_sums": graph("float32", [big], ("ReduceSum", ["x"], {"axis": 0})),
        "norm": graph("float32", [big], ("Mul", ["x", "x"], {}), ("ReduceSum", ["t0"], {}), ("Sqrt", ["t1"], {})),
        "transpose": graph("float32", [big], ("Transpose", ["x"], {"perm": [1, 0]})),
        "linear_relu_half": graph(
            "float16",
            [[2048, 1024], [1024, 4096], [4096]],
            ("MatMul", ["x", "y"], {}),
            ("Add", ["t0", "z"], {}),
            ("Maximum", ["t1", 0.0], {}),
        ),
        "product_bfloat16": product("bfloat16", 2048, 2048, 4096),
        "one_row_bfloat16": product("bfloat16", 1, 576, 16384),
        "attention_bfloat16": attention("bfloat16", [8, 12, 512, 64], [8, 12, 512, 64], causal=False),
        "causal_attention_half": attention("float16", [1, 9, 4096, 64], [1, 9, 4096, 64], causal=True),
        "causal_attention": attention("float32", [1, 9, 2048, 64], [1, 9, 2048, 64], causal=True),
        "grouped_attention_bfloat16": attention("bfloat16", [2, 32, 1024, 128], [2, 8, 1024, 128], causal=True),
        "decoding_attention_bfloat16": attention("bfloat16", [1, 32, 1, 128], [1, 8, 4096, 128], causal=False),
    }


def checked(program: Program, max_elements: int) -> Verdict:
    """A launch that fails counts as wrong, under its file's name."""
    try:
        return verify(program, max_elements)
    except KernelyardError as error:
        return Verdict(str(program.path), str(error))


def timed(call: Callable[[], object]) -> Times:
    """The best of several rounds, after a call that compiles or loads."""
    call()
    with torch.cuda.graph(replay := torch.cuda.CUDAGraph()):
        for _ in range(CALLS):
            call()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    on_gpu = on_host = math.inf
    for _ in range(REPLAYS):
        start.record()
        replay.replay()
        end.record()
        torch.cuda.synchronize()
        on_gpu = min(on_gpu, start.elapsed_time(end) / 1000)
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        torch.cuda.synchronize()
        on_host = min(on_host, time.perf_counter() - began)
    return Times(on_gpu / CALLS, on_host / CALLS)


def as_tensor(array: Any) -> torch.Tensor:
    """PyTorch takes NumPy's bfloat16 only as its bits."""
    narrow = array.dtype.name == "bfloat16"
    return torch.from_numpy(array.view("int16")).view(torch.bfloat16) if narrow else torch.from_numpy(array)


def race(program: Program) -> Race:
    """Time one program, Inductor's version of it, and the copy."""
    graph = program.lowered.graph
    arguments = [as_tensor(array).cuda() for array in random_arguments(graph, {}, signed=False)]
    tensors = [x for x in (*graph.inputs, *graph.outputs, *graph.updates) if x not in graph.placeholders]
    moved = sum(math.prod(shape_at(x, {})) * ITEMSIZE[x.dtype] for x in tensors)
    source, target = (torch.ones(moved // 8 + 1, device="cuda") for _ in range(2))
    torch.compiler.reset()
    inductor = torch.compile(in_torch(graph, arguments), fullgraph=True, dynamic=False)
    calls = (partial(program, *arguments), partial(inductor, *arguments), partial(target.copy_, source))
    elementwise = all(op.kind is Kind.ELEMENTWISE or op.name in ("Reshape", "BroadcastTo") for op in graph.ops)
    return Race(*map(timed, calls), elementwise and moved >= LARGE_BYTES)


def report(races: Sequence[Race]) -> None:
    """Geometric means. A ratio above 1 has kernelyard ahead."""
    for clock in Times._fields if races else ():
        ratio = geometric_mean(getattr(it.inductor, clock) / getattr(it.ours, clock) for it in races)
        print(f"Inductor's {clock} time over ours: {ratio:.2f} on {len(races)} graphs")
    if large := [it.copy.gpu / it.ours.gpu for it in races if it.large_elementwise]:
        print(
            f"large elementwise kernels: {geometric_mean(large):.0%} of copy bandwidth on {len(large)}; the goal is 85%"
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="*", type=Path, help="descriptions, graph files or folders")
    parser.add_argument("--every", type=int, default=1, help="race every Nth graph; all are verified")
    parser.add_argument("--max-elements", type=int, default=2**25, help="larger graphs are not verified or raced")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "This needs an NVIDIA GPU and a CUDA build of PyTorch.\n")
    with tempfile.TemporaryDirectory() as folder:
        for name, document in ({} if options.paths else own_graphs()).items():
            Path(folder, f"{name}.json").write_text(json.dumps(document))
        programs = [
            it for it in kernelyard.build(options.paths or folder, target="cuda", executor="local").programs if it
        ]
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")

    verdicts = {program: checked(program, options.max_elements) for program in programs}
    wrong = [verdict for verdict in verdicts.values() if verdict.fault]
    for verdict in wrong:
        print(f"{verdict.path}: {verdict.fault}")
    print(f"{len(programs)} built, {sum(not it.skipped for it in verdicts.values())} run, {len(wrong)} wrong")

    races = []
    print(f"{'GPU microseconds':48} {'kernelyard':>10} {'Inductor':>10} {'copy':>10}")
    right = [program for program, verdict in verdicts.items() if not verdict.fault and not verdict.skipped]
    for program in [program for program in right if can_race(program.lowered.graph)][:: options.every]:
        name = f"{program.path.stem:48.48}"
        try:
            races.append(result := race(program))
        except (NotImplementedError, TorchDynamoException) as error:
            print(name, f"not raced: PyTorch raised {type(error).__name__}", flush=True)
            continue
        times = (result.ours, result.inductor, result.copy)
        print(name, *(f"{it.gpu * 1e6:10.1f}" for it in times), flush=True)
    report(races)
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
