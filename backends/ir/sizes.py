"""Sizes: plain integers, or products of dimensions that are known only at run time."""

from __future__ import annotations

import math
import operator
import os
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, reduce
from typing import TYPE_CHECKING, Any, TypeAlias, cast
from weakref import WeakValueDictionary

from kernelyard.backends.base.errors import InputError

FUNCTIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "max": max,
    "min": min,
    "div": lambda a, b: a // b if b else 0,
    "quot": lambda a, b: (a // b if a * b >= 0 else -(-a // b)) if b else 0,
    "mod": lambda a, b: a % b if b else 0,
    "differ": lambda a, b: int(a != b),
    "broadcast": lambda a, b: b if a == 1 else a,
}
MAX_SPELLING, MAX_DEPTH = 16384, 30
LATE_MARK = "#"
"""It is in the name of every late size: one that is known only as a call runs, because data decides it."""
LARGEST_READ = 2**48


memoised = lru_cache(maxsize=4096, typed=True)
"""For a function of sizes. A model has few different ones, and works with them again and again."""

# Equal sizes are one object, so that to hash or compare a shape runs no Python.
_interned: WeakValueDictionary[tuple[object, ...], Any] = WeakValueDictionary()
_interning = threading.Lock()
os.register_at_fork(before=_interning.acquire, after_in_parent=_interning.release, after_in_child=_interning.release)


class Symbol:
    """A dynamic dimension of an input, a late size or, with `function`, a size derived from others. Immutable."""

    __match_args__ = ("spelling", "function", "arguments")
    spelling: str
    function: str
    arguments: tuple[Size, ...]
    depth: int
    is_late: bool

    def __new__(cls, spelling: str, function: str = "", arguments: tuple[Size, ...] = ()) -> Symbol:
        it = super().__new__(cls)
        it.spelling, it.function, it.arguments, it.is_late = spelling, function, arguments, LATE_MARK in spelling
        it.depth = max([factor.depth for size in arguments for factor in _factors(size)[1]], default=0) + bool(function)
        with _interning:
            return cast(Symbol, _interned.setdefault((spelling, function, arguments), it))

    def __reduce__(self) -> tuple[Any, ...]:
        return Symbol, (self.spelling, self.function, self.arguments)

    def __lt__(self, other: Symbol) -> bool:
        return self.spelling < other.spelling

    def __repr__(self) -> str:
        return self.spelling


class Dynamic:
    """A constant times some symbols. Loop nests need only to multiply and divide sizes, so sums stay opaque."""

    __match_args__ = ("coefficient", "symbols")
    coefficient: int
    symbols: tuple[Symbol, ...]
    is_late: bool
    _text: str

    def __new__(cls, coefficient: int, symbols: tuple[Symbol, ...]) -> Dynamic:
        it = super().__new__(cls)
        it.coefficient, it.symbols, it._text = coefficient, symbols, ""
        it.is_late = any(factor.is_late for factor in symbols)
        with _interning:
            return cast(Dynamic, _interned.setdefault((coefficient, symbols), it))

    def __reduce__(self) -> tuple[Any, ...]:
        return Dynamic, (self.coefficient, self.symbols)

    def __mul__(self, other: Size) -> Size:
        coefficient, symbols = _factors(other)
        return _from_factors(self.coefficient * coefficient, sorted(self.symbols + symbols))

    if not TYPE_CHECKING:  # to which the cache is no method
        __mul__ = memoised(__mul__)

    __rmul__ = __mul__

    def __add__(self, other: Size) -> Size:
        return self if other == 0 else derive("add", self, other)

    __radd__ = __add__

    def __repr__(self) -> str:
        if not self._text:
            names = [symbol.spelling for symbol in self.symbols]
            self._text = "*".join(names if self.coefficient == 1 else [str(self.coefficient), *names])
        return self._text


Size: TypeAlias = int | Dynamic
Shape: TypeAlias = tuple[Size, ...]


def _factors(size: Size) -> tuple[int, tuple[Symbol, ...]]:
    return (size, ()) if isinstance(size, int) else (size.coefficient, size.symbols)


def _from_factors(coefficient: int, symbols: list[Symbol]) -> Size:
    if len(symbols) > MAX_SPELLING:
        raise InputError("a dynamic size is too long")
    return Dynamic(coefficient, tuple(symbols)) if symbols and coefficient else coefficient


def symbol(name: str) -> Dynamic:
    """The dynamic dimension called `name`."""
    return Dynamic(1, (Symbol(name),))


@memoised
def derive(function: str, a: Size, b: Size) -> Size:
    """One of `FUNCTIONS` applied to two sizes."""
    if isinstance(a, int) and isinstance(b, int):
        return FUNCTIONS[function](a, b)
    if function == "div" and (exact := quotient(a, b)) is not None:
        return exact
    arguments = _terms(a, b) if function == "add" else (a, b)
    if len(arguments) < 2:
        return arguments[0] if arguments else 0
    derived = Symbol(f"{function}({', '.join(map(str, arguments))})", function, arguments)
    if len(derived.spelling) > MAX_SPELLING or derived.depth > MAX_DEPTH:
        raise InputError("a dynamic size is too long or too deeply nested")
    return Dynamic(1, (derived,))


def _terms(*sizes: Size) -> tuple[Size, ...]:
    """A sum's terms: flat, with like ones merged, and in a fixed order."""
    totals: defaultdict[tuple[Symbol, ...], int] = defaultdict(int)
    for size in sizes:
        scale, symbols = _factors(size)
        is_sum = len(symbols) == 1 and symbols[0].function == "add"
        for coefficient, its in map(_factors, symbols[0].arguments) if is_sum else [(1, symbols)]:
            totals[its] += scale * coefficient
    return tuple(_from_factors(totals[its], list(its)) for its in sorted(totals, reverse=True) if totals[its])


def broadcast_sources(size: Size) -> set[Size]:
    """The size, and every size that was broadcast to give it."""
    match size:
        case Dynamic(1, (Symbol(_, "broadcast", (a, b)),)):
            return {size} | broadcast_sources(a) | broadcast_sources(b)
    return {size}


def is_late(value: object) -> bool:
    """Whether a size, or any in nested tuples, depends on a late one."""
    if isinstance(value, tuple):
        for item in value:
            if type(item) is not int and is_late(item):
                return True
    return isinstance(value, Dynamic) and value.is_late


def late_names(value: object) -> set[str]:
    """The late sizes that a size, or any in nested tuples, depends on."""
    if isinstance(value, tuple):
        return {name for item in value if not isinstance(item, int) for name in late_names(item)}
    return set(_late_names(value)) if isinstance(value, Dynamic) and value.is_late else set()


@memoised
def _late_names(size: Dynamic) -> list[str]:
    return re.findall(rf"size{LATE_MARK}\d+", repr(size))


def late_size(number: int) -> Dynamic:
    return symbol(f"size{LATE_MARK}{number}")


def product(sizes: Iterable[Size]) -> Size:
    """The product of sizes: the number of elements, for a shape."""
    return math.prod(sizes)


@memoised
def quotient(a: Size, b: Size) -> Size | None:
    """`a / b` if that is whole for every value of the symbols."""
    if isinstance(a, int) and isinstance(b, int):
        return a // b if b and a % b == 0 else None
    (top, above), (bottom, below) = _factors(a), _factors(b)
    remaining = list(above)
    for factor in below:
        if factor not in remaining:
            return None
        remaining.remove(factor)
    return _from_factors(top // bottom, remaining) if bottom and top % bottom == 0 else None


def resolve(size: Size, dimensions: Mapping[str, int]) -> int:
    """The value of a size, given the inputs' dynamic dimensions."""
    if isinstance(size, int):
        return size
    value = size.coefficient
    for factor in size.symbols:
        if factor.function:
            value *= reduce(FUNCTIONS[factor.function], [resolve(it, dimensions) for it in factor.arguments])
        else:
            value *= dimensions[factor.spelling]
    return value


class Resolved(dict[Size, int]):
    """Gives the value of any size at some dimensions, and works each out once."""

    def __init__(self, dimensions: Mapping[str, int]) -> None:
        self._dimensions = dimensions

    def __missing__(self, size: Size) -> int:
        if isinstance(size, int):
            value = size
        else:
            value = size.coefficient
            for it in size.symbols:
                value *= self._symbol(it)
        self[size] = value
        return value

    def _symbol(self, it: Symbol) -> int:
        if not it.function:
            return self._dimensions[it.spelling]
        return reduce(FUNCTIONS[it.function], map(self.__getitem__, it.arguments))

    def each(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        return tuple(map(self.__getitem__, sizes))

    def within(self, value: Any) -> Any:
        """An attribute, with each dynamic size in its nested tuples resolved."""
        if isinstance(value, tuple):
            return tuple([item if type(item) is int else self.within(item) for item in value])
        return self[value] if isinstance(value, Dynamic) else value


def may_equal(a: Size, b: Size) -> bool:
    """False only when two sizes are known to differ."""
    return a == b or isinstance(a, Dynamic) or isinstance(b, Dynamic)


def dense_strides(shape: Shape) -> Shape:
    """The strides, in elements, of a row-major tensor."""
    strides: list[Size] = []
    stride: Size = 1
    for size in reversed(shape):
        strides.append(stride)
        stride = stride * size
    return tuple(reversed(strides))
