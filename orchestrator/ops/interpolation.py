"""Reading an image between its pixels: at the points of a grid, and for a deformable convolution."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, Literal

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.sizes import Size, dense_strides, may_equal, product
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.ops.algebra import floor_div
from kernelyard.orchestrator.ops.expanders import expander
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.maths import clamped
from kernelyard.orchestrator.ops.pooling import Slide
from kernelyard.orchestrator.ops.products import matmul
from kernelyard.orchestrator.ops.reductions import number
from kernelyard.orchestrator.ops.slicing import Cut, cut
from kernelyard.orchestrator.ops.table import STRUCTURED

_CUBIC, _MOST_AXES = -0.75, 5


class Tap(NamedTuple):
    """A place along one axis of an image, as a whole float, and its weight unless that is 1."""

    place: Any
    weight: Any = None


def offsets_of(g: Writer, places: Value, size: Size, stride: Size, total: Size) -> Any:
    """How far places along an axis are into `total` elements. One outside is past them all, where a gather gives 0."""
    inside = g.LogicalAnd(places >= 0, places < number(g, size, places.dtype))
    return g.Select(inside, g.cast(places, "int64") * stride, total)


def _taps(g: Writer, at: Value, mode: str) -> list[Tap]:
    """A point at infinity has no fraction."""
    if mode == "nearest":
        return [Tap(g.Round(at))]
    low = g.Floor(at)
    ahead = g.Select(at == low, 0, at - low)
    behind = 1 - ahead
    if mode == "linear":
        return [Tap(low, behind), Tap(low + 1, ahead)]
    near = [((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap * gap + 1 for gap in (ahead, behind)]
    weights = _CUBIC * ahead * behind * behind, *near, _CUBIC * behind * ahead * ahead
    return [Tap(low + step, weight) for step, weight in enumerate(weights, -1)]


def _blended(g: Writer, x: Value, axes: Sequence[Sequence[Tap]]) -> Any:
    """Each axis's taps are [images, 1, points], and the result is [images, channels, points]."""
    total, strides = x.tensor.size, dense_strides(x.shape)
    flat = g.reshape(x, [total])
    steps = [
        [(offsets_of(g, tap.place, size, stride, total), tap.weight) for tap in taps]
        for taps, size, stride in zip(axes, x.shape[2:], strides[2:], strict=True)
    ]

    def blend(start: Value, axis: int) -> Any:
        if axis == len(steps):
            return g.Gather(flat, start)
        parts = [(blend(start + offset, axis + 1), weight) for offset, weight in steps[axis]]
        return reduce(g.Add, (part if weight is None else part * weight for part, weight in parts))

    return blend(g.Position(shape=[*x.shape[:2], 1], strides=[*strides[:2], 0]), 0)


def _reflected(g: Writer, places: Value, size: Value, align_corners: bool) -> Any:
    period = g.Maximum(2 * size - 2 * align_corners, 1)
    within = places - g.Floor(places / period) * period
    return g.Minimum(within, period - (not align_corners) * 1 - within)


@expander("nn.GridSample", level=STRUCTURED)
def grid_sample(
    g: Writer,
    x: Value,
    grid: Value,
    *,
    mode: Literal["nearest", "linear", "cubic"] = "linear",
    padding: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: bool = False,
) -> Any:
    """The grid's last axis has a point's coordinates, from -1 to 1, innermost first."""
    rank = len(x.shape) - 2
    if not 0 < rank <= _MOST_AXES or len(grid.shape) != rank + 2 or not may_equal(grid.shape[-1], rank):
        raise InputError(f"a grid of shape {list(grid.shape)} does not go with shape {list(x.shape)}")
    batch, *outer = x.shape[0], *grid.shape[1:-1]
    grid, axes = g.reshape(grid, [batch, 1, product(outer), rank]), []
    for axis, length in enumerate(x.shape[2:]):
        size = g.cast(g.Position(shape=[], offset=length), grid.dtype)
        unit = g.reshape(cut(g, grid, {3: Cut(rank - 1 - axis, 1)}), grid.shape[:3]) + 1
        taps = _taps(g, unit / 2 * (size - 1) if align_corners else (unit * size - 1) / 2, mode)
        if padding == "border":
            taps = [Tap(clamped(g, place, 0, size - 1), weight) for place, weight in taps]
        elif padding == "reflection":
            taps = [Tap(_reflected(g, place, size, align_corners), weight) for place, weight in taps]
        axes.append(taps)
    return g.reshape(g.cast(_blended(g, x, axes), x.dtype), [batch, x.shape[1], *outer])


def convolved_deformed(
    g: Writer,
    x: Value,
    weights: Value,
    offsets: Value,
    mask: Value | None,
    slides: Sequence[Slide],
    groups: int,
    bands: int,
) -> Any:
    """Channels come first. They are cut into `bands`, each with offsets and a mask of its own."""
    (batch, channels, *sizes), rank = x.shape, len(slides)
    counts: list[Size] = [
        floor_div(size + (it.head + it.tail + -it.span), it.stride) + 1 for size, it in zip(sizes, slides, strict=True)
    ]
    window = [it.taps for it in slides]
    images, taps, points = batch * bands, product(window), product(counts)
    offsets, axes = g.reshape(offsets, [images, taps, rank, points]), []
    for axis, slide in enumerate(slides):
        strides = [step * (other == axis) for step in (slide.dilation, slide.stride) for other in range(rank)]
        plain = g.reshape(
            g.Position(shape=[*window, *counts], strides=strides, offset=slide.head * -1), [taps, 1, points]
        )
        at = g.cast(plain, x.dtype) + cut(g, offsets, {2: Cut(axis, 1)})
        axes.append(_taps(g, g.reshape(at, [images, 1, taps * points]), "linear"))
    columns = _blended(g, g.reshape(x, [images, floor_div(channels, bands), *sizes]), axes)
    columns = columns if mask is None else columns * g.reshape(mask, [images, 1, taps * points])
    depth = product(weights.shape[1:])
    filters = g.reshape(weights, [groups, floor_div(weights.shape[0], groups), depth])
    y = matmul(g, filters, g.reshape(columns, [batch, groups, depth, points]))
    return g.reshape(y, [batch, weights.shape[0], *counts])
