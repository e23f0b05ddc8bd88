"""A plan checks few ops, and refuses what checking them all would."""

import random

import pytest
from graphs import graph_of

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dimensions import check_op
from kernelyard.backends.ir.graph import Op, Tensor
from kernelyard.backends.ir.ops import PRIMITIVES
from kernelyard.backends.ir.sizes import Resolved, derive, symbol
from kernelyard.backends.plan.checks import ops_to_check

NAMES = "kmn"


def test_repeated_layers_are_checked_once():
    def layers(g):
        x = g.input("n", 4)
        for _ in range(50):
            x = g.Tanh(g.Add(x, x))
        return x

    assert [op.name for op in ops_to_check(graph_of(layers).ops)] == ["Add"]


def random_ops(chance):
    """On tensors of four axes."""
    k, m, n = map(symbol, NAMES)
    sizes = [1, 1, 2, 4, k, m, n, n, 2 * n, derive("sub", m, 2)]
    tensors = [Tensor("x", "float32", tuple(chance.choices([1, 2, 4, k, m, n], k=4))) for _ in range(3)]
    for number in range(120):
        x, y = chance.choices(tensors, k=2)
        shape = tuple(chance.choices(sizes, k=4))
        weights = Tensor("w", "float32", (chance.choice([2, 4]), chance.choice([1, 3]), 2, chance.choice([1, 2, 4])))
        slide = {"stride": (chance.choice([1, 2]), 1), "dilation": (1, 1), "pads": (0, 0, 0, 1), "groups": 1}
        name, inputs, attributes = chance.choice(
            [
                ("Add", (x, y), {}),
                ("Neg", (x,), {}),
                ("Cast", (x,), {"dtype": "float64"}),
                ("Reshape", (x,), {"shape": tuple(chance.sample(x.shape, 4))}),
                ("Reshape", (x,), {"shape": shape}),
                ("BroadcastTo", (x,), {"shape": shape}),
                ("Transpose", (x,), {"perm": tuple(chance.sample(range(4), 4))}),
                ("ReduceSum", (x,), {"axes": (chance.randrange(4),), "keep_dims": True}),
                ("Concat", (x, y), {"axis": chance.randrange(4)}),
                ("MatMul", (x, y), {"transpose_a": False, "transpose_b": True, "panel": 0, "dtype": "float32"}),
                ("Conv2D", (x, weights), slide | {"dtype": "float32"}),
            ]
        )
        try:
            shape = PRIMITIVES[name].shape(*[it.shape for it in inputs], **attributes)
            tensors.append(Tensor(f"t{number}", attributes.get("dtype", x.dtype), shape))
        except InputError:
            continue
        yield Op(name, inputs, attributes, tensors[-1])


def refusal(ops, sizes):
    try:
        for op in ops:
            check_op(op, sizes)
    except InputError as error:
        return str(error)
    return None


@pytest.mark.parametrize("seed", range(20))
def test_the_same_op_refuses_the_same_sizes(seed):
    chance = random.Random(seed)
    ops = list(random_ops(chance))
    assert len(ops_to_check(ops)) < len(ops)
    for _ in range(20):
        sizes = Resolved({name: chance.choice([0, 1, 1, 2, 2, 3, 4, 2**22, 2**44]) for name in NAMES})
        # Without the ops that fail, and what they feed, later ones get their turn.
        kept, dropped = [], set()
        for op in ops:
            if not dropped.isdisjoint(op.inputs):
                dropped.add(op.output)
            elif expected := refusal([op], sizes):
                assert refusal(ops_to_check([*kept, op]), sizes) == expected
                dropped.add(op.output)
            else:
                kept.append(op)
