"""The evaluator, against values worked out by hand or by plain loops."""

import numpy as np
import pytest
from graphs import graph_of
from numpy.testing import assert_array_equal

from kernelyard.backends.ir.evaluate import evaluate

NAN, INF = np.nan, np.inf
M = np.float32([[1, 2, 3], [4, 5, 6]])
LEFT, RIGHT = np.int32([7, -7, 7, -7, 7]), np.int32([2, 2, -2, -2, 0])


def _evaluated(op, *operands, **attributes):
    def define(g):
        inputs = [g.input(*x.shape, dtype=x.dtype.name) if isinstance(x, np.ndarray) else x for x in operands]
        return getattr(g, op)(*inputs, **attributes)

    [result] = evaluate(graph_of(define), [x for x in operands if isinstance(x, np.ndarray)]).values()
    return result


BY_HAND = [
    ("Div", [LEFT, RIGHT], {}, np.int32([3, -3, -3, 3, 0])),
    ("FloorDiv", [LEFT, RIGHT], {}, np.int32([3, -4, -4, 3, 0])),
    ("Mod", [LEFT, RIGHT], {}, np.int32([1, -1, 1, -1, 0])),
    ("FloorMod", [LEFT, RIGHT], {}, np.int32([1, 1, -1, -1, 0])),
    ("Pow", [np.int32([2, 2, -1, 1, 0]), np.int32([10, -1, -3, -2, 0])], {}, np.int32([1024, 0, -1, 1, 1])),
    ("Add", [np.int8([127]), 1], {}, np.int8([-128])),
    ("Maximum", [np.float32([NAN, 1, 1]), np.float32([1, NAN, 2])], {}, np.float32([NAN, NAN, 2])),
    ("Rsqrt", [np.float32([4, 0, -1, INF])], {}, np.float32([0.5, INF, NAN, 0])),
    ("Select", [np.array([[True], [False]]), M, -1], {}, np.float32([[1, 2, 3], [-1, -1, -1]])),
    ("Cast", [np.float32([2049, 2051, 65520])], {"dtype": "float16"}, np.float16([2048, 2052, INF])),
    ("Cast", [np.float32([1.9, -1.9, 257])], {"dtype": "int8"}, np.int8([1, -1, 1])),
    ("Cast", [np.float32([0, 0.1, NAN])], {"dtype": "bool"}, np.array([False, True, True])),
    ("Complex", [np.float32([1]), np.float32([INF])], {}, np.complex64([complex(1, INF)])),
    ("Mul", [np.complex64([1 + 2j]), np.complex64([3 - 1j])], {}, np.complex64([5 + 5j])),
    ("AddN", [np.float16([2048]), np.float16([1]), np.float16([1])], {}, np.float16([2050])),
    ("ReduceSum", [M], {"axis": 0}, np.float32([5, 7, 9])),
    ("ReduceSum", [np.ones(5000, "float16")], {}, np.array(5000, "float16")),
    ("ReduceMin", [M], {"axis": -1, "keep_dims": True}, np.float32([[1], [4]])),
    ("ReduceMax", [M[:, :0]], {"axis": 1}, np.float32([-INF, -INF])),
    ("ElemAny", [M > 5], {}, np.array(True)),
    ("Transpose", [M[None]], {"perm": [2, 0, 1]}, np.float32([[[1, 4]], [[2, 5]], [[3, 6]]])),
    ("Reshape", [M], {"shape": [-1, 2]}, np.float32([[1, 2], [3, 4], [5, 6]])),
    ("Concat", [M[:, :1], M], {"axis": -1}, np.float32([[1, 1, 2, 3], [4, 4, 5, 6]])),
    ("PadAkg", [M[0]], {"head": [1], "tail": [2], "pad_val": 9}, np.float32([9, 1, 2, 3, 9, 9])),
    ("UnPadAkg", [M], {"tail": [1, 1]}, np.float32([[1, 2]])),
    ("Gather", [M, np.int32([2, -3, 3, -4])], {"axis": 1}, np.float32([[3, 1, 0, 0], [6, 4, 0, 0]])),
    ("OneHot", [np.int32([1, -1, 0]), 5, 2], {"depth": 2, "axis": 0}, np.float32([[2, 2, 5], [5, 2, 2]])),
    ("MatMul", [M, M, np.float32([1, 0])], {"transpose_b": True}, np.float32([[15, 32], [33, 77]])),
    ("MatMul", [M, M[:, :1]], {"transpose_a": True}, np.float32([[17], [22], [27]])),
]


@pytest.mark.parametrize(("op", "operands", "attributes", "expected"), BY_HAND, ids=[row[0] for row in BY_HAND])
def test_by_hand(op, operands, attributes, expected):
    assert_array_equal(_evaluated(op, *operands, **attributes), expected, strict=True)


def _whole_numbers(*shape):
    return np.random.default_rng(shape).integers(-5, 6, shape).astype("float32")


@pytest.mark.parametrize(("panel", "columns"), [(12, 5), (12, 24), (24, 59), (48, 49)])
def test_packed_panels_follow_one_another_with_the_remainder_last(panel, columns):
    a, b = _whole_numbers(2, 3), _whole_numbers(3, columns)
    packed = [b[k, j] for at in range(0, columns, panel) for k in range(3) for j in range(at, min(at + panel, columns))]
    assert_array_equal(_evaluated("MatMul", a, np.reshape(packed, b.shape), panel=panel), a @ b)


@pytest.mark.parametrize(
    ("stride", "dilation", "pads", "groups", "size"),
    [
        ([1, 1], [1, 1], [0, 0, 0, 0], 1, (4, 6)),
        ([2, 3], [1, 1], [1, 0, 0, 2], 2, (3, 3)),
        ([1, 2], [2, 3], [0, 1, 3, 0], 4, (3, 4)),
    ],
)
def test_convolution(stride, dilation, pads, groups, size):
    x, weights = _whole_numbers(2, 6, 7, 4), _whole_numbers(8, 3, 2, 4 // groups)
    expected = np.zeros((2, *size, 8), "float32")
    for n, row, column, o, i, j, c in np.ndindex(*expected.shape, *weights.shape[1:]):
        down, across = row * stride[0] + i * dilation[0] - pads[0], column * stride[1] + j * dilation[1] - pads[2]
        if 0 <= down < 6 and 0 <= across < 7:
            channel = o // (8 // groups) * (4 // groups) + c
            expected[n, row, column, o] += x[n, down, across, channel] * weights[o, i, j, c]
    actual = _evaluated("Conv2D", x, weights, stride=stride, dilation=dilation, pad_list=pads, groups=groups)
    assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(("rounding", "expected"), [(True, 0), (False, 1)])
def test_rounding_between_ops_is_a_choice(rounding, expected):
    graph = graph_of(lambda g: g.Sub(g.Add(x := g.input(1, dtype="float16"), 1), x))
    assert evaluate(graph, [np.float16([2048])], rounding=rounding)[graph.outputs[0]] == expected


def test_an_assignment_is_reported_and_the_argument_left_alone():
    graph = graph_of(lambda g: g.Add(g.Assign(x := g.input(1), g.Mul(x, 10)), x))
    x = np.float32([2])
    values = evaluate(graph, [x])
    assert (values[graph.outputs[0]], values[graph.updates[graph.inputs[0]]], x) == (22, 20, 2)
