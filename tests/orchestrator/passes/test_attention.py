"""Which attentions stay whole, however they are spelled, and what takes the place of one whose kernel fails."""

import math
from dataclasses import replace

import numpy as np
import pytest
from passes import assert_runnable

import kernelyard
from kernelyard.backends.api import Rejected
from kernelyard.backends.c.backend import CBackend
from kernelyard.backends.c.family import CPU
from kernelyard.backends.ir.evaluate import evaluate
from kernelyard.backends.ir.ops import Kind
from kernelyard.orchestrator.frontends.files import read_sources
from kernelyard.orchestrator.passes.cluster import OpFilter
from kernelyard.orchestrator.passes.fuse import fuse

SIZES = {"b": 2, "l": 5, "s": 7, "one": 1}
LEAST = float(np.finfo("f").min)


def heads(g, name, length="s", count=4, dtype="float32"):
    return g.Transpose(g.input(name, ["b", length, count, 8], dtype), perm=[0, 2, 1, 3])


def turned(g, x):
    return g.Transpose(x, perm=[*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2])


def scores_of(g, dtype="float32"):
    return heads(g, "q", "l", dtype=dtype) @ turned(g, heads(g, "k", dtype=dtype))


def added_mask(g):
    return g.Softmax(scores_of(g) / 3 + g.input("m", ["b", 1, 1, "s"])) @ heads(g, "v")


def bias_and_mask(g):
    return g.Softmax(scores_of(g) + g.input("bias", [4, "l", "s"]) + g.input("m", ["b", 1, 1, "s"])) @ heads(g, "v")


def mask_that_may_broadcast(g):
    return g.Softmax(g.input("m", ["one", "s"]) + scores_of(g), axis=3) @ heads(g, "v")


def scaled_before_and_guarded(g):
    scores = (heads(g, "q", "l") * 0.6) @ (turned(g, heads(g, "k")) * 0.6)
    weights = g.Softmax(scores + g.input("m", ["l", "s"]))
    return g.Select(g.IsNan(weights), 0, weights) @ heads(g, "v")


def filled(g):
    return g.Softmax(g.Select(g.input("m", ["l", "s"], "bool"), LEAST, scores_of(g))) @ heads(g, "v")


def capped_and_hidden(g):
    scores = g.Select(g.input("m", ["l", "s"], "bool"), g.Tanh(scores_of(g) * 0.3 / 5) * 5, -math.inf)
    return g.Softmax(scores, masked=True) @ heads(g, "v")


def filled_then_added(g):
    scores = g.Select(g.input("seen", ["l", "s"], "bool"), scores_of(g) / 3, LEAST)
    return g.Softmax(scores + g.input("m", ["b", 1, 1, "s"])) @ heads(g, "v")


def added_then_hidden(g):
    scores = scores_of(g) + g.input("bias", [4, "l", "s"])
    return g.Softmax(g.Select(g.input("m", ["l", "s"], "bool"), -math.inf, scores)) @ heads(g, "v")


def added_then_scaled(g):
    return g.Softmax((g.Tanh(scores_of(g)) + g.input("m", ["l", "s"])) / 3) @ heads(g, "v")


def filled_then_scaled(g):
    return g.Softmax(g.Select(g.input("m", ["l", "s"], "bool"), -2, scores_of(g)) * 0.3) @ heads(g, "v")


def mildly_filled_then_added(g):
    scores = g.Select(g.input("seen", ["l", "s"], "bool"), scores_of(g), -1e4)
    return g.Softmax(scores + g.input("m", ["b", 1, 1, "s"])) @ heads(g, "v")


def hidden_then_negated(g):
    return g.Softmax(g.Select(g.input("m", ["l", "s"], "bool"), scores_of(g), -math.inf) * -2) @ heads(g, "v")


def halves(g):
    weights = g.Softmax(g.Cast(scores_of(g, "float16") * 0.25, dtype="float32"))
    return g.Cast(weights, dtype="float16") @ heads(g, "v", dtype="float16")


def merged_with_the_batch(g):
    q, k, v = (g.Reshape(heads(g, name, it), shape=["4*b", it, 8]) for name, it in zip("qkv", "lss", strict=True))
    scores = g.Reshape(q @ turned(g, k), shape=["b", 4, "l", "s"]) + g.input("m", ["b", 1, "l", "s"])
    return g.Softmax(g.Reshape(scores, shape=["4*b", "l", "s"])) @ v


def repeated(g, name):
    x = g.BroadcastTo(g.Reshape(heads(g, name, count=2), shape=["b", 2, 1, "s", 8]), shape=["b", 2, 2, "s", 8])
    return g.Reshape(x, shape=["b", 4, "s", 8])


def repeated_heads(g):
    return g.Softmax(heads(g, "q", "l") @ (turned(g, repeated(g, "k")) * 0.3)) @ repeated(g, "v")


def stated_with_repeated_heads(g):
    return g.nn.Attention(heads(g, "q", "l"), repeated(g, "k"), repeated(g, "v"), causal=True)[0]


def windows(g):
    q, k, v = (g.input(name, [2, 3, 4, 5, 8]) for name in "qkv")
    return g.Softmax(q @ turned(g, k) + g.input("m", [3, 1, 5, 5])) @ v


def one_head(g):
    q, k, v = (g.input(name, ["l", 8]) for name in "qkv")
    return g.Softmax(q @ turned(g, k)) @ v


def weights_returned(g):
    g.output(weights := g.Softmax(scores_of(g)))
    return weights @ heads(g, "v")


def scores_read_twice(g):
    scores = scores_of(g)
    return g.Softmax(scores + scores * scores) @ heads(g, "v")


def over_the_queries(g):
    return g.Softmax(scores_of(g), axis=2) @ heads(g, "v")


def two_layers(g):
    return g.Softmax(g.input("x", ["l", 8]) @ np.eye(8, dtype="f")) @ g.input("w", [8, 3])


def graph_of(define):
    g = kernelyard.Graph()
    g.output(define(g))
    [source] = read_sources([g])
    assert source.graph, source.error
    return source.graph


def arguments_for(graph):
    """Each mask has a row, or a sample, that is all one value."""
    rng, arguments = np.random.default_rng(0), []
    for x in graph.inputs:
        values = rng.standard_normal([SIZES.get(str(it), it) for it in x.shape])
        if x.name == "m" and len(values) > 1:
            values[0], values[1] = -np.inf, values[1] if x.dtype != "bool" else 1
        arguments.append(values > 0 if x.dtype == "bool" else values.astype(x.dtype))
    return arguments


def assert_same(before, after):
    assert_runnable(after)
    arguments, tolerance = arguments_for(before), 3e-3 if before.outputs[0].dtype == "float16" else 1e-6
    expected, found = (evaluate(it, arguments) for it in (before, after))
    for tensor, value in expected.items():
        np.testing.assert_allclose(found[tensor], value, rtol=0, atol=2 * tolerance, strict=True)


WHOLE = [added_mask, mask_that_may_broadcast, scaled_before_and_guarded, filled, capped_and_hidden, halves]
WHOLE += [merged_with_the_batch, repeated_heads, stated_with_repeated_heads, windows, one_head, bias_and_mask]
WHOLE += [filled_then_added, added_then_hidden, added_then_scaled, filled_then_scaled]
APART = [weights_returned, scores_read_twice, over_the_queries, two_layers]
APART += [mildly_filled_then_added, hidden_then_negated]


@pytest.mark.parametrize("define", WHOLE)
def test_it_is_one_op_that_reads_its_operands_where_they_lie(define):
    before = graph_of(define)
    after = fuse(before, CPU, OpFilter())
    [node] = [node for node in after.nodes if any(op.name in ("Attention", "MatMul", "Exp") for op in node.ops)]
    [op] = [op for op in node.ops if op.name == "Attention"]
    assert {x.name for it in node.ops for x in it.inputs} >= set("qkv")
    assert op.inputs[1].shape[1] == 2 or "repeated" not in define.__name__
    assert op.origin.name == "nn.Attention"
    assert_same(before, after)
    assert_same(before, fuse(after, replace(CPU, widest_attention=0), OpFilter()))


@pytest.mark.parametrize("define", APART)
def test_what_only_looks_like_one_is_left(define):
    assert "Attention" not in [op.name for op in fuse(graph_of(define), CPU, OpFilter()).ops]


def test_a_fill_hides_a_key_that_is_nan_whatever_is_added():
    graph = fuse(graph_of(filled_then_added), CPU, OpFilter())
    named = dict(zip((x.name for x in graph.inputs), arguments_for(graph), strict=True))
    named["k"][:, 0], named["seen"][:, 0], named["seen"][:, 1], named["m"][:] = np.nan, False, True, 0
    for it in graph, fuse(graph, replace(CPU, widest_attention=0), OpFilter()):
        assert np.isfinite(*evaluate(it, list(named.values())).values()).all()


def test_a_mask_may_count_keys():
    def counted(g):
        return g.nn.Attention(heads(g, "q", "l"), heads(g, "k"), heads(g, "v"), np.int32([[0], [1], [2], [3], [4]]))[0]

    def stated(g):
        return g.nn.Attention(heads(g, "q", "l"), heads(g, "k"), heads(g, "v"), np.tri(5, 7, -1, bool))[0]

    graphs = [graph_of(stated), graph_of(counted), fuse(graph_of(counted), CPU, OpFilter())]
    [expected], *others = (evaluate(it, arguments_for(graphs[0])).values() for it in graphs)
    for [found] in others:
        np.testing.assert_allclose(found, expected, atol=2e-6)


def test_gradients_are_one_op_too():
    def define(g):
        q, k, v, mask = heads(g, "q", "l"), heads(g, "k", count=2), heads(g, "v", count=2), g.input("m", ["l", "s"])
        forward = g.nn.Attention(q, k, v, mask, causal=True)
        *others, last = g.nn.AttentionGrad(heads(g, "dy", "l"), q, k, v, *forward, mask, causal=True)
        g.output(*others)
        return last

    before = graph_of(define)
    after = fuse(before, CPU, OpFilter())
    assert [op.name for op in after.ops if op.kind is Kind.PRODUCT] == ["Attention", "AttentionGrad"]
    assert_same(before, after)
    assert_same(before, fuse(after, replace(CPU, attention_gradients=False), OpFilter()))


def test_a_target_may_take_only_narrow_heads():
    names = [
        op.name for op in fuse(graph_of(stated_with_repeated_heads), replace(CPU, widest_attention=4), OpFilter()).ops
    ]
    assert (names.count("MatMul"), names.count("Attention")) == (2, 0)


def test_one_whose_kernel_fails_is_built_in_parts(tmp_path, monkeypatch):
    compile_units = CBackend.compile

    def refusing(self, units, limits):
        outcomes = zip(units, compile_units(self, units, limits), strict=True)
        return [Rejected("no") if "Attention" in getattr(unit, "ops", ()) else it for unit, it in outcomes]

    monkeypatch.setattr(CBackend, "compile", refusing)
    g = kernelyard.Graph()
    g.output(scaled_before_and_guarded(g))
    result = kernelyard.build(g, cache_dir=tmp_path, executor="local")
    assert result.summary.splits
    graph = graph_of(scaled_before_and_guarded)
    arguments = arguments_for(graph)
    np.testing.assert_allclose(result.programs[0](*arguments)[0], *evaluate(graph, arguments).values(), atol=1e-5)


def test_a_cache_that_is_returned_is_written_once():
    def define(g):
        caches = [g.Concat(g.input(f"past_{it}", ["b", 4, "s", 8]), heads(g, it, "l"), axis=2) for it in "kv"]
        g.output(*caches)
        return g.nn.Attention(heads(g, "q", "l"), *caches)[0]

    before = graph_of(define)
    after = fuse(before, CPU, OpFilter())
    assert {y for node in after.nodes for y in node.outputs} == set(after.outputs)
    assert_same(before, after)
