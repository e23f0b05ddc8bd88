"""Where in a tensor each point of a loop nest lies.

A nest counts through one flat range. An index writes a tensor's flat position as a sum of digits of that count, each
times a stride. So a reshape or an elementwise op leaves an index alone, and the count is cut into axes only where a
broadcast, transpose or reduction needs it: adjacent axes are merged from the start.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import TypeAlias

from kernelyard.backends.ir.graph import Op
from kernelyard.backends.ir.sizes import Shape, Size, dense_strides, derive, memoised, quotient
from kernelyard.lazy import NamedTuple


class Term(NamedTuple):
    """The digit `count // place % size`, times `stride`."""

    place: Size
    size: Size
    stride: Size
    extent: Size
    """The tensor's own length along the digit. It differs from `size` for a dynamic axis that may be broadcast."""

    @property
    def step(self) -> Size:
        """The stride, or 0 at run time if the axis turns out to be broadcast."""
        return self.stride if self.extent == self.size else self.stride * derive("differ", self.extent, 1)


Index: TypeAlias = tuple[Term, ...]
"""Terms, least significant first."""


class Axis(NamedTuple):
    """An axis of an op's result, with the stride and length that it has in an operand."""

    size: Size
    stride: Size
    extent: Size


class NotFusible(Exception):
    """A nest cannot compute a value where it is read, as when [6, 4] is reshaped to [4, 6] and then transposed."""


@memoised
def flat(size: Size) -> Index:
    """The index that is the count itself."""
    return () if size == 1 else (Term(1, size, 1, size),)


def strided(shape: Shape, strides: Iterable[Size]) -> list[Axis]:
    """Axes that keep their length."""
    return [Axis(size, stride, size) for size, stride in zip(shape, strides, strict=True)]


@memoised
def broadcasting(result: Shape, operand: Shape) -> list[Axis]:
    """The axes of a result to whose shape an operand is broadcast."""
    padded = (1,) * (len(result) - len(operand)) + operand
    return [
        Axis(size, 0, size) if extent == 1 else Axis(size, stride, extent)
        for size, extent, stride in zip(result, padded, dense_strides(padded), strict=True)
    ]


def viewed(op: Op) -> list[Axis]:
    """The axes of a view's result, or of a window, in its operand."""
    x, shape = op.inputs[0], op.output.shape
    if op.name == "BroadcastTo":
        return broadcasting(shape, x.shape)
    if "strides" in op.attributes:
        return strided(shape, op.attributes["strides"])
    strides = dense_strides(x.shape)
    return strided(shape, [strides[axis] for axis in op.attributes.get("perm", range(len(strides)))])


def remap(index: Index, axes: Sequence[Axis]) -> Index:
    """The index into an operand, given the index into a dense result with these axes (outermost first)."""
    return _remapped(index, tuple(axes))


@memoised
def _remapped(index: Index, axes: tuple[Axis, ...]) -> Index:
    merged: list[Axis] = []
    for axis in reversed(axes):
        if axis.size == 1:
            continue
        if merged and _continues(merged[-1], axis):
            size = merged[-1].size * axis.size
            merged[-1] = Axis(size, merged[-1].stride, size)
        else:
            merged.append(axis)
    terms: list[Term] = []
    for term in (part for whole in index for part in _distribute(whole, merged) if part.stride != 0):
        if terms and terms[-1].place * terms[-1].size == term.place and _continues(terms[-1], term):
            size = terms[-1].size * term.size
            terms[-1] = Term(terms[-1].place, size, terms[-1].stride, size)
        else:
            terms.append(term)
    return tuple(terms)


def _continues(inner: Axis | Term, outer: Axis | Term) -> bool:
    return inner.extent == inner.size and outer.extent == outer.size and inner.stride * inner.size == outer.stride


def _distribute(term: Term, axes: list[Axis]) -> Iterable[Term]:
    """Cut a term where it crosses from one axis (innermost first) to the next, and give each part its stride."""
    place, size, stride, extent = term
    base: Size = 1
    for number, axis in enumerate(axes, 1):
        top, outermost = base * axis.size, number == len(axes)
        if outermost or quotient(stride, top) is None:
            within = _divide(stride, base)
            if outermost or _fits(stride * extent, top):
                yield _on_axis(Term(place, size, within, extent), axis)
                return
            if extent != size:
                raise NotFusible
            part = _divide(top, stride)
            yield _on_axis(Term(place, part, within, part), axis)
            place, stride = place * part, top
            size = extent = _divide(size, part)
        base = top


def _on_axis(term: Term, axis: Axis) -> Term:
    if axis.extent == axis.size:
        return Term(term.place, term.size, term.stride * axis.stride, term.extent)
    if term.stride != 1 or term.extent != axis.size:
        raise NotFusible
    return Term(term.place, term.size, axis.stride, axis.extent)


def _fits(span: Size, limit: Size) -> bool:
    return span <= limit if isinstance(span, int) and isinstance(limit, int) else quotient(limit, span) is not None


def _divide(a: Size, b: Size) -> Size:
    if (exact := quotient(a, b)) is None:
        raise NotFusible
    return exact


@memoised
def cuts(index: Index) -> frozenset[Size]:
    """The places at which an index needs the count cut."""
    return frozenset(cut for term in index for cut in (term.place, term.place * term.size))


@memoised
def nested(a: Size, b: Size) -> bool:
    """Whether one nest can be cut at both places."""
    return quotient(a, b) is not None or quotient(b, a) is not None


def axes_between(places: set[Size]) -> Sequence[tuple[Size, Size]]:
    """The place and size of each axis between nested cuts, outermost first."""
    return _axes_between(frozenset(places))


@memoised
def _axes_between(places: frozenset[Size]) -> list[tuple[Size, Size]]:
    ordered = sorted(places, key=lambda cut: sum(quotient(cut, other) is None for other in places))
    return [(inner, _divide(outer, inner)) for outer, inner in pairwise(ordered)]


@memoised
def stride_at(index: Index, place: Size) -> Size:
    """The stride of the axis that starts at `place`."""
    for term in index:
        within = quotient(place, term.place)
        if within is not None and quotient(within, term.size) is None:
            return term.step * within
    return 0
