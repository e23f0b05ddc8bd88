"""Multiplies in integers where both of a product's operands are bytes, for targets that can."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.costs import Machine
from kernelyard.backends.ir.evaluate import fold
from kernelyard.backends.ir.graph import Composite, Graph, Op, Tensor, fused_nodes
from kernelyard.backends.ir.meanings import Array, unpacked
from kernelyard.backends.ir.ops import Kind
from kernelyard.backends.ir.sizes import product
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.ops.call import Call, axis_of
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.integers import INTEGER_PRODUCTS
from kernelyard.orchestrator.ops.pooling import channels_first, channels_last
from kernelyard.orchestrator.ops.quantisation import swapped
from kernelyard.orchestrator.passes.panels import block_panels, integer_panels

_SIGNS = ("nn.Dequantize", "nn.QuantizedMatMul", "nn.QuantizedConv", "nn.RoundToBytes")
_BYTES = ("int8", "uint8")
_POINTWISE = {"stride": (1, 1), "dilation": (1, 1), "pads": (0, 0, 0, 0), "groups": 1}
_MOST_OPS = 24
"""Ops between a weight and the constants that it is made from."""
_STEPS = 2.0**-40, 2.0**40
"""The scales of a result that are folded into its product's."""
_MOST_DEPTH = 2**31 // 255**2
"""Of a product that is stated in floats, whose sums must not wrap."""


class _NotIntegers(InputError):
    """The product stays as it is stated."""


class _Decoded(NamedTuple):
    """An `nn.Dequantize` of bytes, and the views that lead from it to a product."""

    op: Op
    views: list[Op]


def multiply_integers(graph: Graph, machine: Machine) -> Graph:
    """The same results, with an integer primitive for each product that can be one. Known weights are packed now."""
    names = {op.name for op in graph.ops}
    if not machine.integer_products and (stated := names.intersection(INTEGER_PRODUCTS)):
        raise InputError(f"math.{min(stated)} is only for CPUs; build the model that this graph was made from")
    if graph.fused or not machine.integer_products or names.isdisjoint(_SIGNS):
        return graph
    graph = _rewritten(graph, _PRODUCTS)
    return _rewritten(graph, _QUANTISERS) if "nn.Quantize" in names else graph


def _rewritten(graph: Graph, rewrites: Mapping[str, Sequence[Callable[["_Rewriter", Op], Value]]]) -> Graph:
    makers = {y: op for op in graph.ops for y in op.outputs}
    readers = Counter([*graph.results, *(x for op in graph.ops for x in op.inputs)])
    ops: list[Op] = []
    for op in graph.ops:
        replacement = [op]
        for rewrite in rewrites.get(op.name, ()):
            call = Call([], {}, op.output.name, op.origin)
            with suppress(InputError):  # the primitives' own rules say which sizes they can take
                y = call.cast(rewrite(_Rewriter(Writer(call), makers, readers), op).tensor, op.output.dtype)
                replacement = [*call.ops, Op("Reshape", (y,), {"shape": op.output.shape}, op.output, op.origin)]
                break
        ops += replacement
    return replace(graph, nodes=tuple(fused_nodes([("graph", ops)], graph.results)))


def _need(condition: object) -> None:
    if not condition:
        raise _NotIntegers("it is not a product of bytes that the primitive takes")


def _known(x: Tensor, makers: Mapping[Tensor, Op], steps: int = _MOST_OPS) -> Tensor:
    """A constant, though the model may state it as a few ops on others."""
    if x.value is not None:
        return x
    _need(steps and x in makers)
    op, known = makers[x], {}
    _need(op.kind in (Kind.VIEW, Kind.ELEMENTWISE, Kind.COMPOSITE))
    for it in op.inputs:
        known[it] = _known(it, makers, steps - 1)
    for part in op.body if isinstance(op, Composite) else [op]:
        _need(not isinstance(part, Composite))
        folded = fold(Op(part.name, tuple(known.get(it, it) for it in part.inputs), part.attributes, part.output))
        _need(folded)
        known[part.output] = folded or x
    return known[x]


class _Rewriter:
    """Each method raises `InputError` where it does not apply."""

    def __init__(self, g: Writer, makers: Mapping[Tensor, Op], readers: Mapping[Tensor, int]) -> None:
        self._g, self._makers, self._readers = g, makers, readers

    def _array(self, x: Tensor) -> Array:
        _need(isinstance(x.size, int) and x.size)
        shape: Any = x.shape
        return np.broadcast_to(np.asarray(_known(x, self._makers).value), shape)

    def _unsigned(self, x: Value) -> Any:
        """Signed bytes are raised by 128."""
        return self._g.BitwiseXor(self._g.cast(x, "uint8"), 128) if x.dtype == "int8" else x

    def _convolved(self, x: Value, zero: Value, weights: Array, zeros: Array, **slide: Any) -> Value:
        """NHWC bytes and OHWI weights."""
        g = self._g
        _need(zero.tensor.size == 1 and zero.dtype == x.dtype and zeros.size in (1, len(weights)))
        _need(zeros.dtype == weights.dtype and all(isinstance(it, int) for it in slide["pads"]))
        _need(x.shape[3] == weights.shape[3] * slide["groups"] and len(weights) % slide["groups"] == 0)
        x, zero = self._unsigned(x), self._unsigned(zero)
        panels, form = integer_panels(weights, np.broadcast_to(zeros.reshape(-1), len(weights)), **slide)
        return g.primitive("IntegerConv", x, g.constant(panels), g.reshape(zero, []), **slide, **form)

    def _multiplied(self, x: Value, zero: Value, matrix: Array, zeros: Array) -> Any:
        g, (depth, columns) = self._g, matrix.shape
        rows = g.reshape(x, [product(x.shape[:-1]), 1, 1, depth])
        y = self._convolved(rows, zero, matrix.T[:, None, None], zeros, **_POINTWISE)
        return g.reshape(y, [*x.shape[:-1], columns])

    def _of_data(self, a: Value, b: Value, a_zero: Value, b_zero: Value) -> Value:
        g = self._g
        _need(a_zero.tensor.size == product(b_zero.shape[:-1]) == 1 and isinstance(b_zero.tensor.size, int))
        _need((a.dtype, b.dtype) == (a_zero.dtype, b_zero.dtype) and 0 not in (*a.shape, *b.shape))
        zeros = (g.reshape(it, [it.tensor.size]) for it in (self._unsigned(a_zero), g.cast(b_zero, "uint8")))
        return g.primitive("IntegerMatMul", self._unsigned(a), b, g.Concat(*zeros, axis=0))

    def integer_product_of_data(self, op: Op) -> Any:
        g = self._g
        a, b, *zeros = (Value(g, it) for it in op.inputs)
        _need(len(b.shape) == 2 or (len(b.shape) > 2 and a.shape[:-2] == b.shape[:-2]))
        return self._of_data(g.reshape(a, [product(a.shape[:-1]), b.shape[0]]) if len(b.shape) == 2 else a, b, *zeros)

    def integer_product(self, op: Op) -> Any:
        x, matrix, zero, zeros = op.inputs
        _need(len(matrix.shape) == 2 and product(zeros.shape[:-1]) == 1)
        return self._multiplied(Value(self._g, x), Value(self._g, zero), self._array(matrix), self._array(zeros))

    def integer_convolution(self, op: Op) -> Any:
        g, (image, filters, zero, zeros), how = self._g, op.inputs, op.attributes
        _need(len(image.shape) in (3, 4))
        x, weights = channels_last(g, Value(g, image)), np.moveaxis(self._array(filters), 1, -1)
        if line := len(image.shape) == 3:
            x, weights = g.reshape(x, [x.shape[0], 1, *x.shape[1:]]), weights[:, None]
        pads = (0, 0) * line + tuple(it for both in zip(how["head"], how["tail"], strict=True) for it in both)
        steps = {name: (1,) * line + tuple(how[name]) for name in ("stride", "dilation")}
        y = self._convolved(x, Value(g, zero), weights, self._array(zeros), **steps, pads=pads, groups=how["groups"])
        return channels_first(g, g.reshape(y, [y.shape[0], *y.shape[1 + line :]]))

    def _decoded(self, x: Tensor) -> _Decoded:
        views: list[Op] = []
        while (op := self._makers.get(x)) and op.name in ("Reshape", "Transpose"):
            views.insert(0, op)
            x = op.inputs[0]
        if not op or op.name != "nn.Dequantize" or op.inputs[0].dtype not in _BYTES or op.attributes["block_size"]:
            raise _NotIntegers("it does not come from bytes")
        return _Decoded(op, views)

    def _data(self, source: _Decoded) -> tuple[Value, Value, Value]:
        """The bytes, and their one scale and zero point."""
        g = self._g
        x, scale, *zero = (Value(g, it) for it in source.op.inputs)
        _need(scale.tensor.size == 1)
        for view in source.views:
            x = g.primitive(view.name, x, **view.attributes)
        return x, g.reshape(g.cast(scale, "float32"), []), zero[0] if zero else g.constant(0, x.dtype)

    def _weights(self, source: _Decoded, axis: int) -> tuple[Array, Array, Array]:
        """The bytes, and the scale and zero point of each index along an axis."""
        codes, *parameters = map(self._array, source.op.inputs)
        arrays = [codes]
        for it in (*parameters, np.zeros((), codes.dtype))[:2]:
            along = axis_of(source.op.attributes["axis"], codes.ndim) if it.size > 1 else codes.ndim - 1
            arrays.append(np.broadcast_to(it.reshape([-1] + [1] * (codes.ndim - 1 - along)), codes.shape))
        for view in source.views:
            how = view.attributes
            arrays = [it.transpose(how["perm"]) if "perm" in how else it.reshape(how["shape"]) for it in arrays]
        firsts = []
        for it in arrays[1:]:
            lines = np.moveaxis(it, axis, 0)
            first = lines[(slice(None), *[slice(1)] * (it.ndim - 1))]
            _need(not any(lines.strides[1:]) or (lines == first).all())
            firsts.append(first.reshape(-1))
        _need(codes.size // len(firsts[0]) <= _MOST_DEPTH)
        return arrays[0], firsts[0].astype(np.float32), firsts[1]

    def _scaled(self, total: Value, scale: Value, scales: Array) -> Any:
        g = self._g
        return g.cast(total, "float32") * (scale * g.constant(scales[0] if (scales == scales[0]).all() else scales))

    def product(self, op: Op) -> Any:
        g, how = self._g, op.attributes
        _need(len(op.output.shape) == 2 and not how["panel"])
        left, right = map(self._decoded, op.inputs)
        matrix, scales, zeros = self._weights(right, 0 if how["transpose_b"] else 1)
        x, scale, zero = self._data(left)
        x = g.transpose(x, [1, 0]) if how["transpose_a"] else x
        return self._scaled(self._multiplied(x, zero, matrix.T if how["transpose_b"] else matrix, zeros), scale, scales)

    def product_of_data(self, op: Op) -> Any:
        g, how = self._g, op.attributes
        (a, a_scale, a_zero), (b, b_scale, b_zero) = (self._data(self._decoded(it)) for it in op.inputs)
        a, b = (swapped(g, it) if how[flag] else it for it, flag in ((a, "transpose_a"), (b, "transpose_b")))
        _need(not how["panel"] and isinstance(depth := a.shape[-1], int) and depth <= _MOST_DEPTH)
        return g.cast(self._of_data(a, b, a_zero, b_zero), "float32") * (a_scale * b_scale)

    def convolution(self, op: Op) -> Any:
        _need(len(op.inputs) == 2)
        left, right = map(self._decoded, op.inputs)
        (weights, scales, zeros), (x, scale, zero) = self._weights(right, 0), self._data(left)
        slide = {name: op.attributes[name] for name in _POINTWISE}
        return self._scaled(self._convolved(x, zero, weights, zeros, **slide), scale, scales)

    def block_product(self, op: Op) -> Any:
        g, (x, codes, scales, zeros), how = self._g, op.inputs, op.attributes
        rounding, bits, block = self._makers.get(x), how["bits"], how["block_size"]
        if not rounding or rounding.name != "nn.RoundToBytes" or rounding.attributes["block_size"] != block:
            raise _NotIntegers("its data must stay floats")
        _need(how["transpose_b"] and codes.dtype == "uint8" and how["zero_form"] != "levels")
        _need(codes.shape == (scales.shape[0], scales.shape[1] * (block * bits // 8)) and block % 16 == 0)
        points: Array | None = self._array(zeros)
        if how["zero_form"] == "packed":
            points = unpacked(self._array(zeros), bits)[:, : scales.shape[1]]
        usual = np.all(points == 2 ** (bits - 1))
        _need(usual or how["zero_form"] == "packed")
        panels, form = block_panels(self._array(codes), self._array(scales), None if usual else points)
        rows = Value(g, rounding.inputs[0])
        return g.primitive("BlockMatMul", rows, g.constant(panels), bits=bits, block_size=block, **form)

    def _in_steps(self, x: Tensor, step: float, limit: int = _MOST_OPS) -> Value:
        """A scaled integer product, perhaps with a bias and bounds, over `step`. Only its constants are divided."""
        _need(limit and self._readers[x] == 1 and x in self._makers and x.dtype == "float32")
        g, op = self._g, self._makers[x]
        if op.name in ("Reshape", "Transpose"):
            return g.primitive(op.name, self._in_steps(op.inputs[0], step, limit - 1), **op.attributes)
        _need(op.name in ("Mul", "Add", "Maximum", "Minimum"))
        data, other = op.inputs
        if op.name == "Mul":
            _need(data in self._makers and self._makers[data].name == "Cast")
            _need(self._makers[data].inputs[0].dtype == "int32")
        y = Value(g, data) if op.name == "Mul" else self._in_steps(data, step, limit - 1)
        return g.primitive(op.name, y, Value(g, _known(other, self._makers)) / step)

    def quantiser(self, op: Op) -> Any:
        g, (x, scale, *zero) = self._g, op.inputs
        _need(scale.size == 1 and _STEPS[0] < (step := self._array(scale).item()) < _STEPS[1])
        return g.nn.Quantize(self._in_steps(x, step), 1, *(Value(g, it) for it in zero), **op.attributes)


_QUANTISERS = {"nn.Quantize": (_Rewriter.quantiser,)}
_PRODUCTS = {
    "nn.QuantizedMatMul": (_Rewriter.integer_product, _Rewriter.integer_product_of_data),
    "nn.QuantizedConv": (_Rewriter.integer_convolution,),
    "MatMul": (_Rewriter.product, _Rewriter.product_of_data),
    "Conv2D": (_Rewriter.convolution,),
    "PackedMatMul": (_Rewriter.block_product,),
}
