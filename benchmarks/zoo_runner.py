"""One runtime on one model, for `zoo.py`. It imports nothing but NumPy before the clock starts."""

import os
import re
import sys
import time
from pathlib import Path

import numpy as np

CORES = len(os.sched_getaffinity(0))


def onnxruntime(model, cache):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    from onnxruntime import InferenceSession, SessionOptions

    options = SessionOptions()
    options.intra_op_num_threads = CORES
    session = InferenceSession(model, options)
    return lambda feed: session.run(None, feed)


def openvino(model, cache):
    from openvino import Core

    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": CORES, "ENABLE_HYPER_THREADING": True}
    request = Core().compile_model(model, "CPU", {**options, "CACHE_DIR": cache}).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True).to_tuple()


def kernelyard(model, cache):
    from kernelyard import build

    [program] = build(model, cache_dir=cache).programs
    return lambda feed: program(**feed)


RUNTIMES = {it.__name__: it for it in (onnxruntime, openvino, kernelyard)}


def main(runtime, model, folder, seconds):
    """Prints the seconds to a first result, those of the best later call, and the peak of resident megabytes."""
    feed = dict(np.load(f"{folder}/feed.npz"))
    began = time.perf_counter()
    call = RUNTIMES[runtime](model, f"{folder}/{runtime}")
    results = [np.array(it) for it in call(feed)]
    marks = [time.perf_counter()]
    while len(marks) < 4 or marks[-1] < marks[0] + float(seconds):
        call(feed)
        marks.append(time.perf_counter())
    # getrusage would count what the parent held when it forked.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024
    np.savez(f"{folder}/{runtime}.npz", *results)
    print(marks[0] - began, np.diff(marks).min(), peak)


if __name__ == "__main__":
    main(*sys.argv[1:])
