"""The writer that each lowering is given: the op library, with eager's type promotion and its checks."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from kernelyard.backends.ir.dtypes import FLOATS, HALVES, computed_in
from kernelyard.backends.ir.graph import Op, Origin, Tensor
from kernelyard.backends.ir.sizes import Dynamic, Shape, Size
from kernelyard.orchestrator.frontends.pytorch.lowerings.table import require
from kernelyard.orchestrator.ops.call import Call, Literal, constant
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.reductions import reduced


class Check(NamedTuple):
    """Eager PyTorch would raise `error(message)` if any element of `fault` were true."""

    fault: Value
    error: type[Exception]
    message: str


class AtenWriter(Writer):
    """`dtype` and `shape` are those of the first of the op's `results`. `examples` are its fake arguments."""

    dtype: str
    shape: Shape
    results: Sequence[tuple[str, Shape]]
    examples: Sequence[Any]
    used: Collection[Any]
    """Of several results, the places of those that the graph reads."""
    checks: list[Check]
    failed: Value | None
    """Whether any check so far in this op's program fails; None before the first."""

    def __init__(self, on_gpu: bool) -> None:
        super().__init__(Call([], {}, ""))
        self.on_gpu = on_gpu

    @property
    def ops(self) -> list[Op]:
        return self._within.ops

    def begin(self, name: str) -> None:
        """Start on another op, whose primitives' results take this name."""
        self._within.output, self.checks = name, []

    def op(self, name: str, /, *operands: Any, **attributes: Any) -> Any:
        self._within.origin = Origin(name)
        return super().op(name, *operands, **attributes)

    def primitive(self, name: str, /, *operands: Value, **attributes: Any) -> Value:
        self._within.origin = Origin({"Pad": "PadAkg"}.get(name, name))
        return super().primitive(name, *operands, **attributes)

    def unknown(self, name: str, dtype: str, shape: Shape) -> Value:
        """A value that PyTorch supplies."""
        return Value(self, Tensor(name, dtype, shape))

    def cast(self, x: Any, dtype: str) -> Value:
        """A value, a size or a Python number, in a dtype."""
        if isinstance(x, Dynamic):
            x = self.position((), (), x)
        if not isinstance(x, Value):
            if dtype in FLOATS and math.isfinite(x):
                # Some of eager's ops raise for it, and others overflow.
                require(abs(x) <= torch.finfo(getattr(torch, dtype)).max, f"a number too large for {dtype}")
                x = float(np.float32(x)) if dtype in HALVES else x  # eager too rounds twice
            return Value(self, constant(Literal(bool(x) if dtype == "bool" else x), dtype))
        return x if x.dtype == dtype else self.primitive("Cast", x, dtype=dtype)

    def widened(self, x: Value) -> Value:
        """Eager also does arithmetic on truth values."""
        return self.cast(x, arithmetic_dtype(x.dtype))

    def operand(self, x: Any) -> Value:
        """Rounded to the result's dtype, then widened."""
        return self.widened(self.cast(x, self.dtype))

    def parameter(self, x: Any) -> Value:
        """Like `operand`, but a number, or a tensor without axes, is not rounded to 16 bits on the way."""
        is_number = not (isinstance(x, Value) and x.shape)
        return self.cast(x, "float32") if is_number and self.dtype in HALVES else self.operand(x)

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        """Only `x` is broadcast. PyTorch has proved that dynamic sizes agree, however they are spelled."""
        return x if x.shape == tuple(shape) else self.primitive("BroadcastTo", x, shape=tuple(shape))

    def position(self, shape: Sequence[Size], strides: Sequence[Size], offset: Size = 0, dtype: str = "int64") -> Value:
        like = self.cast(0, dtype)
        return self.primitive("Position", like, shape=tuple(shape), strides=tuple(strides), offset=offset)

    def along(self, shape: Shape, axis: int) -> Value:
        """Each element's index along an axis, in a shape that broadcasts to `shape`."""
        rest = len(shape[axis:]) - 1
        return self.position((shape[axis], *[1] * rest), (1, *[0] * rest))

    def select(self, condition: Value, yes: Any, no: Any) -> Value:
        """One of the two may be a Python number."""
        dtype = (yes if isinstance(yes, Value) else no).dtype
        return self.primitive("Select", condition, self.cast(yes, dtype), self.cast(no, dtype))

    def check(self, fault: Value, error: type[Exception], message: str) -> None:
        """Have the call raise if any element of `fault` is true."""
        fault = reduced(self, "ReduceAny", fault, all_axes(fault), keep_dims=False)
        self.checks.append(Check(fault, error, message))
        self.failed = fault if self.failed is None else self.LogicalOr(self.failed, fault)


def arithmetic_dtype(dtype: str) -> str:
    return "uint8" if dtype == "bool" else computed_in(dtype)


def all_axes(x: Value) -> range:
    return range(len(x.shape))


def axes_of(x: Value, dims: int | Sequence[int] | None) -> list[int]:
    """PyTorch's `dim`: none means all, and a tensor without axes accepts 0 and -1."""
    listed = [dims] if isinstance(dims, int) else dims or all_axes(x)
    return sorted(dim % len(x.shape) for dim in listed) if x.shape else []


def replaced(sizes: Sequence[Size], axis: int, size: Size) -> Shape:
    return (*sizes[:axis], size, *sizes[axis + 1 :])
