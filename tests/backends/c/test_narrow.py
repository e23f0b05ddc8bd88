"""A short last axis of a fixed length gets other code, and other ways of staging. The long axes here are dynamic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

WIDTHS = [2, 3, 4, 7, 12]
LENGTHS = [0, 1, 5, 16, 33, 100, 1031, 9001]
DTYPES = ["int8", "float16", "float32", "int64"]


def _softmax(x):
    powers = np.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def _rows(g, x):
    return g.ReduceSum(x, axis=1), g.ReduceMax(x, axis=1), g.Argmax(x, axis=1), g.Softmax(x)


def _centred_columns(g, x):
    return g.Sub(x, g.ReduceSum(x, axis=0, keep_dims=True))


def _weighted(g, x, by_pair, by_column):
    return g.ReduceSum(g.Mul(g.Mul(x, by_pair), by_column))


def _in_place(g, x):
    return g.Assign(x, g.Sub(x, g.ReduceMax(x, axis=1, keep_dims=True)))


# The inputs' shapes, in which "w" is the short axis; the graph; and its results.
FORMS = {
    "rows": (["nw"], _rows, lambda x: (x.sum(1), x.max(1), x.argmax(1), _softmax(x))),
    "columns": (["nw"], _centred_columns, lambda x: [x - x.sum(0)]),
    "middle": (["nw2"], lambda g, x: g.ReduceSum(x, axis=1), lambda x: [x.sum(1)]),
    "around": (["3nw"], lambda g, x: g.ReduceSum(x, axis=[0, 2]), lambda x: [x.sum((0, 2))]),
    "weighted": (["n3w", "n31", "w"], _weighted, lambda x, a, b: [(x * a * b).sum()]),
    "in_place": (["nw"], _in_place, lambda x: [x - x.max(1, keepdims=True)]),
}
TYPED_FORMS = {
    "scaled": (["n5w", "n51", "n1w"], lambda g, x, a, b: g.Add(g.Mul(x, a), b), lambda x, a, b: [x * a + b]),
    "interleaved": (["wn"], lambda g, x: g.Transpose(x, perm=[1, 0]), lambda x: [x.T]),
    "deinterleaved": (["nw"], lambda g, x: g.Transpose(x, perm=[1, 0]), lambda x: [x.T]),
}
CASES = {f"{name}_float32": form for name, form in FORMS.items()}
CASES |= {f"{name}_{dtype}": form for name, form in TYPED_FORMS.items() for dtype in DTYPES}


def _shape(letters, **sizes):
    return [int(letter) if letter.isdigit() else sizes.get(letter, letter) for letter in letters]


def _graph(name, width):
    shapes, define, _ = CASES[name]
    return lambda g: define(g, *(g.input(*_shape(it, w=width), dtype=name.rpartition("_")[2]) for it in shapes))


@pytest.fixture(scope="module")
def programs(build_graphs, cpu_target):
    graphs = {f"{name}_{width}": _graph(name, width) for name in CASES for width in WIDTHS}
    graphs["total"] = lambda g: g.ReduceSum(g.Mul(g.input("a", "b", "c"), g.input("a", "b", 1)))
    graphs["total_of_pairs"] = lambda g: g.ReduceMax(g.Add(g.input("a", 1), g.input("b")))
    graphs["layers"] = lambda g: g.ReduceSum(g.Mul(g.input(*"abcde"), g.input("b", 1, "d", 1)), axis=[1, 2, 3])
    graphs["centred"] = lambda g: g.Sub(x := g.input("a", "b"), g.ReduceSum(x, axis=1, keep_dims=True))
    graphs["negated"] = lambda g: g.Neg(g.Add(g.input("a", "b", "c"), g.input("b", 1)))
    sort = {"op": "math.Sort", "inputs": ["x"], "output": ["values", "places"], "descending": True, "count": 9}
    rows = {"name": "x", "dtype": "float32", "shape": ["a", "b"]}
    graphs["greatest"] = {"inputs": [rows], "outputs": ["places"], "ops": [sort]}
    return build_graphs(graphs, target=cpu_target, threads=3)


def _numbers(shape, dtype="float32"):
    """Small whole numbers, so that sums and products are exact."""
    return np.random.default_rng(shape).integers(-5, 6, shape).astype(dtype)


@pytest.mark.parametrize("name", CASES)
def test_a_short_last_axis(programs, name):
    shapes, _, meaning = CASES[name]
    for width in WIDTHS:
        for length in LENGTHS:
            arguments = [_numbers(_shape(it, n=length, w=width), name.rpartition("_")[2]) for it in shapes]
            expected = meaning(*arguments)
            for result, wanted in zip(programs[f"{name}_{width}"](*arguments), expected, strict=True):
                assert_allclose(result, wanted, rtol=1e-6, err_msg=f"{length} by {width}")


def test_a_nan_in_a_short_row_is_its_extreme_and_no_other_rows(programs):
    x = _numbers([70, 3])
    x[[0, 17, 69], [2, 0, 1]] = np.nan
    for result, wanted in zip(programs["rows_float32_3"](x), FORMS["rows"][2](x), strict=True):
        assert_allclose(result, wanted, rtol=1e-6)


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 700, 5), (40, 9, 170), (2, 3, 9000), (2, 0, 3)])
def test_rows_are_reduced_too_where_nothing_is_kept(programs, shape):
    x, scale = _numbers(shape), _numbers((*shape[:2], 1))
    assert_array_equal(programs["total"](x, scale)[0], (x * scale).sum())
    a, b = np.arange(shape[0] * 99, dtype="f")[:, None], np.arange(shape[2], dtype="f")
    assert_array_equal(programs["total_of_pairs"](a, b)[0], (a + b).max())


def test_the_batch_size_does_not_choose_the_kernel(build_graphs):
    programs = build_graphs({str(n): lambda g, n=n: g.Softmax(g.input(n, 3)) for n in (2, 50, 5000)})
    assert len({step.kernel.name for program in programs.values() for step in program.lowered.steps}) == 1


@pytest.mark.parametrize("shape", [(5, 3, 4, 7, 33), (2, 700, 2, 3, 16), (40, 2, 9, 1, 70), (3, 0, 2, 2, 5)])
def test_small_tiles_are_reduced_in_layers(programs, shape):
    x, weights = _numbers(shape), _numbers((shape[1], 1, shape[3], 1))
    assert_array_equal(programs["layers"](x, weights)[0], (x * weights).sum((1, 2, 3)))


@pytest.mark.parametrize("rows", [1, 2, 3, 7, 13, 50])
def test_a_few_long_rows_are_shared_among_threads(programs, rows):
    x = _numbers([rows, 3500])
    assert_array_equal(programs["centred"](x)[0], x - x.sum(1, keepdims=True))
    for shape in [(1, 1, 9001 * rows), (1, rows, 3500), (9 * rows, 11, 37)]:
        x, bias = _numbers(shape), _numbers([shape[1], 1])
        assert_array_equal(programs["negated"](x, bias)[0], -(x + bias))


@pytest.mark.parametrize("order", ["random", "rising", "falling", "equal"])
def test_the_few_greatest_of_many(programs, order):
    for length in [40, 641, 5000]:
        rising = np.arange(2 * length, dtype="f").reshape(2, length)
        x = {"random": _numbers([2, length]), "rising": rising, "falling": -rising, "equal": 0 * rising}[order]
        places = np.argsort(-x, kind="stable")[:, :9]
        assert_array_equal(programs["greatest"](x)[0], places)
