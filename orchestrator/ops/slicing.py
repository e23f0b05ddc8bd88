"""Cutting, flipping, padding and tiling, by amounts that may be dynamic."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernelyard.backends.ir.sizes import Dynamic, Size, dense_strides
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.ops.expression import Value, Writer


class Cut(NamedTuple):
    """The part of an axis that is kept."""

    first: Size
    length: Size
    step: Size = 1


def cut(g: Writer, x: Value, cuts: Mapping[int, Cut]) -> Any:
    """Each cut must lie inside its axis."""
    whole = [Cut(0, size) for size in x.shape]
    kept = [cuts.get(axis, all_of_it) for axis, all_of_it in enumerate(whole)]
    if kept == whole:
        return x
    pairs = list(zip(kept, dense_strides(x.shape), strict=True))
    offset = sum(it.first * stride for it, stride in pairs)
    strides = [0 if it.length in (0, 1) else stride * it.step for it, stride in pairs]
    return g.window(x, [it.length for it in kept], strides, offset)


def flipped(g: Writer, x: Value, *axes: int) -> Any:
    return cut(g, x, {axis: Cut(x.shape[axis] + -1, x.shape[axis], -1) for axis in axes})


def padded(g: Writer, x: Value, head: Sequence[Size], tail: Sequence[Size], fill: Any = 0) -> Any:
    """A negative amount crops. `fill` is a number or a value."""
    most, sides = g.algebra.maximum, zip(x.shape, head, tail, strict=True)
    kept = [Cut(most(before * -1, 0), size + before + after) for size, before, after in sides]
    wide = _bordered(g, x, [most(it, 0) for it in head], [most(it, 0) for it in tail], fill)
    return cut(
        g,
        wide,
        {axis: it for axis, it in enumerate(kept) if g.algebra.less(head[axis], 0) or g.algebra.less(tail[axis], 0)},
    )


def _bordered(g: Writer, x: Value, head: Sequence[Size], tail: Sequence[Size], fill: Any) -> Any:
    if not any([*head, *tail]):
        return x
    fill = g.reshape(fill, []) if isinstance(fill, Value) else g.constant(fill, x.dtype)
    if (known := fill.tensor.value) is not None and not any(isinstance(it, Dynamic) for it in (*head, *tail)):
        return g.PadAkg(x, head=head, tail=tail, pad_val=known.item())
    for axis, amounts in enumerate(zip(head, tail, strict=True)):
        before, after = ([g.expand(fill, [*x.shape[:axis], it, *x.shape[axis + 1 :]])] * bool(it) for it in amounts)
        x = g.Concat(*before, x, *after, axis=axis) if before or after else x
    return x


def tiled(g: Writer, x: Value, repeats: Sequence[Size]) -> Any:
    pairs = list(zip(repeats, x.shape, strict=True))
    # Axes of 1 are left out, to stay within the limit on axes.
    spaced = [(size, kept) for times, own in pairs for size, kept in ((times, False), (own, True)) if size != 1]
    repeated = g.expand(g.reshape(x, [size if kept else 1 for size, kept in spaced]), [size for size, _ in spaced])
    return g.reshape(repeated, [times * own for times, own in pairs])
