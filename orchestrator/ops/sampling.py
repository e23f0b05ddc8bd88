"""Random numbers. Each is a function of a key and its own place, so it is the same on any target and in any thread.

The bits are SplitMix64's, by Steele, Lea and Flood.
"""

import math
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import INTEGERS, computed_in
from kernelyard.backends.ir.sizes import Shape, dense_strides
from kernelyard.orchestrator.ops.expanders import Indices, expander
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.slicing import Cut, cut
from kernelyard.orchestrator.ops.table import STRUCTURED
from kernelyard.orchestrator.ops.validation import NonNegativeInt

_GAMMA = 0x9E3779B97F4A7C15
_DIGITS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


def derived_key(g: Writer, key: Value, number: Value | int) -> Any:
    """The generator's output of this number, counting from 0. It serves as a key that is unrelated to the others."""
    steps = g.cast(number, "uint64") if isinstance(number, Value) else g.constant(number, "uint64")
    bits = g.cast(key, "uint64") + (steps + 1) * _GAMMA
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = g.BitwiseXor(bits, g.ShiftRight(bits, shift)) * factor
    return g.BitwiseXor(bits, g.ShiftRight(bits, 31))


def _bits(g: Writer, key: Value, shape: Shape, stream: int = 0) -> Any:
    if key.dtype not in INTEGERS or key.tensor.size != 1:
        raise InputError(f"its key must be one integer, not {key.tensor}")
    return derived_key(
        g, derived_key(g, g.reshape(key, []), stream), g.Position(shape=shape, strides=dense_strides(shape))
    )


def _fraction(g: Writer, bits: Value, digits: int, dtype: str) -> Any:
    """The leading bits, as a number from 0 to 1. Signed integers convert faster."""
    return g.cast(g.cast(g.ShiftRight(bits, 64 - digits), "int32" if digits < 32 else "int64"), dtype) * 2.0**-digits


def _wanted(g: Writer) -> tuple[Shape, str]:
    dtype, stated = g.declared[0] or "float32", g.declared[1]
    shape = tuple(size for size in stated or () if size is not None)
    if shape != stated or dtype not in _DIGITS:
        raise InputError("it needs a shape with no size left open, and a floating-point dtype")
    return shape, dtype


@expander("math.RandomUniform")
def uniform(g: Writer, key: Indices) -> Any:
    """From 0 up to 1, which never comes."""
    shape, dtype = _wanted(g)
    return _fraction(g, _bits(g, key, shape), _DIGITS[dtype], computed_in(dtype))


@expander("math.RandomNormal")
def normal(g: Writer, key: Indices) -> Any:
    """By Box and Muller's transform."""
    shape, dtype = _wanted(g)
    bits, dtype = _bits(g, key, shape), computed_in(dtype)
    digits, others = (53, _bits(g, key, shape, 1)) if dtype == "float64" else (31, g.ShiftLeft(bits, 32))
    radius = g.Sqrt(g.Log(_fraction(g, bits, digits, dtype) + 2.0**-digits) * -2)
    return radius * g.Cos(_fraction(g, others, digits, dtype) * (2 * math.pi))


@expander("math.Multinomial", level=STRUCTURED)
def multinomial(g: Writer, key: Indices, logits: Value, *, samples: NonNegativeInt = 1) -> Any:
    """Classes of the last axis, drawn with replacement."""
    if not logits.shape or logits.shape[-1] == 0:
        raise InputError(f"shape {list(logits.shape)} has no classes")
    *rows, classes = logits.shape
    weights = g.Exp(logits - g.ReduceMax(logits, axis=-1, keep_dims=True))
    totals = g.reshape(g.CumSum(g.cast(weights, "float64"), axis=-1), [*rows, 1, classes])
    whole = cut(g, totals, {len(rows) + 1: Cut(classes + -1, 1)})
    marks = g.math.RandomUniform(key, shape=[*rows, samples, 1], dtype="float64") * whole
    return g.ReduceSum(g.cast(totals <= marks, "int64"), axis=-1)
