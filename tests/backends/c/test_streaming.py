"""Kernels that move far more than a cache holds write their outputs past it, piece by piece, to the same results."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

POINTS = 5 * 2**20
# Rows that share a piece, fill several, end in part of one, span tiles, and lie off the cache's lines.
WIDTHS = [64, 1024, 784, 20_032, 1001]


def _several(g, rows, width):
    """Outputs of each size, and one in place."""
    x, y = g.input(rows, width), g.input(rows, width)
    z = g.Add(g.Mul(x, g.input(rows, 1)), g.input(width))
    return z, g.Cast(z, dst_type="float16"), g.Cast(z, dst_type="int64"), g.Greater(z, y), g.Assign(y, g.Neg(x))


def _totals(axis):
    def define(g, rows, width):
        x = g.input(rows, width)
        return g.ReduceSum(x, axis=axis), g.Neg(x), g.Mul(x, 2), g.Add(x, x), g.Abs(x)

    return define


def _two_passes(g, rows, width):
    x = g.input(rows, width)
    y = g.Sub(x, g.ReduceMax(x, axis=1, keep_dims=True))
    return y, g.Neg(y), g.Cast(y, dst_type="int64")


def _joined(g, rows, width):
    return g.Concat(g.Add(g.input(rows, width), g.input(rows, width)), g.input(rows, 16), axis=1)


DEFINITIONS = {"several": _several, "rows": _totals(1), "columns": _totals(0), "two_passes": _two_passes}


@pytest.fixture(scope="module")
def programs(build_graphs):
    return build_graphs({name: lambda g, it=it: it(g, "a", "b") for name, it in DEFINITIONS.items()}, threads=2)


def _numbers(*shape):
    """Small whole numbers, so that every result is exact."""
    return np.random.default_rng(shape).integers(-9, 10, shape, "int8").astype("float32")


def _assert_equal(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert result.shape == wanted.shape
        assert np.array_equal(result, wanted)


@pytest.mark.parametrize("width", WIDTHS)
def test_a_map(programs, width):
    rows = POINTS // width
    x, scale, bias = _numbers(rows, width), _numbers(rows, 1), _numbers(width)
    y, z = x[::-1].copy(), x * scale + bias
    expected = [z, z, z, z > y, -x]
    _assert_equal([*programs["several"](x, y, scale, bias)[:4], y], expected)


@pytest.mark.parametrize("width", WIDTHS)
def test_reductions(programs, width):
    x = _numbers(POINTS // width, width)
    beside, y = [-x, 2 * x, 2 * x, abs(x)], x - x.max(1, keepdims=True)
    _assert_equal(programs["rows"](x), [x.sum(1), *beside])
    _assert_equal(programs["columns"](x), [x.sum(0), *beside])
    _assert_equal(programs["two_passes"](x), [y, -y, y])


@pytest.mark.parametrize("generator", ["c", "specialised"])
@pytest.mark.parametrize("width", [64, 1024])
def test_rows_with_gaps_between_them(build_graphs, generator, width):
    rows = 2 * POINTS // width
    program = build_graphs({"joined": lambda g: _joined(g, rows, width)}, generator=generator, threads=2)["joined"]
    x, rest = _numbers(rows, width), _numbers(rows, 16)
    assert_array_equal(program(x, x.copy(), rest)[0], np.hstack([2 * x, rest]))
