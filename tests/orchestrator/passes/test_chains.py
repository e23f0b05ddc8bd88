"""Chains are found, and split with the same results, as the evaluator sees it."""

import random
from itertools import groupby

import numpy as np
import pytest
from networks import TO_NHWC, Network, arguments_for, mobilenet, random_chain, resnet18, stated
from passes import assert_runnable, contents

from kernelyard.backends.api import Interrupted
from kernelyard.backends.c.family import CPU
from kernelyard.backends.ir.evaluate import evaluate
from kernelyard.backends.loops.lower import lower
from kernelyard.backends.plan.devices import portions
from kernelyard.orchestrator.passes.chains import ChainSplitter
from kernelyard.orchestrator.passes.cluster import OpFilter
from kernelyard.orchestrator.passes.fuse import fuse
from kernelyard.orchestrator.passes.parts import ROWS
from kernelyard.orchestrator.passes.split import split
from kernelyard.orchestrator.passes.strips import Strips

ALWAYS = Strips(strip_bytes=512, least_bytes=0, margin=0)


def divided(graph, *shares, strips=None, **ops):
    splitter = ChainSplitter(shares or (1,), strips)
    after = fuse(graph, CPU, OpFilter(**ops), splitter=splitter)
    assert_runnable(after)
    return after, splitter.decisions


def assert_same(before, after):
    arguments = arguments_for(before)
    expected, found = (evaluate(graph, arguments, rounding=False) for graph in (before, after))
    for tensor, value in expected.items():
        np.testing.assert_allclose(found[tensor], value, rtol=1e-6, atol=1e-7, strict=True)


def assert_independent(graph):
    """Devices come in order, and none reads what another makes."""
    for placed, run in groupby(graph.nodes, key=lambda node: node.device is not None):
        nodes = list(run) if placed else []
        makers = {x: node.device for node in nodes for x in node.outputs}
        assert [node.device for node in nodes] == sorted(node.device for node in nodes)
        assert {node.device for node in nodes} == set(range(len(graph.shares) * placed))
        assert all(makers.get(x, it.device) == it.device for it in nodes for op in it.ops for x in op.inputs)


def line(shape, *layers):
    """Convolutions in NHWC, each given as filters, window and attributes."""
    g = Network("line")
    x = g.input("x", shape)
    for filters, window, attributes in layers:
        weights = g.weight(filters, window, window, x.shape[3] // attributes.get("groups", 1))
        x = g.ReLU(g.Conv2D(x, weights, **attributes) + g.weight(filters, kind="b"))
    g.output(x)
    return stated(g)


SAME = (4, 3, {"pad_list": [1] * 4})


def test_random_chains_give_the_same_results_in_parts_that_read_no_needless_row():
    by_rows = 0
    for seed in range(80):
        before = stated(random_chain(seed))
        after, [decision] = divided(before, *random.Random(seed).choice([(1, 1), (1, 1, 1), (3, 1), (1, 5, 2)]))
        assert len(decision.chain) == [op.name for op in before.ops].count("Conv2D")
        assert_same(before, after)
        assert_independent(after)
        for part in (part for part in decision.parts if part.axis == ROWS):
            by_rows, rows = by_rows + 1, part.made
            for (op, *_), reach in zip(decision.chain[::-1], part.reaches[::-1], strict=True):
                stride, dilation, above = (op.attributes[name][0] for name in ("stride", "dilation", "pads"))
                taps = {row * stride - above + tap * dilation for row in rows for tap in range(op.inputs[1].shape[1])}
                inside = taps & set(range(op.inputs[0].shape[1]))
                rows = range(min(inside), max(inside) + 1)
                assert reach.rows == rows
                assert [pad > 0 for pad in reach.pads] == [min(taps) < 0, max(taps) >= op.inputs[0].shape[1]]
    assert by_rows > 100


def test_random_chains_give_the_same_results_in_strips():
    stripped = 0
    for seed in range(30):
        before = stated(random_chain(seed))
        after, [decision] = divided(before, strips=ALWAYS)
        assert_same(before, after)
        assert not (decision.on_devices or after.shares or any(node.device is not None for node in after.nodes))
        stripped += len(decision.parts) > 1
    assert stripped > 10


@pytest.mark.parametrize(
    ("network", "lengths"), [(resnet18, [1, 2, 2, 2, 1, 2, 2, 1, 2, 2, 1, 2]), (mobilenet, [1, 6, 2, 2, 4])]
)
def test_a_network_has_its_longest_chains(network, lengths):
    before = stated(network(size=64))
    after, decisions = divided(before, 1, 1)
    assert [len(decision.chain) for decision in decisions] == lengths
    assert_independent(after)
    assert_same(before, after)
    relus = [node for node in after.nodes if any(op.origin and op.origin.name == "ReLU" for op in node.ops)]
    assert relus
    assert all(any(op.name == "Conv2D" for op in node.ops) for node in relus)


@pytest.mark.parametrize("length", [1, 2])
def test_the_image_may_be_a_view_and_the_residual_too(length):
    g = Network("residual")
    x = y = g.Reshape(g.input("x", [2, 96]), shape=[2, 4, 6, 4])
    for _ in range(length):
        y = g.Conv2D(y, g.weight(4, 3, 3, 4), pad_list=[1] * 4) + x
    g.output(y)
    before = stated(g)
    after, [decision] = divided(before, 1, 1)
    assert decision.on_devices
    assert_same(before, after)


def test_a_second_reader_ends_a_chain():
    g = Network("tapped")
    tapped = g.Tanh(g.conv(g.conv(g.input("x", [1, 3, 8, 8]), 4, 3), 4, 3))
    g.output(g.conv(g.conv(g.SiLU(g.conv(tapped, 4, 3)), 4, 1), 4, 1), tapped)
    before = stated(g)
    after, decisions = divided(before, 1, 2)
    assert [len(decision.chain) for decision in decisions] == [2, 3]
    assert_same(before, after)


@pytest.mark.parametrize(
    ("filters", "groups", "shares", "made"),
    [
        (8, 1, (3, 1), [(0, 6), (6, 8)]),
        (12, 3, (1, 1), [(0, 8), (8, 12)]),
        (6, 6, (1, 1, 1), [(0, 2), (2, 4), (4, 6)]),
        (8, 2, (1, 1, 1), [(0, 3), (3, 6), (6, 9)]),  # rows, for want of groups
    ],
)
def test_a_lone_convolution_is_split_by_whole_groups_of_channels(filters, groups, shares, made):
    before = line(["n", 9, "w", 6], (filters, 3, {"groups": groups, "pad_list": [1] * 4}))
    after, [decision] = divided(before, *shares)
    assert [(part.made.start, part.made.stop) for part in decision.parts] == made
    assert_same(before, after)


@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("window", [1, 3])
def test_parts_read_one_image_and_their_weights_in_place(length, window):
    g, weights = Network("constant"), np.random.default_rng(0).random((8, 8, window, window), "float32")
    x = g.input("x", [1, 32, 32, 8])
    for given in (weights, g.weight(*weights.shape))[:length]:
        x = g.Conv2D(x, g.Transpose(given, perm=TO_NHWC)) + g.Reshape(g.weight(8, kind="b"), shape=[1, 1, 1, 8])
    g.output(x)
    before = stated(g)
    after, _ = divided(before, 1, 2)
    assert len(after.nodes) == 2 * length + 1
    assert not any(lower(node)[0].barriers() for node in after.nodes)
    assert_same(before, after)


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (line([1, "h", 8, 4], SAME, SAME), "its height is dynamic"),
        (line([1, 2, 8, 4], SAME, SAME), "it has 2 output row(s) for 3 devices"),
        (line([1, 2, 2, 4], SAME, (4, 1, {"pad_list": [4] * 4})), "one part would read nothing but padding"),
        (
            line([1, 3, 3, 4], (2, 3, {})),
            "it has 2 output channel(s) for 3 devices, and its rows cannot be split either",
        ),
    ],
)
def test_a_chain_that_cannot_be_split_is_left_whole(graph, reason):
    after, [decision] = divided(graph, 1, 1, 1)
    assert (decision.reason, decision.parts, after.shares) == (reason, (), ())
    assert contents(after) == contents(divided(graph)[0])


def test_parts_obey_the_op_filter_and_keep_their_device_when_split():
    graph = line([1, 8, 8, 4], SAME, SAME)
    assert contents(divided(graph, 1, 1, disabled=["ReLU"])[0]).count(["Maximum"]) == 4
    node = divided(graph, 1, 1)[0].nodes[-2]
    assert [piece.device for piece in split(node, (), Interrupted(""))] == [1, 1]


def test_strips_are_chosen_only_for_large_intermediates_that_are_cheap_to_repeat():
    def strips(shape, *layers):
        return len(divided(line(shape, *layers), strips=Strips())[1][0].parts)

    bottleneck = [(96, 1, {}), (96, 3, {"groups": 96, "pad_list": [1] * 4}), (16, 1, {})]
    assert strips([1, 512, 512, 16], *bottleneck) > 1
    assert not strips([1, 56, 56, 16], *bottleneck)
    assert not strips(["n", 512, 512, 16], *bottleneck)
    assert not strips([1, 128, 128, 512], *[(512, 3, {"pad_list": [1] * 4})] * 3)


def test_portions_follow_the_shares_and_are_never_empty():
    assert [len(it) for it in portions(8, (3, 1))] == [6, 2]
    assert [len(it) for it in portions(4, (1, 1000, 1))] == [1, 2, 1]
    assert [len(it) for it in portions(3, (1000, 1, 1))] == [1, 1, 1]
