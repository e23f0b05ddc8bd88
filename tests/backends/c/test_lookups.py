"""Reading and writing at indices, and dividing them, in vectors."""

import tempfile

import numpy as np
import pytest
from graphs import assert_right
from numpy.testing import assert_array_equal

from kernelyard.orchestrator.runtime.verify import disagreement

DIVISIONS = ["Div", "FloorDiv", "Mod", "FloorMod"]
SCATTERS = {"UnsortedSegmentSum": "num_segments", "math.SegmentProd": "count", "math.SegmentMax": "count"}


def _divisions(g, dtype):
    a, b = g.input("n", dtype=dtype), g.input("n", dtype=dtype)
    return [getattr(g, name)(a, b) for name in DIVISIONS]


def _put_transposed(g):
    rows = g.Reshape(g.Transpose(g.input(300, 3, 2), perm=[1, 0, 2]), shape=[900, 2])
    return getattr(g, "math.SegmentPut")(rows, g.input(900, dtype="int64"), g.input(4, 2), count=4)


def _scatters(g, dtype):
    x, segments = g.input("n", "w", dtype=dtype), g.input("n", dtype="int64")
    return [getattr(g, name)(x, segments, **{count: 7}) for name, count in SCATTERS.items()]


@pytest.fixture(scope="module")
def programs(build_graphs, cpu_target):
    graphs = {dtype: lambda g, dtype=dtype: _divisions(g, dtype) for dtype in ("int32", "int64")}
    graphs |= {f"scatter_{it}": lambda g, it=it: _scatters(g, it) for it in ("int8", "int16", "float32", "int64")}
    graphs["columns"] = lambda g: g.Gather(g.input("r", "c"), g.input("n", dtype="int64"), axis=1)
    graphs["rows"] = lambda g: g.Transpose(g.Gather(g.input("r", "c"), g.input("n", dtype="int64")), perm=[1, 0])
    graphs["put"] = _put_transposed
    return build_graphs(graphs, target=cpu_target)


@pytest.mark.parametrize("name", ["columns", "rows"])
@pytest.mark.parametrize("length", [0, 1, 5, 40])
def test_indices_that_are_close_or_far_or_out_of_range(programs, name, length):
    x = np.arange(1, 1 + length**2, dtype="f").reshape(length, length)
    rng, each = np.random.default_rng(0), np.arange(99)
    extremes = rng.choice([0, 1, -1, 2**31, -(2**31), 2**32, 2**32 + 1, 1 - 2**32, -(2**63), 2**63 - 1], 99)
    for indices in each // 3, each - 45, 50 - each, each // 4 + each % 2 * 9, rng.integers(-45, 45, 99), extremes:
        assert disagreement(programs[name], [x, indices]) is None


def test_an_element_past_what_32_bits_can_reach_is_found(programs):
    with tempfile.TemporaryFile() as sparse:
        x = np.memmap(sparse, "float32", "w+", shape=(1, 2**31 + 9))
    x[0, [3, -2]] = 1, 2
    assert_array_equal(programs["columns"](x, np.tile([3, 2**31 + 7, -2, 2**31 + 9], 8))[0], [[1, 2, 2, 0] * 8])


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_small_numbers_are_divided_exactly_as_others_are(programs, dtype):
    rng, top = np.random.default_rng(0), 2**31 - 1
    b = np.maximum(rng.integers(1, top, 999, endpoint=True) >> rng.integers(0, 31, 999), 1)
    for a in top // b * b, top // b * b - 1, 0 * b, 0 * b + top, 0 * b + top + 1, b - 9:
        for divisors in b, b - 1, -b:
            assert disagreement(programs[dtype], [a.astype(dtype), divisors.astype(dtype)]) is None


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32", "int64"])
def test_each_segment_starts_from_the_identity(programs, dtype):
    assert_right(programs[f"scatter_{dtype}"])
    for width in 1, 3, 67, 131:
        arguments = [np.full((3, width), 2, dtype), np.array([5, 0, 5])]
        assert disagreement(programs[f"scatter_{dtype}"], arguments) is None


def test_the_last_row_that_is_put_stays_when_the_rows_come_from_several_axes(programs):
    x, segments = np.arange(1800, dtype="f").reshape(300, 3, 2), np.full(900, -1)
    segments[[299, 300]] = 0
    assert_array_equal(programs["put"](x, segments, np.zeros((4, 2), "f"))[0][0], x[0, 1])
