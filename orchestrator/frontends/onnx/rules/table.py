"""The table of ONNX's ops."""

from collections.abc import Callable, Collection, Sequence
from functools import cache
from inspect import Parameter, signature
from typing import Any, TypeVar

from kernelyard.backends.base.errors import InputError
from kernelyard.lazy import NamedTuple

F = TypeVar("F", bound=Callable[..., Any])

OLDEST_OPSET, NEWEST_OPSET = 7, 29
"""Before these, operands broadcast in another way; after them, an op may mean something that no rule knows of."""


@cache
def _parameters(function: Callable[..., Any]) -> tuple[Parameter, ...]:
    return tuple(signature(function).parameters.values())


@cache
def _names(*functions: Callable[..., Any]) -> frozenset[str]:
    return frozenset(it.name for function in functions for it in _parameters(function))


class Rule(NamedTuple):
    """`write(g, *inputs, **attributes)` gives the outputs. With `widen` it computes 16-bit floats in float32."""

    write: Callable[..., Any]
    widen: bool
    also: Callable[..., Any]

    @property
    def parameters(self) -> frozenset[str]:
        return _names(self.write, self.also)

    def check(self, inputs: Sequence[object], attributes: Collection[str]) -> None:
        """Refuse a node that does not fit the signature, for an op that has no schema."""
        _, *declared = _parameters(self.write)
        named = [it for it in declared if it.kind is Parameter.POSITIONAL_OR_KEYWORD]
        if len(inputs) > len(named) and all(it.kind is not Parameter.VAR_POSITIONAL for it in declared):
            raise InputError(f"only its first {len(named)} input(s) are supported")
        for it, x in zip(named, [*inputs, *[None] * len(named)], strict=False):
            if x is None and it.default is it.empty and "None" not in str(it.annotation):
                raise InputError(f"it needs the input {it.name!r}")
        variadic = {it.name for it in declared if it.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)}
        if unknown := set(attributes) - (self.parameters - {"g", *variadic, *(it.name for it in named)}):
            raise InputError(f"its attribute {min(unknown)!r:.80} is not supported")
        for it in declared:
            if it.kind is Parameter.KEYWORD_ONLY and it.default is it.empty and it.name not in attributes:
                raise InputError(f"it needs the attribute {it.name!r}")


RULES: dict[str, Rule] = {}

MICROSOFT = "com.microsoft."
"""Starts the names of ONNX Runtime's own ops. They have no schema here: a rule's signature is their definition."""

BY_FUNCTION = frozenset(
    {
        "AffineGrid",
        "Attention",
        "BlackmanWindow",
        "CausalConvWithState",
        "CenterCropPad",
        "DynamicQuantizeLinear",
        "GeGLU",
        "GroupedMatMul",
        "HammingWindow",
        "HannWindow",
        "LinearAttention",
        "LogCumSumExp",
        "MeanVarianceNormalization",
        "NegativeLogLikelihoodLoss",
        "Pack",
        "RotaryEmbedding",
        "SoftmaxCrossEntropyLoss",
        "SwiGLU",
        "Unpack",
    }
)
"""The ops that are read from the function bodies by which ONNX defines them, where they have no rule or it returns
`NotImplemented`."""


def rule(*names: str, widen: bool = False, also: Callable[..., Any] | None = None) -> Callable[[F], F]:
    """Register a function as the rule of these ops. An attribute that a node leaves out has its opset's default.

    A node is refused if it has an attribute that is a parameter neither of the function nor of `also`.
    """

    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names, Rule(function, widen, also or function)))
        return function

    return register
