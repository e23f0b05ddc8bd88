"""What the node tests leave out: dynamic sizes, repeated indices, long integer sums and odd values."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnx_models import evaluated, graph_of, model, normal

IMAGE_OPS = {
    'Conv<auto_pad = "SAME_LOWER", strides = [2, 3], group = 2>(x, w)': {"w": normal(6, 2, 3, 4)},
    "ConvTranspose<strides = [2, 2], pads = [1, 0, 1, 2]>(x, w)": {"w": normal(4, 3, 4, 3)},
    "ConvTranspose<strides = [3, 1], dilations = [1, 2], output_padding = [2, 0]>(x, w)": {"w": normal(4, 2, 3, 2)},
    "MaxPool<kernel_shape = [3, 2], strides = [2, 2], ceil_mode = 1>(x)": {},
    "AveragePool<kernel_shape = [3, 3], strides = [2, 1], pads = [1, 1, 1, 1]>(x)": {},
    'Resize<mode = "linear">(x, "", scales)': {"scales": np.float32([1, 1, 1.5, 2])},
    'Resize<mode = "cubic", axes = [2, 3]>(x, "", "", sizes)': {"sizes": [4, 11]},
    'Pad<mode = "reflect">(x, pads)': {"pads": [0, 0, 2, 1, 0, 0, 0, 3]},
    'Einsum<equation = "...ij,...kj,l->...lki">(x, x, v)': {"v": normal(2)},
    "Trilu<upper = 0>(x)": {},
}


@pytest.mark.parametrize("node", IMAGE_OPS)
def test_an_op_on_images_of_any_size(node):
    proto = model(f"(float[n, 4, h, w_] x) => (float[?, ?, ?, ?] y) {{ y = {node} }}", **IMAGE_OPS[node])
    graph = graph_of(proto)
    for x in (normal(1, 4, 5, 8), normal(2, 4, 6, 7)):
        [expected] = ReferenceEvaluator(proto).run(None, {"x": x})
        np.testing.assert_allclose(evaluated(graph, x)[0], expected, atol=1e-4, strict=True)


@pytest.mark.parametrize("length", ["n", 5000])
def test_of_repeated_indices_the_last_one_writes(length):
    text = (
        f"(float[9] x, int64[{length}] at, float[{length}] new) => (float[9] y) {{ y = ScatterElements(x, at, new) }}"
    )
    x, at, new = normal(9), np.random.default_rng(0).integers(-3, 3, 5000), normal(5000)
    at[70:] = np.where(at[70:] == 1, 0, at[70:])
    [y] = evaluated(graph_of(model(text)), x, at, new)
    for place, value in zip(at, new, strict=True):
        x[place] = value
    np.testing.assert_array_equal(y, x)


def test_an_index_out_of_range_does_not_reach_the_next_row():
    graph = graph_of(model("(float[2, 2] x, int64[2, 1] at) => (float y) { y = GatherElements<axis = 1>(x, at) }"))
    assert evaluated(graph, np.float32([[1, 2], [3, 4]]), np.array([[2], [-3]]))[0].tolist() == [[0], [0]]


def test_long_integer_products_are_exact():
    a, b = (np.random.default_rng(0).integers(200, 256, shape, np.uint8) for shape in [(2, 3, 1001), (1001, 4)])
    graph = graph_of(model("(uint8[n, 3, 1001] a) => (int32 y) { y = MatMulInteger(a, b) }", b=b))
    np.testing.assert_array_equal(evaluated(graph, a)[0], a.astype(np.int32) @ b, strict=True)


@pytest.mark.parametrize(("largest", "order"), [(1, [1, 4, 0, 3, 2]), (0, [2, 0, 3, 4, 1])])
def test_top_k_orders_ties_infinities_and_nan(largest, order):
    graph = graph_of(model(f"(float[n] x) => (float y, int64 at) {{ y, at = TopK<largest = {largest}>(x, k) }}", k=[5]))
    assert evaluated(graph, np.float32([2, np.nan, -np.inf, 2, np.inf]))[1].tolist() == order


@pytest.mark.parametrize(
    ("op", "meaning"),
    [("Sinh", np.sinh), ("Cosh", np.cosh), ("Atanh", np.arctanh), ("Softplus", lambda x: np.logaddexp(0, x))],
)
def test_composed_functions_hold_at_the_extremes(op, meaning):
    x = np.float32([0, 1e-20, -1e-5, 0.999, -1, 30, -89, 89, 200, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        expected = meaning(x.astype(np.float64)).astype(np.float32)
    [y] = evaluated(graph_of(model(f"(float[n] x) => (float[n] y) {{ y = {op}(x) }}")), x)
    np.testing.assert_allclose(y, expected, rtol=1e-5)


def test_a_long_float16_softmax_does_not_overflow():
    graph = graph_of(model("(float16[n] x) => (float16[n] y) { y = Softmax(x) }"))
    assert (evaluated(graph, np.zeros(2**17, np.float16))[0] == 2**-17).all()
