"""Looks for cliffs: each of the CPU's schedules over odd shapes, on one thread.

    python benchmarks/shapes.py [FORM...] [--target TARGET] [--dtype DTYPE] [--points N]

A row is one form of kernel, and a column the length of its short axis. Each figure is nanoseconds for a point, so a
cliff is one that is far above its row's last.
"""

import argparse
import math
import tempfile
import time

import numpy as np

import kernelyard

WIDTHS = (2, 3, 4, 6, 9, 12, 17, 100)


def normalised(g, x):
    centred = x - g.ReduceSum(x, axis=-1, keep_dims=True) * 0.1
    return centred * g.Rsqrt(g.ReduceSum(centred * centred, axis=-1, keep_dims=True) + 1e-5)


# Each takes a graph, a maker of inputs, a long length and a short one.
FORMS = {
    "row sums": lambda g, x, n, w: g.ReduceSum(x(n, w), axis=1),
    "row maxima": lambda g, x, n, w: g.ReduceMax(x(n, w), axis=1),
    "argmax": lambda g, x, n, w: g.Argmax(x(n, w), axis=1),
    "softmax": lambda g, x, n, w: g.Softmax(x(n, w)),
    "layer norm": lambda g, x, n, w: normalised(g, x(n, w)) * x(w),
    "column sums": lambda g, x, n, w: g.ReduceSum(x(n, w), axis=0),
    "outer sums": lambda g, x, n, w: g.ReduceSum(x(w, n), axis=0),
    "middle sums": lambda g, x, n, w: g.ReduceSum(x(n // 2, w, 2), axis=1),
    "sums around": lambda g, x, n, w: g.ReduceSum(x(n // 32, 32, w), axis=(0, 2)),
    "two short axes": lambda g, x, n, w: g.ReduceSum(x(n // 3, 3, w) * x(w), axis=(1, 2)),
    "weighted total": lambda g, x, n, w: g.ReduceSum(x(n, w) * x(n, 1)),
    "scaled rows": lambda g, x, n, w: g.Tanh(x(n, w) * x(n, 1)),
    "scaled columns": lambda g, x, n, w: x(n, w) * x(w),
    "pairs": lambda g, x, n, w: g.Minimum(x(n // 32, 1, w), x(32, w)),
    "interleave": lambda g, x, n, w: g.Transpose(x(w, n), perm=[1, 0]),
    "deinterleave": lambda g, x, n, w: g.Transpose(x(n, w), perm=[1, 0]),
    "small transposes": lambda g, x, n, w: g.Transpose(x(n // 3, 3, w), perm=[0, 2, 1]),
    "concat": lambda g, x, n, w: g.Concat(x(n, w // 2), x(n, w - w // 2), axis=1),
    "pad": lambda g, x, n, w: g.PadAkg(x(n, w - 1), head=[0, 1], tail=[0, 0], pad_val=0),
    "gather rows": lambda g, x, n, w: g.Gather(x(64, w), x(n, dtype="int32"), axis=0),
    "gather columns": lambda g, x, n, w: g.Gather(x(n, w), x(w, dtype="int32"), axis=1),
    "running sums": lambda g, x, n, w: g.CumSum(x(n, w), axis=1),
}


def graph_of(form, points, width, dtype):
    g, names = kernelyard.Graph(), iter("abc")

    def new_input(*shape, dtype=dtype):
        return g.input(next(names), list(shape), dtype)

    g.output(FORMS[form](g, new_input, points // width, width))
    return g


def processor_seconds(program):
    arguments, best = [np.ones(x.shape, x.dtype) for x in program.inputs], math.inf
    for _ in range(8):
        start = time.thread_time()
        program(*arguments)
        best = min(best, time.thread_time() - start)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("forms", nargs="*", metavar="FORM", help=", ".join(FORMS))
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--points", type=int, default=60_000)
    options = parser.parse_args()
    forms = options.forms or list(FORMS)
    graphs = [graph_of(form, options.points, width, options.dtype) for form in forms for width in WIDTHS]
    with tempfile.TemporaryDirectory() as cache:
        programs = iter(kernelyard.build(graphs, options.target, cache, threads=1).programs)
    print(" " * 18 + "".join(f"{width:7}" for width in WIDTHS))
    for form in forms:
        times = (processor_seconds(next(programs)) * 1e9 / options.points for _ in WIDTHS)
        print(f"{form:18}" + "".join(f"{it:7.2f}" for it in times))


if __name__ == "__main__":
    main()
