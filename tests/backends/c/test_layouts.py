"""The runtime picks its way through a nest by the sizes, so each of a few kernels is run at many."""

import itertools
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

DTYPES = ["int8", "float16", "float32", "float64"]


def _transpose(dtype):
    return lambda g: g.Transpose(g.input("a", "b", "c", dtype=dtype), perm=[0, 2, 1])


def _both_orders(g):
    """One of the two results is staged on its way out."""
    x = g.Neg(g.input("a", "b", "c"))
    return x, g.Transpose(x, perm=[0, 2, 1])


def _boxes(dtype):
    def define(g):
        x, grid = g.input("a", "b", "c", "d", dtype=dtype), g.input("b", 1, "d", dtype=dtype)
        scale, one = g.input("d", dtype=dtype), g.input(1, dtype=dtype)
        return g.Add(g.Maximum(g.Maximum(x, grid), g.Neg(scale)), one)

    return define


def _per_image(g):
    x = g.input("a", "b", "c")
    return g.Assign(x, g.Mul(g.Add(x, g.input("c")), g.input("a", 1, 1)))


def _column_totals(g):
    y = g.Mul(g.input("a", "b"), g.input("a", 1))
    return y, g.ReduceSum(y, axis=0), g.ReduceMax(y, axis=0)


GRAPHS = {
    **{f"transpose_{dtype}": _transpose(dtype) for dtype in DTYPES},
    **{f"boxes_{dtype}": _boxes(dtype) for dtype in DTYPES},
    "both_orders": _both_orders,
    "heads": lambda g: g.Transpose(g.input("a", "b", "c", "d"), perm=[0, 2, 1, 3]),
    "per_image": _per_image,
    "joined": lambda g: g.Concat(g.Tanh(g.input("a", "b")), g.Exp(g.input("a", "c")), axis=1),
    "column_totals": _column_totals,
    "row_extremes": lambda g: (g.ReduceMax(x := g.input("a", "b"), axis=1), g.ReduceMin(x, axis=1)),
}


@pytest.fixture(scope="module")
def programs(build_graphs, cpu_target):
    return build_graphs(GRAPHS, target=cpu_target, threads=3)


def _numbers(*shape, dtype="float32"):
    """Small whole numbers, so that every result is exact."""
    return np.random.default_rng(shape).integers(-60, 60, shape).astype(dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_transposes_of_every_size_around_a_block(programs, dtype):
    for rows, columns in itertools.product([1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 65, 131], repeat=2):
        x = _numbers(5, rows, columns, dtype=dtype)
        assert_array_equal(programs[f"transpose_{dtype}"](x)[0], x.transpose(0, 2, 1))


@pytest.mark.parametrize("shape", [(700, 3, 5), (40, 9, 70), (40, 70, 9), (3, 130, 67), (2, 3000, 2)])
def test_a_result_is_written_in_two_orders(programs, shape):
    x = _numbers(*shape)
    plain, transposed = programs["both_orders"](x)
    assert_array_equal(plain, -x)
    assert_array_equal(transposed, -x.transpose(0, 2, 1))


@pytest.mark.parametrize("shape", [(3, 12, 50, 32), (2, 5, 301, 17), (7, 3, 200, 3), (1, 1, 1, 1), (2, 0, 3, 4)])
def test_small_tiles_in_layers(programs, shape):
    x = _numbers(*shape)
    assert_array_equal(programs["heads"](x)[0], x.transpose(0, 2, 1, 3))


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_narrow_last_axis(programs, dtype):
    for a, b, c, d in itertools.product([1, 7], [2, 701], [1, 3, 1100], [1, 2, 3, 7, 15]):
        if a * b * c < 10**5:
            x, grid, scale, one = (_numbers(*shape, dtype=dtype) for shape in [(a, b, c, d), (b, 1, d), (d,), (1,)])
            [result] = programs[f"boxes_{dtype}"](x, grid, scale, one)
            assert_array_equal(result, np.maximum(np.maximum(x, grid), -scale) + one)


@pytest.mark.parametrize("shape", [(500, 5, 3), (4, 1500, 3), (3000, 1, 2)])
def test_a_narrow_row_stops_where_a_broadcast_value_changes(programs, shape):
    x, bias, scale = _numbers(*shape), _numbers(shape[2]), _numbers(shape[0], 1, 1)
    expected = (x + bias) * scale
    programs["per_image"](x, bias, scale)
    assert_array_equal(x, expected)


def test_narrow_parts_are_joined(programs):
    left, right = _numbers(5003, 2) / 32, _numbers(5003, 3) / 32
    assert_allclose(programs["joined"](left, right)[0], np.hstack([np.tanh(left), np.exp(right)]), rtol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1), (3000, 3), (70, 1031), (700, 200)])
def test_columns_are_reduced_while_their_terms_are_stored(programs, shape):
    x, scale = _numbers(*shape), _numbers(shape[0], 1)
    for result, expected in zip(programs["column_totals"](x, scale), (y := x * scale, y.sum(0), y.max(0)), strict=True):
        assert_array_equal(result, expected)


@pytest.mark.parametrize("columns", [5, 16, 37, 4200])
def test_a_nan_in_any_place_of_a_row_is_its_extreme(programs, columns):
    places = np.unique(np.r_[: min(columns, 40), columns - 1])
    x = _numbers(len(places) + 1, columns)
    x[np.arange(len(places)), places] = np.nan
    most, least = programs["row_extremes"](x)
    assert_array_equal(most, x.max(1))
    assert_array_equal(least, x.min(1))


def test_an_argument_at_an_odd_address_is_not_copied(programs):
    x = np.zeros(2**22 + 1, "uint8")[1:].view("float32").reshape(4, -1)
    x[...] = _numbers(*x.shape)
    tracemalloc.start()
    try:
        most, _ = programs["row_extremes"](x)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        tracemalloc.stop()
    assert_array_equal(most, x.max(1))
