"""The routines whose results are places: ranking, non-maximum suppression, and finding what is true."""

import numpy as np
import pytest
from graphs import sketch
from numpy.testing import assert_array_equal

import kernelyard
from kernelyard.orchestrator.runtime.verify import disagreement

COUNTS = [2, 9, 70, 300]


def _top(count, descending, dtype="float32"):
    g = kernelyard.Graph()
    g.output(g.math.Sort(g.input("x", ["rows", "length"], dtype), count=count, descending=descending)[1])
    return g


def _suppression(most, thresholded):
    g = kernelyard.Graph()
    inputs = {"boxes": ["n", "m", 4], "scores": ["n", "c", "m"], "overlap": [], "threshold": []}
    g.output(g.nn.NonMaxSuppression(*(g.input(*it) for it in [*inputs.items()][: 3 + thresholded]), most=most))
    return g


@pytest.fixture(scope="module")
def programs(cpu_target, warm_cache):
    graphs = {(count, descending): _top(count, descending) for count in [*COUNTS, None] for descending in (False, True)}
    graphs["halves"] = _top(9, True, "float16")
    graphs |= {f"keep {most} {flag}": _suppression(most, flag) for most in (3, 10**9) for flag in (False, True)}
    graphs["true"] = g = kernelyard.Graph()
    g.output(g.math.TruePlaces(g.input("mask", ["n"], "bool"), count=2500) * 3)
    built = kernelyard.build([*graphs.values()], target=cpu_target, threads=3, cache_dir=warm_cache, executor="local")
    return dict(zip(graphs, built.programs, strict=True))


def _rows(length):
    """Of noise, of ties, of special values, in either order, and all alike."""
    rng = np.random.default_rng(length)
    special = rng.choice(np.float32([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-45, -1e-45]), length)
    rising, noise = np.arange(length), rng.standard_normal(length)
    rows = [noise, rng.integers(-3, 4, length), special, np.where(noise > 2, special, noise), rising, -rising]
    return np.array([*rows, rising % 16, 0 * rising, rising * np.nan], "float32")


def _order(row, descending):
    sign = -1 if descending else 1
    return sorted(range(len(row)), key=lambda at: (sign, 0) if row[at] != row[at] else (0, sign * row[at]))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("length", [0, 1, 2, 15, 64, 193, 300, 1283, 10007])
def test_rows_are_ranked_as_a_stable_sort_would(programs, length, descending):
    x = _rows(length)
    order = np.array([_order(row, descending) for row in x.tolist()]).reshape(x.shape)
    for count in [None, *(it for it in COUNTS if it <= length)]:
        assert_array_equal(programs[count, descending](x)[0], order[:, :count], err_msg=str(count))
    assert disagreement(programs[None, descending], [x]) is None


def test_halves_are_ranked_by_the_routine_and_too_short_a_row_is_refused(programs):
    x = _rows(100).astype("float16")
    assert_array_equal(programs["halves"](x)[0], [_order(row, True)[:9] for row in x.tolist()])
    assert any("TopPlaces" in step.kernel.ops for step in programs["halves"].lowered.steps)
    assert programs["halves"](x[:0])[0].shape == (0, 9)
    with pytest.raises(kernelyard.KernelyardError):
        programs["halves"](x[:, :8].copy())


@pytest.mark.parametrize("most", [3, 10**9])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 3, 37), (1, 2, 500), (1, 2, 0), (0, 2, 5), (1, 0, 5)])
def test_suppression_agrees_with_its_meaning(programs, most, shape):
    rng = np.random.default_rng(shape)
    boxes = rng.integers(0, 9, (shape[0], shape[2], 4)).astype("float32")
    boxes.reshape(-1)[21:30:4] = [np.nan, np.inf, -np.inf] if boxes.size > 30 else []
    scores = rng.random(shape, "f")
    scores[..., 3:4], scores[..., 10:20] = np.nan, 0.75
    for overlap in (0.0, 0.25, 0.9):
        arguments = [boxes, scores, np.array(overlap, "float32")]
        assert disagreement(programs[f"keep {most} False"], arguments) is None
        for threshold in (0.5, 2.0):
            assert disagreement(programs[f"keep {most} True"], [*arguments, np.array(threshold, "float32")]) is None


def test_a_box_is_found_behind_many_that_are_suppressed(programs):
    boxes = np.tile(np.float32([0, 0, 1, 1]), (1, 900, 1))
    boxes[0, -1] += 5
    [kept] = programs["keep 3 False"](boxes, -np.arange(900, dtype="f")[None, None], np.array(0.5, "f"))
    assert_array_equal(kept, [[0, 0, 0], [0, 0, 899]])


@pytest.mark.parametrize("density", [0, 0.01, 0.5, 1])
@pytest.mark.parametrize("length", [0, 1, 31, 32, 1057, 9001])
def test_true_places_are_cut_or_filled_to_their_count(programs, length, density):
    mask = np.random.default_rng(length).random(length) < density
    assert_array_equal(programs["true"](mask)[0], 3 * np.array([*np.flatnonzero(mask), *[-1] * 2500][:2500]))


def test_a_gpu_refuses_the_routines(build_graphs):
    pytest.importorskip("triton")
    graph = sketch(lambda g: getattr(g, "math.TruePlaces")(g.input(9, dtype="bool"), count=2))
    with pytest.raises(kernelyard.KernelyardError, match="for CPUs only"):
        build_graphs({"places": graph}, target="cuda:interpreter")
