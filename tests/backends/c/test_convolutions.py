"""Seeded convolutions by each method, at sizes on both sides of each block's edge. Small integers make them exact."""

import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kernelyard
from kernelyard.backends.ir.meanings import conv2d, filter_gradient

ANY_WINDOW = [(1, 1), (3, 3), (1, 5), (7, 1), (2, 4)]
# Groups, with the channels and filters of each; windows; strides; dilations.
METHODS = {
    "direct": (
        [(1, 1, 3), (1, 3, 8), (1, 12, 24), (1, 33, 88), (1, 170, 130), (3, 5, 18)],
        ANY_WINDOW,
        [1, 2, 3],
        [1, 2],
    ),
    "depthwise": (
        [(3, 1, 1), (24, 1, 1), (531, 1, 1)],
        [(3, 3), (5, 5), (2, 7), (3, 1), (1, 18)],
        [1, 1, 2],
        [1, 1, 3],
    ),
    "small groups": ([(5, 1, 2), (9, 3, 4), (3, 8, 8), (131, 4, 4)], ANY_WINDOW, [1, 2], [1, 2]),
    "few filters": ([(1, 1, 1), (1, 20, 1), (1, 33, 5), (2, 16, 2)], [(3, 3), (1, 37), (2, 4)], [1, 2], [1, 1, 2]),
    "winograd": ([(1, 16, 5), (1, 21, 24), (1, 100, 70), (1, 40, 130)], [(3, 3)], [1], [1]),
}
IMAGES = [(1, 15, 19), (2, 20, 31), (5, 4, 6), (1, 1, 401), (1, 99, 1)]


def _built(cache, target, cases):
    """For images of any size. Each case has weights, whether they are constant, and its attributes."""
    graphs = []
    for weights, constant, attributes in cases:
        g = kernelyard.Graph()
        x = g.input("x", ["n", "h", "w", weights.shape[1] * attributes["groups"]])
        filters = g.Transpose(weights if constant else g.input("filters", weights.shape), perm=[0, 2, 3, 1])
        stated = {"pad_list" if key == "pads" else key: it for key, it in attributes.items()}
        g.output(g.Conv2D(x, filters, **stated))
        graphs.append(g)
    return kernelyard.build(graphs, target=target, cache_dir=cache, executor="local", threads=3).programs


def _plainly(x, weights, attributes):
    with np.errstate(all="ignore"):
        return conv2d(x.astype("d"), weights.astype("d").transpose(0, 2, 3, 1), **attributes, dtype="float32")


def _case(method, seed):
    choose, (sizes, windows, strides, dilations) = random.Random(seed).choice, METHODS[method]
    (groups, channels, filters), window = sizes[seed % len(sizes)], choose(windows)
    weights = np.random.default_rng(seed).integers(-4, 5, (groups * filters, channels, *window)).astype("f")
    attributes = {"stride": (choose(strides), choose(strides)), "dilation": (choose(dilations), choose(dilations))}
    pads = tuple(choose([0, taps // 2, taps // 2, taps]) for taps in window for _ in range(2))
    return weights, choose([False, True]), attributes | {"pads": pads, "groups": groups}


@pytest.mark.parametrize("method", METHODS)
def test_convolutions_are_exact(warm_cache, cpu_target, method):
    cases, generator = [_case(method, seed) for seed in range(12)], np.random.default_rng(0)
    for program, (weights, constant, attributes) in zip(_built(warm_cache, cpu_target, cases), cases, strict=True):
        spans = (np.array(weights.shape[2:]) - 1) * attributes["dilation"] + 1
        least = spans - np.reshape(attributes["pads"], (2, 2)).sum(axis=1)
        for batch, *sizes in IMAGES:
            shape = batch, *np.maximum(sizes, least), weights.shape[1] * attributes["groups"]
            x = generator.integers(-4, 5, shape).astype("f")
            [y] = program(x) if constant else program(x, weights)
            assert_array_equal(y, _plainly(x, weights, attributes), err_msg=f"{shape} {weights.shape} {attributes}")


@pytest.mark.parametrize("image", [(1, 8, 8), (2, 13, 16)])
def test_an_infinity_or_huge_value_reaches_only_the_windows_that_see_it(warm_cache, cpu_target, image):
    generator = np.random.default_rng(0)
    weights, x = (
        generator.integers(1, 5, (20, 16, 3, 3)).astype("f"),
        generator.integers(-4, 5, (*image, 16)).astype("f"),
    )
    x[0, 2, 3, 5], x[0, 6, 7, 0], x[0, 7, 0, 9], x[0, 0, 7, 1] = np.inf, -np.inf, np.nan, 2.0**100
    attributes = {"stride": (1, 1), "dilation": (1, 1), "pads": (1, 1, 1, 1), "groups": 1}
    [program] = _built(warm_cache, cpu_target, [(weights, True, attributes)])
    assert_array_equal(program(x)[0], _plainly(x, weights, attributes).astype("f"))


def test_gradients_of_filters_are_exact(warm_cache, cpu_target):
    cases, generator, graphs = [_case("direct", seed) for seed in range(12)], np.random.default_rng(0), []
    for weights, _, how in cases:
        how |= {"window": weights.shape[2:], "padding": how.pop("pads")[::2]}
        g = kernelyard.Graph()
        x = g.input("x", ["n", "h", "w", weights.shape[1] * how["groups"]])
        g.output(g.nn.FilterGradient(x, g.input("dy", ["n", "rows", "columns", len(weights)]), **how))
        graphs.append(g)
    programs = kernelyard.build(graphs, target=cpu_target, cache_dir=warm_cache, executor="local", threads=3).programs
    for program, (weights, _, how) in zip(programs, cases, strict=True):
        for batch, *sizes in [*IMAGES, (0, 3, 3)]:
            x = generator.integers(-4, 5, (batch, *sizes, weights.shape[1] * how["groups"])).astype("f")
            dy = generator.integers(-4, 5, (batch, *-(-np.array(sizes) // how["stride"]), len(weights))).astype("f")
            assert_array_equal(program(x, dy)[0], filter_gradient(x, dy, **how).transpose(3, 1, 2, 0), err_msg=f"{how}")


@pytest.mark.parametrize("window", [(3, 3), (1, 3, 3)])
def test_convolutions_of_large_bytes_are_exact_when_done_in_floats(warm_cache, cpu_target, window):
    """Weights that are inputs are not multiplied in integers, and Winograd's transforms would need more bits."""
    generator, rank, g = np.random.default_rng(0), len(window), kernelyard.Graph()
    x = generator.integers(240, 256, (1, 56, *window[:-2], 10, 10), np.uint8)
    weights = generator.integers(240, 256, (16, 56, *window), np.uint8)
    factors, zero = (g.input(name, it.shape, "uint8") for name, it in (("x", x), ("w", weights))), np.zeros((), "uint8")
    steps = {"stride": [1] * rank, "dilation": [1] * rank, "head": [0] * rank, "tail": [0] * rank}
    g.output(g.nn.QuantizedConv(*factors, zero, zero, **steps))
    [program] = kernelyard.build(g, target=cpu_target, cache_dir=warm_cache, executor="local").programs
    plain = {"stride": (1, 1), "dilation": (1, 1), "pads": (0, 0, 0, 0), "groups": 1}
    expected = _plainly(x.reshape(1, 56, 10, 10).transpose(0, 2, 3, 1), weights.reshape(16, 56, 3, 3), plain)
    assert_array_equal(program(x, weights)[0].reshape(1, 16, 8, 8).transpose(0, 2, 3, 1), expected)
