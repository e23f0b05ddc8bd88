"""A node that is like an earlier one is not lowered again, and gets just what lowering it would give."""

import numpy as np

from kernelyard.backends.ir.graph import Node, Tensor, apply
from kernelyard.backends.ir.sizes import symbol
from kernelyard.backends.loops.lower import lower
from kernelyard.backends.loops.repeats import LoweringCache


def node(rows=4, scalar=0.0, dtype="float32", axes=(1,), twice=False, both=False, weight=1):
    x = Tensor("x", dtype, (rows, 4))
    other = x if twice else Tensor("w", dtype, x.shape, None if rows != 4 else np.full((4, 4), weight, dtype))
    times = apply("Mul", [x, other], "times")
    plus = apply("Add", [times.output, Tensor("c", dtype, (), np.array(scalar, dtype))], "plus")
    total = apply("ReduceSum", [plus.output], "total", axes=axes, keep_dims=False)
    return Node("n", (times, plus, total), (total.output, *[plus.output] * both))


def test_only_nodes_that_differ_are_lowered():
    differences = [{}, {"rows": 5}, {"rows": symbol("n")}, {"scalar": -0.0}, {"scalar": 2}, {"dtype": "int32"}]
    differences += [{"axes": (0,)}, {"twice": True}, {"both": True}]
    lowered = []
    cache = LoweringCache(lambda it: lowered.append(it) or lower(it))
    for it in [node(**difference, weight=weight) for weight in (1, 2) for difference in differences]:
        assert cache(it) == lower(it)
    assert len(lowered) == len(differences)
