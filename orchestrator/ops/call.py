"""One op as a file states it, and the means to rewrite it as primitives."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import field
from functools import lru_cache
from typing import Any, Self, TypeVar, cast

import numpy as np

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import FLOATS, HALVES, ITEMSIZE, STORABLE, name_of, numpy_dtype
from kernelyard.backends.ir.graph import Composite, Control, Op, Origin, Tensor, apply, check_limits
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.ir.shapes import agree
from kernelyard.backends.ir.sizes import Dynamic, Size, product, symbol
from kernelyard.lazy import NamedTuple, dataclass
from kernelyard.orchestrator.ops.algebra import Algebra
from kernelyard.orchestrator.ops.size_text import parse_size
from kernelyard.orchestrator.ops.validation import checked

T = TypeVar("T")
REQUIRED: Any = object()
_INTEGERS = tuple[int, ...] | int
OpenShape = tuple[Size | None, ...]


class Literal(NamedTuple):
    """An inline constant: a number or nested lists. Without a dtype it takes that of the op's other operands."""

    value: Any
    dtype: str | None = None
    shape: tuple[int, ...] | None = None


def known_dtype(dtype: str) -> str:
    if dtype not in STORABLE:
        raise InputError(f"the dtype {dtype!r:.40} is not supported; these are: {', '.join(sorted(STORABLE))}")
    return dtype


def axis_of(axis: int, rank: int) -> int:
    """An axis that may count from the end."""
    if not -rank <= axis < rank:
        raise InputError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def _array(stated: Any, dtype: str) -> Array:
    if isinstance(stated, np.ndarray) and stated.dtype == numpy_dtype(known_dtype(dtype)):
        return stated.copy()
    try:
        with np.errstate(all="ignore"):
            value = np.array(stated, numpy_dtype(known_dtype(dtype)))
        exact = dtype in (*FLOATS, "complex64") or value.tolist() == np.asarray(stated, object).tolist()
        if not exact or (not isinstance(stated, np.ndarray) and None in np.array(stated, object).ravel()):
            raise ValueError
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"the constant {stated!r:.60} is not a value of {dtype}") from None
    return value


@lru_cache(maxsize=1024)
def _number(whole: bool, spelling: str, dtype: str) -> Array:
    """A network uses the same few numbers again and again. They go by their text, because 0.0 == -0.0."""
    return _array(int(spelling) if whole else float(spelling), dtype)


def constant(literal: Literal, dtype: str) -> Tensor:
    """A literal as a tensor. A float is rounded to the dtype, but an integer must fit exactly."""
    kind = type(stated := literal.value)
    is_number = kind is float or (kind is int and stated.bit_length() <= 64)
    value = _number(kind is int, repr(stated), dtype) if is_number else _array(stated, dtype)
    shape = value.shape if literal.shape is None else literal.shape
    check_limits(dtype, shape)
    if value.size != 1 and value.size != product(shape):
        raise InputError(f"a constant of shape {list(shape)} has {value.size} values")
    return Tensor("constant", dtype, shape, value.reshape(() if value.size == 1 else shape))


def from_array(name: str, array: Array) -> Tensor:
    """A constant that holds the array itself, not a copy."""
    return Tensor(name, name_of(array.dtype), array.shape, array.reshape(()) if array.size == 1 else array)


def _lone(value: Any) -> Any:
    """The integer in a list of one; anything else as it is."""
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 and type(value[0]) is int else value


@dataclass
class Call:
    """`dtype` and `shape` are the result's, where the file declares them; a size that it leaves open is None."""

    operands: list[Tensor | Literal]
    attributes: Mapping[str, Any]
    output: str
    origin: Origin | None = None
    dimensions: Collection[str] = ()
    """The names that a size written as text may use."""
    dtype: str | None = None
    shape: OpenShape | None = None
    ops: list[Op] = field(default_factory=list)
    asked: set[str] = field(default_factory=set)
    assignments: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    algebra: Algebra = field(default_factory=Algebra)

    def changed(self, **fields: Any) -> Self:
        """A copy that shares all but these fields. Every op makes one, and `dataclasses.replace` is slow."""
        copy = object.__new__(type(self))
        copy.__dict__ = vars(self) | fields
        return copy

    def attribute(self, name: str, kind: Any, default: T = REQUIRED) -> T:
        """An attribute's value, checked to be of a kind. Files write one integer and a list of it interchangeably."""
        self.asked.add(name)
        value = self.attributes.get(name)
        if value is None and default is REQUIRED:
            raise InputError(f"it needs the attribute {name!r}")
        if value is None:
            return default
        try:
            return cast(T, checked(kind, value, name))
        except InputError:
            with suppress(InputError):
                return cast(T, checked(kind, [value] if type(value) is int else _lone(value), name))
            raise

    def integers(self, name: str, default: tuple[int, ...] = REQUIRED) -> tuple[int, ...]:
        """An attribute that is a list of integers, or just one."""
        value = self.attribute(name, _INTEGERS, default)
        return (value,) if isinstance(value, int) else value

    def integer(self, name: str, default: int = REQUIRED) -> int:
        """An attribute that is one integer, perhaps in a list."""
        values = self.integers(name, default if default is REQUIRED else (default,))
        if len(values) != 1:
            raise InputError(f"{name} must be one integer, not {list(values)}")
        return values[0]

    def size(self, stated: Any) -> Size:
        """A size from a number, or from text that uses dimensions' names."""
        if isinstance(stated, str):
            size = parse_size(stated, lambda name, _: symbol(name) if name in self.dimensions else None)
            if size is None:
                raise InputError(f"{stated!r:.60} is not a size; the inputs' dimensions are {sorted(self.dimensions)}")
            return size
        return stated if type(stated) in (int, Dynamic) else cast(int, checked(int, _lone(stated), "a size"))

    def open_shape(self, stated: Sequence[Any]) -> OpenShape:
        """A shape in which -1 leaves a size open."""
        return tuple(None if size == -1 else self.size(size) for size in stated)

    def check_attributes(self) -> None:
        """Refuse attributes that the op never asked for: in a hand-written graph they are mistakes."""
        if unknown := self.attributes.keys() - self.asked:
            raise InputError(f"it has no attribute {min(unknown)!r:.60}; it takes {sorted(self.asked) or 'none'}")

    def lift(self, name: str, position: int, count: int) -> None:
        """With `count` operands, the one at `position` is really the attribute `name`, as in version 2."""
        if len(self.operands) == count:
            operand = self.operands.pop(position)
            if not isinstance(operand, Literal):
                raise InputError(f"its {name} must be a constant, not the tensor {operand.name!r}")
            self.attributes = {**self.attributes, name: operand.value}

    def expect(self, *counts: int) -> None:
        if len(self.operands) not in counts:
            raise InputError(f"it takes {' or '.join(map(str, counts))} input(s), not {len(self.operands)}")

    def tensor(self, position: int, dtype: str | None = None) -> Tensor:
        """An operand. A literal without a dtype of its own takes `dtype`, or else the one that it looks like."""
        operand = self.operands[position]
        if isinstance(operand, Tensor):
            return operand
        first = operand.value
        while isinstance(first, list) and first:
            first = first[0]
        looks = "bool" if isinstance(first, bool) else "int64" if isinstance(first, int) else "float32"
        return constant(operand, operand.dtype or dtype or looks)

    def alike(self, positions: Sequence[int]) -> list[Tensor]:
        """Operands that must share a dtype. Literals give way to tensors, and narrower floats to wider ones."""
        operands = [self.operands[position] for position in positions]
        stated = [x.dtype for x in operands if isinstance(x, Tensor)] + [x.dtype for x in operands if x.dtype]
        dtype = next(iter(stated), None) or (self.dtype if self.dtype != "bool" else None) or "float32"
        if dtype in FLOATS:
            floats = FLOATS.intersection([dtype, self.dtype, *stated])
            dtype = "float32" if floats == HALVES else max(floats, key=ITEMSIZE.__getitem__)
        tensors = []
        for x in operands:
            if isinstance(x, Literal):
                x = constant(x, x.dtype if x.dtype and x.dtype in FLOATS and dtype in FLOATS else dtype)
            tensors.append(self.cast(x, dtype) if x.dtype in FLOATS and dtype in FLOATS else x)
        return tensors

    def emit(self, primitive: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        """Add one primitive, and return its result."""
        self.ops.append(apply(primitive, inputs, self.output, self.origin, **attributes))
        return self.ops[-1].output

    def emit_composite(
        self,
        name: str,
        inputs: Sequence[Tensor],
        attributes: Mapping[str, Any],
        write: Callable[[Self], Sequence[Tensor]],
    ) -> tuple[Tensor, ...]:
        """Add one composite op, whose body `write` emits, and return its results."""
        body, outputs = self.changed(ops=[]), []
        results = write(body)
        if any(isinstance(op, Control) for op in body.ops):  # the passes must see those
            self.ops.extend(body.ops)
            return tuple(results)
        unclaimed = {y for op in body.ops for y in op.outputs}
        for y in results:
            outputs.append(y if y in unclaimed else body.emit("Reshape", y, shape=y.shape))
            unclaimed.discard(y)
        first, *more = outputs
        self.ops.append(
            Composite(name, tuple(inputs), attributes, first, self.origin, body=(*body.ops,), more_outputs=(*more,))
        )
        return tuple(outputs)

    def cast(self, tensor: Tensor, dtype: str) -> Tensor:
        return tensor if tensor.dtype == dtype else self.emit("Cast", tensor, dtype=known_dtype(dtype))

    def as_declared(self, result: Tensor, dtype: str | None, stated: OpenShape | None) -> Tensor:
        """A result in a declared dtype and shape, which may differ in a float's width and in leading ones."""
        if dtype and dtype != result.dtype:
            if result.dtype != "bool" and not {dtype, result.dtype} <= FLOATS:
                raise InputError(f"its result is {result.dtype}, but is declared {dtype:.40}")
            result = self.cast(result, dtype)
        if stated is None or stated == result.shape:
            return result
        extra = len(stated) - len(result.shape)
        shape = (1,) * extra + result.shape[max(-extra, 0) :]
        declared = tuple(size if given is None else given for size, given in zip(shape, stated, strict=True))
        if not agree(shape, declared) or any(size != 1 for size in result.shape[: max(-extra, 0)]):
            written = [-1 if size is None else size for size in stated]
            raise InputError(f"its result has shape {list(result.shape)}, but is declared {written}")
        return self.emit("Reshape", result, shape=shape) if extra else result
