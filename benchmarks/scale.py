"""How a whole cold build's time and memory grow with ten times the nodes, each in a process of its own.

python benchmarks/scale.py [NODES]
"""

import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from timing import machine

import kernelyard

UNARY, BINARY = ["Neg", "Abs", "Tanh", "Exp", "Sqrt", "Floor"], ["Add", "Sub", "Mul", "Maximum", "Minimum"]


def document(count, fused):
    """A deep graph with long skips. Its nodes are six random ops each, so nearly every one is another kernel."""
    choose, nodes, results = random.Random(0).choice, [], ["x"]
    for number in range(count):
        ops, last = [], results[-1]
        for step in range(6):
            op = choose(BINARY if step % 2 else UNARY)
            ops.append({"op": op, "inputs": [last, choose(results)][: 1 + step % 2], "output": f"t{number}_{step}"})
            last = ops[-1]["output"]
        nodes.append({"name": f"node{number}", "ops": ops})
        results.append(last)
    work = {"nodes": nodes} if fused else {"ops": [op for node in nodes for op in node["ops"]]}
    return {"inputs": [{"name": "x", "dtype": "float32", "shape": [256]}], "outputs": results[-1:], **work}


def build(folder, count, fused):
    """Seconds and bytes, beyond those of a first small build."""
    for name, nodes in (("first", 2), ("second", count)):
        Path(folder, f"{name}.json").write_text(json.dumps(document(nodes, fused)))
    kernelyard.build(Path(folder, "first.json"), cache_dir=folder, executor="local")
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    summary = kernelyard.build(Path(folder, "second.json"), cache_dir=folder, executor="local").summary
    return (
        time.perf_counter() - start,
        1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before),
        summary.unique,
    )


def main(nodes=1000):
    print(machine())
    for fused in (True, False):
        figures = []
        for count in (int(nodes), 10 * int(nodes)):
            with (
                tempfile.TemporaryDirectory() as folder,
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
            ):
                figures.append(process.submit(build, folder, count, fused).result())
            seconds, memory, kernels = figures[-1]
            kind = "given" if fused else "unfused"
            print(f"{kind:8}{count:7,} nodes {kernels:7,} kernels {seconds:7.2f} s {memory / 1e6:7.1f} MB")
        print("growth: time {:.1f}, memory {:.1f}".format(*(b / a for a, b in zip(*figures, strict=True))))


if __name__ == "__main__":
    main(*sys.argv[1:])
