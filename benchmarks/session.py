"""What one `Session.run` costs beyond its kernels, beside a bare call of the same program.

The kernels work on four elements, so nearly all of either time is overhead.
"""

import argparse
from functools import partial

import numpy as np
from timing import machine, race

import kernelyard

SIZE, CALLS = 4, 1000


def graph(parameters, kind):
    g = kernelyard.Graph(kind)
    x = y = g.input("x", [SIZE])
    for number in range(parameters):
        w = g.parameter(f"w{number}", [SIZE], value=1)
        y = y + (g.Assign(w, w * x) if kind == "assigning" else w)
    g.output(*((y, (x, 1)) if kind == "nested" else (y,)))
    return g


def repeated(call, *arguments):
    for _ in range(CALLS):
        call(*arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parameters", type=int, nargs="+", default=[1, 10, 100])
    counts = parser.parse_args().parameters
    print(f"{machine()}; microseconds a call")
    print(f"{'phase':<10} {'parameters':>10} {'program':>8} {'run':>8} {'extra':>8}")
    x = np.ones(SIZE, "float32")
    for kind in ("reading", "assigning", "nested"):
        for count in counts:
            session, g = kernelyard.Session(), graph(count, kind)
            session.compile("step", g)
            [program] = kernelyard.build(g).programs
            calls = (
                partial(repeated, program, x, *session.parameters().values()),
                partial(repeated, session.run, "step", x),
            )
            bare, run = (seconds / CALLS * 1e6 for seconds in race(*calls))
            print(f"{kind:<10} {count:>10} {bare:>8.2f} {run:>8.2f} {run - bare:>8.2f}")


if __name__ == "__main__":
    main()
