"""Small graphs for the tests of sessions. They share a few kernels."""

import numpy as np

import kernelyard

X = np.float32([[1, 2], [3, 4]])


def scaled(shape=(2,), dtype="float32", **stated):
    """x * w."""
    g = kernelyard.Graph("scaled")
    g.output(g.input("x", ["n", *shape], dtype) * g.parameter("w", shape, dtype, **stated))
    return g


def summing(size=2):
    """Adds its argument to w, and returns the new w."""
    g = kernelyard.Graph("summing")
    w = g.parameter("w", [size], value=0)
    g.output(g.Assign(w, w + g.input("step", [size])))
    return g


def holding(arrays):
    """Returns a parameter like each array, and so needs no kernel."""
    g = kernelyard.Graph("holding")
    g.output(*(g.parameter(name, array.shape, array.dtype) for name, array in arrays.items()))
    return g


def held(session):
    return {name: array.tolist() for name, array in session.parameters().items()}
