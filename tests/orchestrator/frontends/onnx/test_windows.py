"""Seeded pools that go an axis at a time, and depthwise transposed convolutions, beside ONNX Runtime."""

import random

import numpy as np
import pytest
from onnx_models import evaluated, graph_of, model, normal

onnxruntime = pytest.importorskip("onnxruntime")


def _agree(node, sizes, **weights):
    x, source = (
        normal(2, 3, 17, 15),
        model(f"(float[2, 3, {sizes}] x) => (float[n, c, i, j] y) {{ y = {node} }}", 19, **weights),
    )
    [expected] = onnxruntime.InferenceSession(source.SerializeToString()).run(None, {"x": x})
    np.testing.assert_allclose(
        *evaluated(graph_of(source), x), expected, rtol=1e-5, atol=1e-5, strict=True, err_msg=node
    )


@pytest.mark.parametrize("sizes", ["17, 15", "h, w"])
def test_large_pools(sizes):
    choose = random.Random(0).choice
    for op in ["MaxPool", "AveragePool"] * 10:
        window, strides = ([choose(its) for _ in range(2)] for its in ([3, 5, 9, 13], [1, 2, 3]))
        pads = [choose([0, 1, 2]) for _ in range(4)]
        _agree(
            f"{op}<kernel_shape = {window}, strides = {strides}, pads = {pads}, ceil_mode = {choose([0, 1])}>(x)", sizes
        )


@pytest.mark.parametrize("sizes", ["17, 15", "h, w"])
def test_depthwise_transposed_convolutions(sizes):
    choose = random.Random(0).choice
    for _ in range(20):
        window, strides, dilations = ([choose(its) for _ in range(2)] for its in ([1, 2, 3, 4], [1, 2, 2], [1, 1, 2]))
        pads = [choose([0, 1, 2]) for _ in range(4)]
        node = f"ConvTranspose<group = 3, strides = {strides}, dilations = {dilations}, pads = {pads}>(x, k)"
        _agree(node, sizes, k=normal(3, 1, *window))
