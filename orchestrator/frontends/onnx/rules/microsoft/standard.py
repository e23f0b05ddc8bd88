"""Ops that ONNX Runtime had before the standard did, or that differ from a standard one only in their types."""

from collections.abc import Callable
from typing import Any

from kernelyard.orchestrator.frontends.onnx.rules.microsoft.table import microsoft
from kernelyard.orchestrator.frontends.onnx.rules.microsoft.weights import dynamically_quantised
from kernelyard.orchestrator.frontends.onnx.rules.recurrent import part, recurrent_layer
from kernelyard.orchestrator.frontends.onnx.rules.table import RULES
from kernelyard.orchestrator.frontends.onnx.tracing.writer import ModelWriter
from kernelyard.orchestrator.ops.call import axis_of
from kernelyard.orchestrator.ops.expression import Value
from kernelyard.orchestrator.ops.products import matmul
from kernelyard.orchestrator.ops.recurrent import lstm_steps


@microsoft("GridSample")
def grid_sample(
    g: ModelWriter,
    x: Value,
    grid: Value,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: int = 0,
) -> Any:
    return RULES["GridSample"].write(g, x, grid, mode=mode, padding_mode=padding_mode, align_corners=align_corners)


@microsoft("Trilu")
def triangle(g: ModelWriter, x: Value, k: Value | None = None, *, upper: int = 1) -> Any:
    return RULES["Trilu"].write(g, x, k, upper=upper)


@microsoft("GatherND")
def gather_nd(g: ModelWriter, x: Value, indices: Value) -> Any:
    return RULES["GatherND"].write(g, x, indices)


@microsoft("Range")
def arange(g: ModelWriter, start: Value, limit: Value, delta: Value | None = None) -> Any:
    return RULES["Range"].write(g, start, limit, g.constant(1, start.dtype) if delta is None else delta)


@microsoft("ExpandDims")
def expand_dims(g: ModelWriter, x: Value, axis: Value) -> Any:
    [place] = (axis_of(it, len(x.shape) + 1) for it in g.numbers(axis))
    return g.reshape(x, [*x.shape[:place], 1, *x.shape[place:]])


@microsoft("MatMulInteger16")
def matmul_16(g: ModelWriter, a: Value, b: Value) -> Any:
    dtype = "uint32" if a.dtype == b.dtype == "uint16" else "int32"
    return matmul(g, g.cast(a, dtype), g.cast(b, dtype))


@microsoft("CDist")
def distances(g: ModelWriter, a: Value, b: Value, *, metric: str = "sqeuclidean") -> Any:
    apart = g.reshape(a, [a.shape[0], 1, a.shape[1]]) - g.reshape(b, [b.shape[0], a.shape[1]])
    squares = g.ReduceSum(apart * apart, axis=2)
    return g.Sqrt(squares) if {"euclidean": True, "sqeuclidean": False}[metric] else squares


@microsoft("DynamicQuantizeLSTM", also=recurrent_layer)
def quantised_lstm(
    g: ModelWriter,
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    lengths: Value | None,
    h: Value | None,
    c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    direction: str = "forward",
    input_forget: int = 0,
    **stated: Any,
) -> Any:
    """Its weights are stored transposed. As in ONNX Runtime, the inputs and each step's state are rounded to bytes."""

    def own(x: Value, number: int) -> Any:
        """A known weight stays a constant, so that a loop's body can pack it."""
        known = g.peek(x)
        return part(g, x, 0, number) if known is None else g.constant(known[number])

    def projection(number: int, *weights: Value) -> Callable[[Value], Any]:
        matrix, scales, zeros = (own(it, number) for it in weights)

        def project(x: Value) -> Any:
            codes, scale, zero = dynamically_quantised(g, x)
            return g.cast(g.nn.QuantizedMatMul(codes, matrix, zero, zeros), "float32") * (scale * scales)

        return project

    def write(number: int, operands: Any, biases: Any, states: Any, lengths: Value | None, **how: Any) -> Any:
        given = projection(number, w, w_scale, w_zero)(operands[0]) + g.Add(*biases)
        recur, peeps = projection(number, r, r_scale, r_zero), None if peepholes is None else own(peepholes, number)
        return lstm_steps(g, given, recur, states, lengths, peeps, coupled=bool(input_forget), **how)

    inputs = [x, g.transpose(w, [0, 2, 1]), g.transpose(r, [0, 2, 1]), b, lengths]
    return recurrent_layer(g, write, ["sigmoid", "tanh", "tanh"], inputs, [h, c], direction=direction, **stated)
