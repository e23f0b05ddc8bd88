"""The op table: one row for each primitive, with its kind, dtypes, shape rule and NumPy meaning."""

import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np

from kernelyard.backends.ir import meanings, places, shapes
from kernelyard.backends.ir.dtypes import BOOL, COMPLEX, FLOATS, HALVES, INTEGERS, REALS, STORABLE
from kernelyard.backends.ir.sizes import Shape
from kernelyard.lazy import dataclass


class Kind(Enum):
    """How an op's result depends on its operands' elements, which decides how it fuses."""

    ELEMENTWISE = auto()
    VIEW = auto()
    JOIN = auto()
    LOOKUP = auto()
    REDUCTION = auto()
    SCAN = auto()
    SCATTER = auto()
    SORT = auto()
    PRODUCT = auto()
    COMPOSITE = auto()
    CONTROL = auto()


@dataclass(frozen=True)
class Primitive:
    """One row of the table. `shape` and `meaning` take the operands, then the attributes by keyword."""

    kind: Kind
    operands: str
    """A letter each: `x` for data, all of one dtype; `b` for bool; `i` for an integer; `q` for bytes; `z` for bytes or
    float32; `f` for float32; `m` for a mask. `*` is any number of `x`."""
    dtypes: frozenset[str]
    meaning: Callable[..., Any]
    shape: Callable[..., Shape] = shapes.broadcast
    result: str | None = None
    """The result's dtype, where it is neither the data's nor given by a `dtype` attribute."""
    combiner: str | None = None
    """The elementwise op that a reduction repeats."""
    running: str | None = None
    """The elementwise op that a scan repeats."""
    quantised: str = ""
    """The operands of a second form, whose weights are bytes, followed by their scales and zero points."""


def _elementwise(arity: int, dtypes: frozenset[str], meaning: Callable[..., Any], result: str = "") -> Primitive:
    return Primitive(Kind.ELEMENTWISE, "x" * arity, dtypes, meaning, result=result or None)


def _reduction(dtypes: frozenset[str], ufunc: np.ufunc, combiner: str) -> Primitive:
    meaning = meanings.reduction(ufunc, combiner)
    return Primitive(Kind.REDUCTION, "x", dtypes, meaning, shapes.reduction, combiner=combiner)


def _scatter(ufunc: np.ufunc, combiner: str) -> Primitive:
    return Primitive(Kind.SCATTER, "xi", REALS - HALVES, meanings.segments(ufunc, combiner), shapes.segment_sum)


_PRODUCT_DTYPES = HALVES | {"float32"}
_BYTES = frozenset({"int8", "uint8"})
_WORDS = frozenset({"float32", "uint32", "float64", "uint64"})

PRIMITIVES: dict[str, Primitive] = {
    "Add": _elementwise(2, REALS | COMPLEX, np.add),
    "Sub": _elementwise(2, REALS | COMPLEX, np.subtract),
    "Mul": _elementwise(2, REALS | COMPLEX, np.multiply),
    "Div": _elementwise(2, REALS, meanings.divide),
    "FloorDiv": _elementwise(2, REALS, np.floor_divide),
    "Mod": _elementwise(2, REALS, np.fmod),
    "FloorMod": _elementwise(2, REALS, np.remainder),
    "Pow": _elementwise(2, REALS, meanings.power),
    "Maximum": _elementwise(2, REALS, np.maximum),
    "Minimum": _elementwise(2, REALS, np.minimum),
    "Neg": _elementwise(1, REALS | COMPLEX, np.negative),
    "Abs": _elementwise(1, REALS, np.abs),
    "Sqrt": _elementwise(1, FLOATS, np.sqrt),
    "Rsqrt": _elementwise(1, FLOATS, lambda x: 1 / np.sqrt(x)),
    "Reciprocal": _elementwise(1, FLOATS, np.reciprocal),
    "Exp": _elementwise(1, FLOATS, np.exp),
    "Log": _elementwise(1, FLOATS, np.log),
    "Tanh": _elementwise(1, FLOATS, np.tanh),
    "Expm1": _elementwise(1, FLOATS, np.expm1),
    "Erf": _elementwise(1, FLOATS, np.vectorize(math.erf, otypes=[np.float64])),
    "Sin": _elementwise(1, FLOATS, np.sin),
    "Cos": _elementwise(1, FLOATS, np.cos),
    "Asin": _elementwise(1, FLOATS, np.arcsin),
    "ACos": _elementwise(1, FLOATS, np.arccos),
    "Asinh": _elementwise(1, FLOATS, np.arcsinh),
    "Acosh": _elementwise(1, FLOATS, np.arccosh),
    "Atan2": _elementwise(2, FLOATS, np.arctan2),
    "Floor": _elementwise(1, FLOATS, np.floor),
    "Round": _elementwise(1, FLOATS, np.rint),
    "Greater": _elementwise(2, REALS, np.greater, "bool"),
    "GreaterEqual": _elementwise(2, REALS, np.greater_equal, "bool"),
    "Less": _elementwise(2, REALS, np.less, "bool"),
    "LessEqual": _elementwise(2, REALS, np.less_equal, "bool"),
    "Equal": _elementwise(2, REALS | BOOL, np.equal, "bool"),
    "NotEqual": _elementwise(2, REALS | BOOL, np.not_equal, "bool"),
    "IsInf": _elementwise(1, FLOATS, np.isinf, "bool"),
    "IsNan": _elementwise(1, FLOATS, np.isnan, "bool"),
    "LogicalAnd": _elementwise(2, BOOL, np.logical_and),
    "LogicalOr": _elementwise(2, BOOL, np.logical_or),
    "LogicalNot": _elementwise(1, BOOL, np.logical_not),
    "BitwiseAnd": _elementwise(2, INTEGERS, np.bitwise_and),
    "BitwiseOr": _elementwise(2, INTEGERS, np.bitwise_or),
    "BitwiseXor": _elementwise(2, INTEGERS, np.bitwise_xor),
    "ShiftLeft": _elementwise(2, INTEGERS, np.left_shift),
    "ShiftRight": _elementwise(2, INTEGERS, np.right_shift),
    "Complex": _elementwise(2, frozenset({"float32"}), meanings.make_complex, "complex64"),
    "CReal": _elementwise(1, COMPLEX, np.real, "float32"),
    "CImag": _elementwise(1, COMPLEX, np.imag, "float32"),
    "Select": Primitive(Kind.ELEMENTWISE, "bxx", STORABLE, np.where),
    "Cast": Primitive(Kind.ELEMENTWISE, "x", STORABLE - COMPLEX, meanings.cast, shapes.cast),
    "BitCast": Primitive(Kind.ELEMENTWISE, "x", _WORDS, meanings.bit_cast, shapes.cast),
    "Reshape": Primitive(Kind.VIEW, "x", STORABLE, lambda x, shape: x.reshape(shape), shapes.reshape),
    "BroadcastTo": Primitive(Kind.VIEW, "x", STORABLE, np.broadcast_to, shapes.broadcast_to),
    "Transpose": Primitive(Kind.VIEW, "x", STORABLE, lambda x, perm: x.transpose(perm), shapes.transpose),
    "UnPad": Primitive(Kind.VIEW, "x", STORABLE, meanings.unpad, shapes.unpad),
    "Pad": Primitive(Kind.JOIN, "xx", STORABLE, meanings.pad, shapes.pad),
    "Concat": Primitive(Kind.JOIN, "*", STORABLE, lambda *parts, axis: np.concatenate(parts, axis), shapes.concat),
    "Gather": Primitive(Kind.LOOKUP, "xi", STORABLE, meanings.gather, shapes.gather),
    "OneHot": Primitive(Kind.LOOKUP, "ixx", STORABLE, meanings.one_hot, shapes.one_hot),
    "Window": Primitive(Kind.LOOKUP, "x", STORABLE, meanings.window, shapes.window),
    "Position": Primitive(Kind.LOOKUP, "x", frozenset({"int32", "int64"}), meanings.position, shapes.position),
    "CumSum": Primitive(Kind.SCAN, "x", REALS, np.cumsum, shapes.scan, running="Add"),
    "CumProd": Primitive(Kind.SCAN, "x", REALS, np.cumprod, shapes.scan, running="Mul"),
    "SegmentSum": _scatter(np.add, "Add"),
    "SegmentProd": _scatter(np.multiply, "Mul"),
    "SegmentMax": _scatter(np.maximum, "Maximum"),
    "SegmentMin": _scatter(np.minimum, "Minimum"),
    "SegmentPut": Primitive(Kind.SCATTER, "xix", STORABLE, meanings.segment_put, shapes.segment_put),
    "SortKeys": Primitive(Kind.SORT, "x", frozenset({"uint64"}), meanings.sort_keys, shapes.sort_keys),
    "ReduceProd": _reduction(REALS, np.multiply, "Mul"),
    "ReduceSum": _reduction(REALS, np.add, "Add"),
    "ReduceMax": _reduction(REALS, np.maximum, "Maximum"),
    "ReduceMin": _reduction(REALS, np.minimum, "Minimum"),
    "ReduceAny": _reduction(BOOL, np.logical_or, "LogicalOr"),
    "MatMul": Primitive(Kind.PRODUCT, "xx", _PRODUCT_DTYPES, meanings.matmul, shapes.matmul),
    "PackedMatMul": Primitive(
        Kind.PRODUCT, "xqxz", frozenset({"float32"}), meanings.packed_matmul, shapes.packed_matmul
    ),
    "IntegerConv": Primitive(
        Kind.PRODUCT, "xxx", frozenset({"uint8"}), meanings.integer_conv, shapes.integer_conv, "int32"
    ),
    "IntegerMatMul": Primitive(
        Kind.PRODUCT, "xqx", frozenset({"uint8"}), meanings.integer_matmul, shapes.integer_matmul, "int32"
    ),
    "BlockMatMul": Primitive(Kind.PRODUCT, "xq", frozenset({"float32"}), meanings.block_matmul, shapes.block_matmul),
    "Attention": Primitive(Kind.PRODUCT, "xxxm", _PRODUCT_DTYPES, meanings.attention, shapes.attention, "float32"),
    "AttentionGrad": Primitive(
        Kind.PRODUCT, "xxxmxff", _PRODUCT_DTYPES, meanings.attention_grad, shapes.attention_grad, "float32"
    ),
    "FilterGradient": Primitive(
        Kind.PRODUCT, "xx", frozenset({"float32"}), meanings.filter_gradient, shapes.filter_gradient
    ),
    "TopPlaces": Primitive(Kind.PRODUCT, "x", frozenset({"float32"}), places.top, places.top_shape, "int64"),
    "TruePlaces": Primitive(Kind.PRODUCT, "x", BOOL, places.true, places.true_shape, "int64"),
    "Suppression": Primitive(
        Kind.PRODUCT, "xxx", frozenset({"float32"}), places.suppression, places.suppression_shape, "int64"
    ),
    "Conv2D": Primitive(Kind.PRODUCT, "xx", _PRODUCT_DTYPES, meanings.conv2d, shapes.conv2d, quantised="xqxx"),
}

ATTENTIONS = frozenset({"Attention", "AttentionGrad"})
PLACES = frozenset({"TopPlaces", "TruePlaces", "Suppression"})
"""These multiply nothing. But like a product, each reads whole operands in memory, and may have an epilogue."""
PREFIXED = ATTENTIONS | frozenset({"BitCast", "SegmentProd", "SegmentMax", "SegmentMin", "SegmentPut", "SortKeys"})
PREFIXED |= PLACES | {"IntegerConv", "IntegerMatMul", "BlockMatMul"}
"""The primitives that the op library, and so a file, calls `math.NAME`."""

ROLE_DTYPES = {
    "b": BOOL,
    "f": {"float32"},
    "i": INTEGERS,
    "m": BOOL | _PRODUCT_DTYPES | {"int32"},
    "q": _BYTES,
    "z": _BYTES | {"float32"},
}
