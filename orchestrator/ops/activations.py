"""Expanders for ops that work element by element, and their gradients."""

import math
from typing import Annotated, Any, Literal

from kernelyard.orchestrator.ops.expanders import expander
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.maths import clamped
from kernelyard.orchestrator.ops.validation import Where

Probability = Annotated[float, Where(gt=0, le=1)]
Approximation = Literal["tanh", "none"]

_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


@expander("Square", widen=False)
def square(g: Writer, x: Value) -> Any:
    return x * x


@expander("ReLU", widen=False)
def relu(g: Writer, x: Value) -> Any:
    return g.Maximum(x, 0)


@expander("ReluGrad", widen=False)
@expander("ReLUGrad", widen=False)
def relu_grad(g: Writer, dy: Value, y: Value) -> Any:
    return g.Select(y > 0, dy, 0)


@expander("Sigmoid")
def sigmoid(g: Writer, x: Value) -> Any:
    return 1 / (1 + g.Exp(-x))


@expander("SigmoidGrad")
def sigmoid_grad(g: Writer, y: Value, dy: Value) -> Any:
    return dy * y * (1 - y)


@expander("SiLU")
def silu(g: Writer, x: Value) -> Any:
    return x / (1 + g.Exp(-x))


@expander("SiLUGrad")
def silu_grad(g: Writer, dy: Value, x: Value) -> Any:
    gate = g.Sigmoid(x)
    return dy * gate * (1 + x * (1 - gate))


@expander("nn.LeakyReLU")
def leaky_relu(g: Writer, x: Value, slope: Value) -> Any:
    return g.Select(x > 0, x, x * slope)


@expander("nn.Elu")
def elu(g: Writer, x: Value, alpha: Value, input_scale: Value | None = None) -> Any:
    return g.Select(x > 0, x, alpha * g.Expm1(x if input_scale is None else x * input_scale))


@expander("nn.Softplus")
def softplus(g: Writer, x: Value) -> Any:
    return g.Maximum(x, 0) + g.math.Log1p(g.Exp(-g.Abs(x)))


@expander("nn.Mish")
def mish(g: Writer, x: Value) -> Any:
    return x * g.Tanh(g.nn.Softplus(x))


@expander("nn.HardSigmoid")
def hard_sigmoid(g: Writer, x: Value) -> Any:
    """Adding before scaling is exact near -3, where the result is small."""
    return clamped(g, x + 3, 0, 6) * (1 / 6)


@expander("nn.HardSwish")
def hard_swish(g: Writer, x: Value) -> Any:
    return x * g.nn.HardSigmoid(x)


def _normal_cdf(g: Writer, x: Value) -> Any:
    return 0.5 * (1 + g.Erf(x * math.sqrt(0.5)))


@expander("GeLU")
def gelu(g: Writer, x: Value, *, approximate: Approximation = "tanh") -> Any:
    """(1 + tanh u) / 2 is the sigmoid of 2u, which is cheaper, and accurate where it is small."""
    if approximate == "none":
        return x * _normal_cdf(g, x)
    return x / (1 + g.Exp(x * (-_GELU_SCALE - _GELU_SCALE * _GELU_CUBIC * (x * x))))


@expander("GeLUGrad")
def gelu_grad(g: Writer, dy: Value, x: Value, y: Value | None = None, *, approximate: Approximation = "tanh") -> Any:
    squared = x * x
    if approximate == "none":
        return dy * (_normal_cdf(g, x) + x * g.Exp(-0.5 * squared) * (1 / math.sqrt(2 * math.pi)))
    gate = g.Sigmoid(x * (_GELU_SCALE + _GELU_SCALE * _GELU_CUBIC * squared))
    return dy * (gate + x * gate * (1 - gate) * (_GELU_SCALE + 3 * _GELU_SCALE * _GELU_CUBIC * squared))


@expander("Dropout")
@expander("DropoutGrad")
def dropout(g: Writer, x: Value, mask: Value, *, keep_prob: Probability = 0.5) -> Any:
    """`mask` is 1 or true where an element is kept."""
    return x * (1 / keep_prob) * g.Cast(mask, dtype=x.dtype)


@expander("GkDropout")
def dropout_from_noise(g: Writer, x: Value, noise: Value, *, keep_prob: Probability = 0.5) -> Any:
    """`noise` is uniform between 0 and 1. The second result is the mask."""
    mask = g.Cast(noise <= keep_prob, dtype=x.dtype)
    return g.Dropout(x, mask, keep_prob=keep_prob), mask


@expander("Sign", widen=False)
def sign(g: Writer, x: Value) -> Any:
    return g.Select(x > 0, 1, x if x.dtype.startswith("u") else g.Select(x < 0, -1, g.Abs(x)))


@expander("IsFinite", widen=False)
def is_finite(g: Writer, x: Value) -> Any:
    return g.Abs(x) < math.inf if x.dtype.startswith("float") else g.Equal(x, x)


@expander("ZerosLike", widen=False)
def zeros_like(g: Writer, x: Value) -> Any:
    return g.BroadcastTo(0, shape=x.shape, dtype=x.dtype)


@expander("SelectGT", widen=False)
def select_greater(g: Writer, a: Value, b: Value, yes: Value, no: Value) -> Any:
    return g.Select(a > b, yes, no)


@expander("SelectLT", widen=False)
def select_less(g: Writer, a: Value, b: Value, yes: Value, no: Value) -> Any:
    return g.Select(a < b, yes, no)
