"""Ops that work element by element."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from kernelyard.backends.ir.dtypes import FLOATS, numpy_dtype
from kernelyard.orchestrator.frontends.onnx.rules.table import rule
from kernelyard.orchestrator.frontends.onnx.tracing.dtypes import dtype_of
from kernelyard.orchestrator.frontends.onnx.tracing.writer import ModelWriter
from kernelyard.orchestrator.ops.expression import Value
from kernelyard.orchestrator.ops.maths import clamped

_SAME_NAME = "Abs Acosh Add Asin Asinh Cos Div Equal Exp Expm1 Floor Greater Less Mul Neg Reciprocal Round Sigmoid"
_NAMES = {name: name for name in f"{_SAME_NAME} Sign Sin Sqrt Sub Tanh".split()} | {
    "Acos": "ACos",
    "And": "LogicalAnd",
    "BitwiseAnd": "BitwiseAnd",
    "BitwiseOr": "BitwiseOr",
    "BitwiseXor": "BitwiseXor",
    "GreaterOrEqual": "GreaterEqual",
    "IsNaN": "IsNan",
    "LessOrEqual": "LessEqual",
    "Not": "LogicalNot",
    "Or": "LogicalOr",
    "Relu": "ReLU",
    "Where": "Select",
    "PRelu": "nn.LeakyReLU",
    "Xor": "NotEqual",
}
_NAMES |= {name: f"math.{name}" for name in ("Atan", "Atanh", "Ceil", "Cosh", "Log1p", "Sinh", "Tan")}
_NAMES |= {name: f"nn.{name}" for name in ("HardSwish", "Mish", "Softplus")}


def _named(name: str, g: ModelWriter, *inputs: Value) -> Any:
    return g.op(name, *inputs)


def _hard_sigmoid(g: ModelWriter, x: Value, *, alpha: float, beta: float) -> Any:
    return clamped(g, x * alpha + beta, 0, 1)


_FORMULAS: dict[str, Callable[..., Any]] = {
    "Celu": lambda g, x, alpha: g.nn.Elu(x, alpha, 1 / g.constant(alpha, x.dtype)),
    "Elu": lambda g, x, alpha: g.nn.Elu(x, alpha),
    "Erf": lambda g, x: g.Erf(x) if x.dtype in FLOATS else g.cast(g.Erf(g.cast(x, "float64")), x.dtype),
    "Gelu": lambda g, x, approximate: g.GeLU(x, approximate=approximate),
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda g, x, alpha: g.nn.LeakyReLU(x, alpha),
    "Max": lambda g, *inputs: reduce(g.Maximum, inputs),
    "Mean": lambda g, *inputs: reduce(g.Add, inputs) / len(inputs),
    "Min": lambda g, *inputs: reduce(g.Minimum, inputs),
    "Selu": lambda g, x, alpha, gamma: gamma * g.nn.Elu(x, alpha),
    "Softsign": lambda g, x: x / (1 + g.Abs(x)),
    "Sum": lambda g, *inputs: reduce(g.Add, inputs),
    "Swish": lambda g, x, alpha: x / (1 + g.Exp(x * -alpha)),
    "ThresholdedRelu": lambda g, x, alpha: g.Select(x > alpha, x, 0),
}

for _name, _spelling in _NAMES.items():
    rule(_name)(partial(_named, _spelling))
for _name, _formula in _FORMULAS.items():
    rule(_name, widen=True)(_formula)


@rule("Identity")
def identity(g: ModelWriter, x: Value) -> Any:
    return x


@rule("Cast")
def cast(g: ModelWriter, x: Value, *, to: int, saturate: int = 1, round_mode: str = "") -> Any:
    """The last two concern only 8-bit floats. Even to its own dtype, a cast is where a 16-bit float rounds."""
    return g.Cast(x, dtype=dtype_of(to))


@rule("CastLike")
def cast_like(g: ModelWriter, x: Value, like: Value, *, saturate: int = 1, round_mode: str = "") -> Any:
    return g.cast(x, like.dtype)


@rule("BitCast")
def bit_cast(g: ModelWriter, x: Value, *, to: int) -> Any:
    return g.math.BitCast(x, dtype=dtype_of(to))


@rule("Pow")
def power(g: ModelWriter, x: Value, exponent: Value) -> Any:
    if x.dtype == exponent.dtype:
        return x**exponent
    known = g.peek(exponent)
    fits = known is not None and known.size == 1 and known.astype(numpy_dtype(x.dtype)).item() == known.item()
    dtype = x.dtype if fits or not {x.dtype, exponent.dtype} & FLOATS else "float64"
    return g.cast(g.cast(x, dtype) ** g.cast(exponent, dtype), x.dtype)


@rule("Mod")
def mod(g: ModelWriter, a: Value, b: Value, *, fmod: int) -> Any:
    return g.Mod(a, b) if fmod else g.FloorMod(a, b)


@rule("Clip")
def clip(g: ModelWriter, x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Any:
    return clamped(g, x, min, max)


@rule("Shrink")
def shrink(g: ModelWriter, x: Value, *, bias: float, lambd: float) -> Any:
    real = g.widened(x) if x.dtype in FLOATS else g.cast(x, "float64")
    return g.cast(g.Select(real < -lambd, real + bias, g.Select(real > lambd, real - bias, 0)), x.dtype)


@rule("IsInf")
def is_inf(g: ModelWriter, x: Value, *, detect_negative: int, detect_positive: int) -> Any:
    # Nothing equals NaN.
    ends = (-math.inf if detect_negative else math.nan), (math.inf if detect_positive else math.nan)
    return g.LogicalOr(x == ends[0], x == ends[1])


@rule("BitwiseNot")
def bitwise_not(g: ModelWriter, x: Value) -> Any:
    return g.cast(g.constant(-1), x.dtype) - x


@rule("BitShift")
def bit_shift(g: ModelWriter, x: Value, places: Value, *, direction: str) -> Any:
    return g.op({"LEFT": "ShiftLeft", "RIGHT": "ShiftRight"}[direction], x, places)
