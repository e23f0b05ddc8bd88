"""Writing ops in Python: for expanders, and for graphs built by hand."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import computed_in, numpy_dtype
from kernelyard.backends.ir.graph import Op, Tensor
from kernelyard.backends.ir.shapes import broadcast
from kernelyard.backends.ir.sizes import Dynamic, Shape, Size, derive
from kernelyard.orchestrator.ops.algebra import Algebra
from kernelyard.orchestrator.ops.call import Call, Literal, OpenShape, from_array
from kernelyard.orchestrator.ops.table import OPS, look_up


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        result: Value = self._writer.op(name, *((other, self) if reflected else (self, other)))
        return result

    return method


class Value:
    """An input or an op's result. Python's arithmetic and comparison operators add ops."""

    __array_ufunc__ = None  # so that an array on the left leaves the operator to us

    def __init__(self, writer: Writer, tensor: Tensor, narrow: Tensor | None = None) -> None:
        self._writer, self.tensor = writer, tensor
        self._narrow = narrow or tensor  # what an expander was given, before widening: the target of an assignment

    @property
    def shape(self) -> Shape:
        return self.tensor.shape

    @property
    def dtype(self) -> str:
        return self.tensor.dtype

    def __repr__(self) -> str:
        return f"<Value {self.tensor.name}: {self.tensor}>"

    def __bool__(self) -> bool:
        raise InputError(f"{self!r} has no truth until the program runs; use Select")

    def __neg__(self) -> Value:
        result: Value = self._writer.op("Neg", self)
        return result

    __add__, __radd__ = _operator("Add"), _operator("Add", True)
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", True)
    __mul__, __rmul__ = _operator("Mul"), _operator("Mul", True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", True)
    __pow__, __rpow__ = _operator("Pow"), _operator("Pow", True)
    __matmul__, __rmatmul__ = _operator("MatMul"), _operator("MatMul", True)
    __lt__, __le__ = _operator("Less"), _operator("LessEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterEqual")
    # Left to Python, `x == 0` would be False, which is a valid operand.
    __eq__, __ne__ = _operator("Equal"), _operator("NotEqual")  # type: ignore[assignment]
    __hash__ = object.__hash__


class Namespace:
    """The ops whose names have a prefix, as methods. None for an optional input leaves it out."""

    def __init__(self, writer: Writer, prefix: str) -> None:
        self._writer, self._prefix = writer, prefix

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not name[:1].isupper():
            raise AttributeError(name)
        return partial(self._op, f"{self._prefix}.{name}")

    def _op(self, name: str, /, *operands: Any, **attributes: Any) -> Any:
        while operands and operands[-1] is None:
            operands = operands[:-1]
        return self._writer.op(name, *operands, **attributes)


class Writer:
    """Every op is a method: `g.ReduceSum(x, axis=1)`. An op with several results returns a tuple.

    The methods in lower case are shorthands for the library and the front ends, and add no op where none is needed.
    """

    def __init__(self, within: Call) -> None:
        self._within = within

    @property
    def math(self) -> Namespace:
        return Namespace(self, "math")

    @property
    def nn(self) -> Namespace:
        return Namespace(self, "nn")

    @property
    def algebra(self) -> Algebra:
        return self._within.algebra

    @property
    def result_name(self) -> str:
        return self._within.output

    @property
    def declared(self) -> tuple[str | None, OpenShape | None]:
        """In an expander, the dtype and shape of its first result, where they are declared."""
        return self._within.dtype, self._within.shape

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPS and not name[:1].isupper():
            raise AttributeError(name)
        return partial(self.op, name)

    def op(
        self, name: str, /, *operands: Any, dtype: Any = None, shape: Sequence[Any] | None = None, **attributes: Any
    ) -> Any:
        """Add an op. `dtype` and `shape` declare its first result, as `Cast` and `Reshape` need."""
        call = self._within.changed(operands=[], attributes=attributes, asked=set(), shape=None)
        call.dtype = dtype if dtype is None or isinstance(dtype, str) else np.dtype(dtype).name
        call.operands = [
            self._operand(operand, assigned=place == 0 and name.endswith("Assign"))
            for place, operand in enumerate(operands)
        ]
        try:
            call.shape = None if shape is None else call.open_shape(shape)
            first, *rest = look_up(name).results(call)
            call.check_attributes()
            values = [Value(self, tensor) for tensor in (call.as_declared(first, call.dtype, call.shape), *rest)]
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
        return tuple(values) if rest else values[0]

    def primitive(self, name: str, /, *operands: Value, **attributes: Any) -> Value:
        """One primitive, with its attributes as the IR has them."""
        return Value(self, self._within.emit(name, *(x.tensor for x in operands), **attributes))

    def add(self, *ops: Op) -> None:
        """Ops that are already made: a control op, or a body that proves to run always."""
        self._within.ops.extend(ops)

    @contextmanager
    def body(self) -> Iterator[list[Op]]:
        """Meanwhile, ops go to the list that this gives."""
        call, on = self._within, self.algebra
        outer = call.ops, on.lengths, on.unclamped
        # What a body shows of a size holds only if it runs.
        call.ops, on.lengths, on.unclamped = [], set(on.lengths), dict(on.unclamped)
        try:
            yield call.ops
        finally:
            call.ops, on.lengths, on.unclamped = outer

    def constant(self, array: Any, dtype: str | None = None) -> Value:
        return Value(self, from_array(self._within.output, np.asarray(array, dtype and numpy_dtype(dtype))))

    def cast(self, x: Value, dtype: str) -> Any:
        return x if x.dtype == dtype else self.Cast(x, dtype=dtype)

    def widened(self, x: Value) -> Any:
        return self.cast(x, computed_in(x.dtype))

    def reshape(self, x: Value, shape: Sequence[Size]) -> Any:
        return x if tuple(shape) == x.shape else self.Reshape(x, shape=_checked(shape))

    def window(self, x: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size = 0) -> Any:
        return self.Window(x, shape=_checked(shape), strides=strides, offset=offset)

    def transpose(self, x: Value, perm: Sequence[int]) -> Any:
        return x if list(perm) == list(range(len(x.shape))) else self.Transpose(x, perm=list(perm))

    def expand(self, x: Value, shape: Sequence[Size]) -> Any:
        """`x` and a shape, each broadcast to the other."""
        wanted = broadcast(x.shape, _checked(shape))
        return x if wanted == x.shape else self.BroadcastTo(x, shape=wanted)

    def on_axis(self, x: Value, axis: int, rank: int) -> Any:
        """A vector, shaped to lie along one of `rank` axes."""
        return self.reshape(x, [x.tensor.size, *[1] * (rank - 1 - axis)])

    def count(self, length: Size, start: Size = 0, step: Size = 1) -> Any:
        """An int64 vector of evenly spaced numbers."""
        return self.Position(shape=_checked([length]), strides=[step], offset=start)

    def _operand(self, operand: Any, assigned: bool) -> Tensor | Literal:
        if isinstance(operand, Value):
            if operand._writer is not self:
                raise InputError(f"{operand!r} belongs to another graph")
            return operand._narrow if assigned else operand.tensor
        if isinstance(operand, Dynamic):
            return self._operand(self.op("Position", shape=[], offset=operand), assigned)
        if isinstance(operand, np.ndarray):
            return Literal(operand, operand.dtype.name)
        return Literal(operand.item() if isinstance(operand, np.generic) else operand)


def _checked(shape: Sequence[Size]) -> Shape:
    """The IR takes a negative coefficient for a negative size, though its other factor may be negative too."""
    if any(isinstance(size, int) and size < 0 for size in shape):
        raise InputError(f"the shape {list(shape)} has a negative size")
    return tuple(derive("sub", 0, it * -1) if isinstance(it, Dynamic) and it.coefficient < 0 else it for it in shape)
