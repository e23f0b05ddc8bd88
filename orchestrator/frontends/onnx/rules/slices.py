"""Ops that cut a tensor, or pad it."""

from collections.abc import Callable
from typing import Any

from kernelyard.backends.ir.sizes import Dynamic, Size, is_late
from kernelyard.orchestrator.frontends.onnx.rules.table import rule
from kernelyard.orchestrator.frontends.onnx.tracing.writer import Listed, ModelWriter
from kernelyard.orchestrator.ops.algebra import ceil_div, floor_div, minus
from kernelyard.orchestrator.ops.call import axis_of
from kernelyard.orchestrator.ops.expression import Value
from kernelyard.orchestrator.ops.slicing import Cut, cut, padded


def _sliced(g: ModelWriter, size: Size, start: Size, end: Size, step: int) -> Cut:
    on = g.algebra
    on.lengths.add(size)

    def place(index: Size) -> Size:
        # Exporters write "to the end" as the largest int64, or some number near it.
        index = max(-(2**49), min(index, 2**49)) if isinstance(index, int) else index
        return index + size * on.less(index, 0)

    def clamped(index: Size, low: int, high: Size) -> Size:
        placed = place(index)
        if isinstance(index, int) and abs(index) >= 2**49:
            return low if index < 0 else high
        return on.minimum(on.maximum(placed, low), high)

    if step < 0:
        first, last = clamped(start, 0, size + -1), clamped(end, -1, size + -1)
        first = on.minimum(first, size + -1)
        return Cut(first, ceil_div(minus(on.maximum(first, last), last), min(-step, 2**48)), step)
    first, last = clamped(start, 0, size), clamped(end, 0, size)
    length = ceil_div(minus(on.maximum(first, last), first), min(step, 2**48))
    asked = ceil_div(minus(size if last == size else place(end), place(start)), min(step, 2**48))
    plain = isinstance(asked, Dynamic) and not is_late((start, end))
    if isinstance(length, Dynamic) and plain and length != asked and size != 1:
        on.unclamped[length] = asked
    return Cut(first, length, step)


def _stepped(g: ModelWriter, size: Size, start: Size, end: Size, step: Size) -> Cut:
    """For a step whose sign may be either."""
    on, ways = g.algebra, [_sliced(g, size, start, end, way) for way in (-1, 1)]
    backward, reach = on.less(step, 0), on.maximum(step, step * -1)
    span = on.choose(backward, ways[0].length, ways[1].length)
    return Cut(on.choose(backward, ways[0].first, ways[1].first), floor_div(span + reach + -1, reach), step)


@rule("Slice")
def slice_of(g: ModelWriter, x: Value, starts: Listed, ends: Listed, axes: Listed = None, steps: Listed = None) -> Any:
    firsts = g.sizes(starts)
    chosen = g.axes(axes, len(x.shape)) or g.axes(range(len(firsts)), len(x.shape))
    entries = zip(chosen, firsts, g.sizes(ends), g.sizes(steps) or [1] * len(firsts), strict=True)
    cuts = {}
    for axis, start, end, step in entries:
        g.guards.at_most(1, g.algebra.differ(step, 0), "a step is 0")
        cuts[axis] = (_sliced if isinstance(step, int) else _stepped)(g, x.shape[axis], start, end, step)
    return cut(g, x, cuts)


@rule("Split")
def split(g: ModelWriter, x: Value, split: Listed = None, *, axis: int, num_outputs: int = 0) -> Any:
    axis = axis_of(axis, len(x.shape))
    size, lengths = x.shape[axis], g.sizes(split)
    if not lengths:
        lengths = [ceil_div(size, g.results)] * (g.results - 1)
        lengths.append(minus(size, sum(lengths)))
    # If the lengths do not add up, this is refused: now, or once the sizes are known.
    x = g.reshape(x, [*x.shape[:axis], sum(lengths), *x.shape[axis + 1 :]])
    return [cut(g, x, {axis: Cut(sum(lengths[:number]), length)}) for number, length in enumerate(lengths)]


def _reflected(g: ModelWriter, places: Value, size: Size) -> Any:
    return g.Abs(g.FloorMod(places + (size + -1), (size + -1) * 2) - (size + -1))


_BORDERS: dict[str, Callable[[ModelWriter, Value, Size], Any]] = {
    "edge": lambda g, places, size: g.Minimum(g.Maximum(places, 0), size + -1),
    "wrap": lambda g, places, size: g.FloorMod(places, size),
    "reflect": _reflected,
}


@rule("Pad")
def pad(g: ModelWriter, x: Value, pads: Listed, value: Any = None, axes: Listed = None, *, mode: str) -> Any:
    rank, amounts = len(x.shape), g.sizes(pads)
    chosen = g.axes(axes, rank) or range(rank)
    stated = [dict(zip(chosen, half, strict=True)) for half in (amounts[: len(chosen)], amounts[len(chosen) :])]
    head, tail = ([side.get(axis, 0) for axis in range(rank)] for side in stated)
    if mode == "constant":
        return padded(g, x, head, tail, 0 if value is None or getattr(value, "shape", ()) == (0,) else value)
    x = padded(g, x, *([g.algebra.minimum(it, 0) for it in side] for side in (head, tail)))
    for axis, size in enumerate(x.shape):
        before, after = (g.algebra.maximum(side[axis], 0) for side in (head, tail))
        if before or after:
            g.guards.at_most(1, size, f"axis {axis} is empty, so it has no border to repeat", before + after)
            outside = g.count(before, before * -1), g.count(after, size)
            first, last = (g.Gather(x, _BORDERS[mode](g, places, size), axis=axis) for places in outside)
            x = g.Concat(first, x, last, axis=axis)
    return x
