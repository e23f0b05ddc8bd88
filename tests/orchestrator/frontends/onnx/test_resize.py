"""Resize: exact ties, opset 10, and integers."""

import itertools
import math
from fractions import Fraction

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import evaluated, graph_of, model, normal

import kernelyard
from kernelyard import onnx_backend

HALF = Fraction(1, 2)
SOURCES = {
    "half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF,
    "half_pixel_symmetric": lambda i, old, new: (i + HALF) * old / new - HALF,
    "pytorch_half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF if new > 1 else 0,
    "asymmetric": lambda i, old, new: Fraction(i * old, new),
    "align_corners": lambda i, old, new: Fraction(i * (old - 1), max(new - 1, 1)),
    "tf_crop_and_resize": lambda i, old, new: (old - 1) * (1 + 8 * (Fraction(i, new - 1) if new > 1 else HALF)) / 10,
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda it: math.ceil(it - HALF),
    "round_prefer_ceil": lambda it: math.floor(it + HALF),
}


def test_nearest_decides_ties_exactly(warm_cache):
    ways = [(source, rounding) for source in SOURCES for rounding in ROUNDINGS]
    nodes = [
        f'y{n} = Resize<coordinate_transformation_mode = "{source}", nearest_mode = "{rounding}">(x, roi, "", s)'
        for n, (source, rounding) in enumerate(ways)
    ]
    outputs = ", ".join(f"int32 y{n}" for n in range(len(ways)))
    text = f"(int32[n] x, bool[m] like) => ({outputs}) {{ s = Shape(like) {' '.join(nodes)} }}"
    prepared = onnx_backend.prepare(model(text, 19, roi=np.float32([0.1, 0.9])), cache_dir=warm_cache)
    for old, new in [(14, 1), (2, 82), (26, 22), *np.random.default_rng(0).integers(1, 50, (40, 2)).tolist()]:
        results = prepared.run([np.arange(old, dtype=np.int32), np.zeros(new, bool)])
        for (source, rounding), y in zip(ways, results, strict=True):
            expected = [min(max(ROUNDINGS[rounding](SOURCES[source](i, old, new)), 0), old - 1) for i in range(new)]
            assert y.tolist() == expected, (source, rounding, old, new)


@pytest.mark.parametrize(
    ("opset", "node", "scale", "expected"),
    [
        (19, 'Resize<nearest_mode = "floor">(x, "", s)', 0.6, [0, 2, 3, 5]),
        (10, "Resize(x, s)", 0.6, [0, 2, 4, 5]),
        (10, "Resize(x, s)", 0.3, [0, 4]),
        (10, "Resize(x, s)", 1.5, [0, 0, 1, 2, 2, 3, 4, 4, 5, 6]),
    ],
)
def test_nearest_by_a_scale(opset, node, scale, expected):
    graph = graph_of(model(f"(float[7] x) => (float y) {{ y = {node} }}", opset, s=np.float32([scale])))
    assert evaluated(graph, np.arange(7, dtype=np.float32))[0].tolist() == expected


@pytest.mark.parametrize(
    ("attributes", "x", "expected"),
    [
        ('mode = "linear"', np.uint8([0, 7, 255]), [0, 2, 7, 155, 255]),
        ('mode = "linear"', np.uint8([99, 99, 99]), [99] * 5),
        ('mode = "linear"', np.int8([0, -7, -128]), [0, -2, -7, -79, -128]),
        ('mode = "linear"', np.int32([2**31 - 1] * 3), [2**31 - 1] * 5),
        ('mode = "linear", antialias = 1', np.uint8([0, 7, 255]), [0, 3, 7, 156, 255]),
        ('mode = "cubic"', np.uint8([0, 0, 255]), [0, 0, 0, 156, 255]),
    ],
)
def test_integers_are_interpolated(warm_cache, attributes, x, expected):
    proto = model(f'({x.dtype}[3] x) => ({x.dtype} y) {{ y = Resize<{attributes}>(x, "", "", s) }}', s=[5])
    [y] = onnx_backend.run_model(proto, [x], cache_dir=warm_cache)
    assert (y.dtype, y.tolist()) == (x.dtype, expected)


@pytest.mark.parametrize("attributes", ['mode = "linear"', 'mode = "cubic", exclude_outside = 1'])
def test_antialiasing_follows_each_calls_sizes(tmp_path, warm_cache, attributes):
    text = f"""(float[n, h, w] x, float[2] by) => (float[n, 3, 4] y, float[n, ?, ?] z) {{
        y = Resize<{attributes}, antialias = 1, axes = [1, 2]>(x, "", "", s)
        z = Resize<{attributes}, antialias = 1, axes = [1, 2]>(x, "", by)
    }}"""
    onnx.save(proto := model(text, 19, s=[3, 4]), tmp_path / "model.onnx")
    program = kernelyard.build(tmp_path / "model.onnx", cache_dir=warm_cache, executor="local").programs[0]
    for shape, by in [((1, 14, 9), (0.25, 0.75)), ((2, 2, 4), (1.5, 1)), ((1, 3, 21), (0.5, 0.125))]:
        feed = {"x": normal(*shape), "by": np.float32(by)}
        for ours, expected in zip(program(**feed), ReferenceEvaluator(proto).run(None, feed), strict=True):
            np.testing.assert_allclose(ours, expected, atol=1e-5)


@pytest.mark.parametrize("scales", [(1, 1, 2, 3), (1, 4, 2, 1), (2, 2, 1, 2)])
def test_nearest_at_whole_scales(scales):
    x = normal(2, 3, 4, 5)
    for source, rounding in itertools.product(list(SOURCES)[:5], ROUNDINGS):
        node = f'Resize<coordinate_transformation_mode = "{source}", nearest_mode = "{rounding}">(x, "", s)'
        [y] = evaluated(
            graph_of(model(f"(float[2, 3, h, w] x) => (float y) {{ y = {node} }}", 19, s=np.float32(scales))), x
        )
        places = [
            [min(max(ROUNDINGS[rounding](SOURCES[source](i, old, old * k)), 0), old - 1) for i in range(old * k)]
            for old, k in zip(x.shape, scales, strict=True)
        ]
        assert np.array_equal(y, x[np.ix_(*places)]), (source, rounding)
