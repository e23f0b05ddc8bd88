import random

import numpy as np
import pytest
from networks import TO_NCHW, Network, arguments_for, mobilenet, resnet18, stated
from passes import assert_runnable, contents

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.c.family import CPU
from kernelyard.backends.ir.evaluate import evaluate
from kernelyard.orchestrator.passes.cluster import OpFilter
from kernelyard.orchestrator.passes.fuse import fuse
from kernelyard.orchestrator.passes.layout import lay_out
from kernelyard.orchestrator.passes.simplify import simplify


def transposes(graph):
    """Those of weights aside."""
    return [op for op in graph.ops if op.name == "Transpose" and not op.inputs[0].name.startswith("w")]


def assert_same(before, after):
    assert_runnable(after)
    arguments = arguments_for(before)
    expected, found = (evaluate(graph, arguments, rounding=False) for graph in (before, after))
    for tensor, value in expected.items():
        np.testing.assert_allclose(found[tensor], value, rtol=1e-6, atol=1e-9, strict=True)


@pytest.mark.parametrize(("network", "batch"), [(resnet18, 1), (resnet18, "n"), (mobilenet, 1), (mobilenet, 2)])
def test_a_network_keeps_one_transpose_and_its_convolutions_take_their_epilogues(network, batch):
    before = stated(network(batch, 32))
    after = fuse(before, CPU, OpFilter())
    assert [op.inputs[0].name for op in transposes(after)] == ["x"]
    assert_same(before, after)
    for node in after.nodes:
        assert not any(op.name == "Conv2D" and op.output in node.outputs for op in node.ops)
    relus = [node for node in after.nodes if any(op.origin.name == "ReLU" for op in node.ops)]
    assert relus
    assert all(any(op.name == "Conv2D" for op in node.ops) for node in relus)


def test_pads_slices_and_concatenated_channels_stay_in_the_convolutions_order():
    g = Network("branches")
    x = g.input("x", ["n", 3, 5, 6])
    y = g.Concat(g.ReLU(g.conv(x, 4, 3)), g.conv(x, 2, 1), x, axis=1)
    y = g.StridedSlice(y, begin=[0, 2], end=[0, 7], begin_mask=1, end_mask=1)
    y = g.UnPadAkg(g.PadAkg(y, head=[0, 0, 1, 2], tail=[0, 1, 0, 0], pad_val=1.5), tail=[0, 0, 0, 1])
    g.output(g.Tanh(g.conv(y, 5, 3) + g.weight(5, 1, 1)))
    before = stated(g)
    after = fuse(before, CPU, OpFilter())
    assert len(transposes(after)) == 2
    assert any({"Conv2D", "Tanh"} <= set(names) for names in contents(after))
    assert_same(before, after)


def test_lookups_and_slices_of_channels_keep_the_order_at_any_image_size():
    g = Network("resized")
    y = g.Gather(g.conv(g.input("x", [2, 3, "h", "w"]), 6, 1), np.array([0, 0, -1]), axis=3)
    y = g.StridedSlice(y, begin=[0, 2], end=[0, 5], begin_mask=1, end_mask=1)
    g.output(g.conv(y, 5, 1))
    before = stated(g)
    after = fuse(before, CPU, OpFilter())
    assert len(transposes(after)) == 2
    assert_same(before, after)


@pytest.mark.parametrize(("fill", "pads"), [(0.0, 0), (-0.0, 1), (1.0, 1)])
def test_a_convolution_takes_over_a_padding_with_zeros(fill, pads):
    g = Network("padded")
    x = g.conv(g.input("x", [2, 3, 7, 6]), 4, 3)
    g.output(g.conv(g.PadAkg(x, head=[0, 0, 0, 2], tail=[0, 0, 1, 3], pad_val=fill), 5, 3, 2))
    before = stated(g)
    after = fuse(before, CPU, OpFilter())
    assert [op.name for op in after.ops].count("Pad") == pads
    assert_same(before, after)


def test_attention_is_left_as_it_is():
    g = Network("attention")
    q, k, v = (g.Transpose(g.input(name, [2, 9, 4, 8]), perm=[0, 2, 1, 3]) for name in "qkv")
    scores = g.BatchMatMul(q * 0.3, k, transpose_b=True) + g.input("mask", [9, 9])
    g.output(g.Transpose(g.BatchMatMul(g.Softmax(scores, axis=-1), v), perm=[0, 2, 1, 3]))
    before = simplify(stated(g))
    assert lay_out(before).ops == before.ops


def random_graph(seed):
    rng = random.Random(seed)
    g = Network("random")
    sizes = [rng.choice([1, 2, 3, 3, "n"]) for _ in range(4)]
    values = [g.Transpose(g.input("x", sizes), perm=TO_NCHW)]

    def some(x):
        return [rng.randrange(2) for _ in x.shape]

    def side(x):
        shape = [size if isinstance(size, int) and rng.random() < 0.6 else 1 for size in x.shape][rng.randrange(3) :]
        return (
            g.weight(*shape, kind="b") if rng.random() < 0.7 else np.random.default_rng(seed).random(shape, "float32")
        )

    def axis(x):
        return rng.randrange(len(x.shape))

    steps = [
        *[lambda x: g.Transpose(x, perm=rng.sample(range(len(x.shape)), len(x.shape)))] * 3,
        *[lambda x: g.conv(x, 3, rng.choice([1, 3])) if isinstance(x.shape[1], int) else x] * 2,
        g.Tanh,
        lambda x: x + side(x),
        lambda x: x * rng.choice(values),
        lambda x: g.Select(x > side(x), x, 0.5),
        lambda x: g.BroadcastTo(side(x), shape=x.shape) - x,
        lambda x: g.Concat(x, rng.choice([x, *values[-2:]]), axis=axis(x)),
        lambda x: g.PadAkg(x, head=some(x), tail=some(x), pad_val=2),
        lambda x: g.UnPadAkg(x, tail=[int(size == 3) for size in x.shape]),
        lambda x: g.ReduceSum(x, axis=sorted({axis(x), axis(x)}), keep_dims=len(x.shape) < 4 or rng.random() < 0.5),
        lambda x: g.StridedSlice(x, begin=some(x), end=[9] * len(x.shape), strides=[1 + it for it in some(x)]),
        lambda x: g.StridedSlice(x, begin=[0, 0], end=[0, 0], strides=[1, -1], begin_mask=3, end_mask=3),
        lambda x: (
            g.Window(x, shape=[1 + it for it in some(x)], strides=[rng.randrange(4) for _ in x.shape], offset=1)
            if all(isinstance(size, int) for size in x.shape)
            else x
        ),
        lambda x: g.CumSum(x, axis=axis(x)),
        lambda x: g.Softmax(x, axis=axis(x)),
    ]
    while len(values) < 14:
        x = rng.choice(values[-2:])
        try:
            values.append(rng.choice(steps)(x))
        except InputError:
            continue
    g.output(values[-1], rng.choice(values))
    return stated(g)


def test_random_graphs_keep_their_results_and_gain_no_transposes():
    checked = fewer = 0
    for seed in range(150):
        before = simplify(random_graph(seed))
        try:
            evaluate(before, arguments_for(before))
        except InputError:
            continue  # its dynamic size does not fit
        after = lay_out(before)
        assert_same(before, after)
        old, new = ([op.name for op in graph.ops].count("Transpose") for graph in (before, after))
        assert new <= old, seed
        checked, fewer = checked + 1, fewer + (new < old)
    assert checked > 100
    assert fewer > 50
