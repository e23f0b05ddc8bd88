"""Transposed convolutions and the gradients of a convolution's filters, as products. Channels come last."""

import math
from collections.abc import Sequence
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.sizes import Size, dense_strides, may_equal, product
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.ops.algebra import ceil_div, floor_div, minus
from kernelyard.orchestrator.ops.expanders import composite
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.pooling import Pair, Slide, Windows
from kernelyard.orchestrator.ops.products import convolved
from kernelyard.orchestrator.ops.reductions import reduced
from kernelyard.orchestrator.ops.slicing import padded
from kernelyard.orchestrator.ops.table import PRODUCT
from kernelyard.orchestrator.ops.validation import NonNegativeInt, PositiveInt

_MOST_PHASES_APART = 4
_SMALLEST_PRODUCT = 16
"""A group with fewer pairs of channel and filter would fill too little of a product's vectors."""


class _Phases(NamedTuple):
    """Some places within a stride that equally many taps reach, so that one plain convolution makes them all."""

    first: int
    length: int
    slide: Slide


class _Axis(NamedTuple):
    """The plain convolutions make `skipped` places before the first that is wanted."""

    stride: int
    phases: list[_Phases]
    skipped: Size


def _axis(slide: Slide, size: Size, length: Size, apart: bool) -> _Axis:
    """With `apart`, each phase has a convolution of its own."""
    fewest, extra = divmod(slide.taps, slide.stride)
    runs = [run for run in ((0, extra, fewest + 1), (extra, slide.stride - extra, fewest)) if all(run[1:])]
    runs = [(first + n, 1, taps) for first, count, taps in runs for n in range(count)] if apart else runs
    most, least = ((taps - 1) * slide.dilation for _, _, taps in (runs[0], runs[-1]))
    # What would be cropped is not computed, where that is known now.
    unwanted = min(max(slide.head // slide.stride, 0), least) if isinstance(slide.head, int) else 0
    needed = minus(ceil_div(length + slide.head, slide.stride), size)
    tail = min(max(needed, unwanted), most) if isinstance(needed, int) else most
    phases = [
        _Phases(first, count, Slide(taps, 1, slide.dilation, (taps - 1) * slide.dilation - unwanted, tail))
        for first, count, taps in runs
    ]
    return _Axis(slide.stride, phases, slide.head + -unwanted * slide.stride)


def _spread(g: Writer, x: Value, axis: int, stride: int) -> Any:
    """With zeros after each element along an axis, so that they lie `stride` apart."""
    before, after = x.shape[: axis + 1], x.shape[axis + 1 :]
    tail = [0] * len(before) + [stride - 1] + [0] * len(after)
    spaced = padded(g, g.reshape(x, [*before, 1, *after]), [0] * len(tail), tail)
    return g.reshape(spaced, [*before[:-1], before[-1] * stride, *after])


def _filters(g: Writer, weights: Value, axes: Sequence[_Axis], chosen: Sequence[_Phases], groups: int) -> Any:
    """For each group and phase, the taps that reach it, last first."""
    counts, taps = [it.length for it in chosen], [it.slide.taps for it in chosen]
    channels, filters = floor_div(weights.shape[0], groups), weights.shape[1]
    # With the channels last already, the taps are picked in whole rows.
    weights = g.transpose(g.reshape(weights, [weights.shape[0], product(shape := weights.shape[1:])]), [1, 0])
    by_filter, *steps, _ = dense_strides((*shape, weights.shape[1]))
    each = list(zip(steps, axes, chosen, strict=True))
    backwards = [step * -axis.stride for step, axis, _ in each]
    picked = g.Window(
        weights,
        shape=[groups, *counts, filters, *taps, channels],
        strides=[channels, *steps, by_filter, *backwards, 1],
        offset=sum(step * (it.first + (it.slide.taps - 1) * axis.stride) for step, axis, it in each),
    )
    return g.reshape(picked, [groups * product(counts) * filters, *taps, channels])


def convolved_transposed(
    g: Writer,
    x: Value,
    weights: Value,
    slides: Sequence[Slide],
    groups: int,
    lengths: Sequence[Size],
    dtype: str | None = None,
) -> Any:
    """Also the gradient of a convolution's image. `weights` are channels by a group's filters by taps.

    Along each axis it gives `lengths` places, from the slide's `head` on. Each phase of a stride gets channels of its
    own in a plain convolution, so the zeros between the elements of `x` are never multiplied.
    """
    axes, rank, filters = [], len(slides), weights.shape[1]
    # Phases of a depthwise one would lie among its channels, and could be parted only element by element.
    apart = groups > 1 and filters == 1 and math.prod(it.stride for it in slides) <= _MOST_PHASES_APART
    for axis, (slide, length) in enumerate(zip(slides, lengths, strict=True), 1):
        dilated = slide.dilation > 1 and slide.stride > 1
        x = _spread(g, x, axis, slide.stride) if dilated else x
        axes.append(_axis(slide._replace(stride=1) if dilated else slide, x.shape[axis], length, apart))

    def woven(*chosen: _Phases) -> Any:
        """With an axis of phases after each spatial one."""
        if len(chosen) < rank:
            parts = [woven(*chosen, it) for it in axes[len(chosen)].phases]
            return g.Concat(*parts, axis=2 * len(chosen) + 2) if parts[1:] else parts[0]
        y = convolved(g, x, _filters(g, weights, axes, chosen, groups), [it.slide for it in chosen], groups, dtype)
        y = g.reshape(y, [*y.shape[:-1], groups, *(it.length for it in chosen), filters])
        pairs = [axis for number in range(1, rank + 1) for axis in (number, number + rank + 1)]
        return g.transpose(y, [0, *pairs, rank + 1, 2 * rank + 2])

    y = woven()
    batch, sizes, reached = y.shape[0], y.shape[1:-2:2], y.shape[2:-2:2]
    gaps = [gap for it, count in zip(axes, reached, strict=True) for gap in (0, it.stride - count)]
    y = padded(g, y, [0] * len(y.shape), [0, *gaps, 0, 0])
    sizes = [size * it.stride for size, it in zip(sizes, axes, strict=True)]
    tail = [minus(length + it.skipped, size) for length, it, size in zip(lengths, axes, sizes, strict=True)]
    y = g.reshape(y, [batch, *sizes, groups * filters])
    return padded(g, y, [0, *(it.skipped * -1 for it in axes), 0], [0, *tail, 0])


def filter_gradient(g: Writer, x: Value, dy: Value, slides: Sequence[Slide], groups: int) -> Any:
    """Of a convolution from `x` to the shape of `dy`. In float32, as filters by taps by a group's channels."""
    if len(slides) > 2 or _is_small(x, dy, groups) or not all(isinstance(it.head, int) for it in slides):
        return _by_patches(g, x, dy, slides, groups)
    planar = [Slide(1, 1, 1, 0, 0), *slides][-2:]
    x, dy = (g.reshape(it, [it.shape[0], *(1, *it.shape[1:])[-3:]]) for it in (x, dy))
    window, stride, dilation, padding, _ = zip(*planar, strict=True)
    sums = g.nn.FilterGradient(x, dy, window=window, stride=stride, dilation=dilation, padding=padding, groups=groups)
    return g.reshape(sums, [sums.shape[0], *sums.shape[-len(slides) - 1 :]])


@composite("nn.FilterGradient", level=PRODUCT, widen=False)
def planar_filter_gradient(
    g: Writer,
    x: Value,
    dy: Value,
    *,
    window: Pair,
    stride: Pair = (1, 1),
    dilation: Pair = (1, 1),
    padding: tuple[NonNegativeInt, NonNegativeInt] = (0, 0),
    groups: PositiveInt = 1,
) -> Any:
    """`filter_gradient` over two axes. The `padding` leads; zeros follow as far as the windows reach."""
    if len(x.shape) != 4 or len(dy.shape) != 4 or not may_equal(x.shape[0], dy.shape[0]):
        raise InputError(f"shapes {list(x.shape)} and {list(dy.shape)} must be NHWC images of one batch")
    if max(*window, *stride, *dilation, *padding) >= 2**31:
        raise InputError("its window, stride, dilation and padding must be below 2^31")
    slides = list(map(Slide, window, stride, dilation, padding, (0, 0)))
    axes = zip(slides, x.shape[1:], dy.shape[1:], strict=False)
    tails = [g.algebra.maximum(minus(it.reach(count), size + it.head), 0) for it, size, count in axes]
    return _by_patches(g, x, dy, [it._replace(tail=tail) for it, tail in zip(slides, tails, strict=True)], groups)


def _is_small(x: Value, dy: Value, groups: int) -> bool:
    pairs = floor_div(x.shape[-1], groups) * floor_div(dy.shape[-1], groups)
    return groups > 1 and isinstance(pairs, int) and pairs < _SMALLEST_PRODUCT


def _by_patches(g: Writer, x: Value, dy: Value, slides: Sequence[Slide], groups: int) -> Any:
    rank, taps, pixels = len(slides), [it.taps for it in slides], dy.shape[:-1]
    channels, filters = floor_div(x.shape[-1], groups), floor_div(dy.shape[-1], groups)
    seen = Windows(g, x.shape, slides, pixels[1:], [False] * rank).of(x, 0)
    seen = g.reshape(seen, [*taps, *pixels, groups, channels])
    window, places, last = range(rank), range(rank, 2 * rank + 1), 2 * rank + 2
    if _is_small(x, dy, groups):
        seen = g.reshape(g.widened(seen), [*taps, *pixels, groups, 1, channels])
        terms = seen * g.reshape(g.widened(dy), [*pixels, groups, filters, 1])
        sums = g.transpose(reduced(g, "ReduceSum", terms, places, keep_dims=False), [rank, rank + 1, *window, rank + 2])
    else:
        patches = g.transpose(seen, [last - 1, *places, *window, last])
        patches = g.reshape(patches, [groups, product(pixels), product(taps) * channels])
        rows = g.transpose(g.reshape(dy, [product(pixels), groups, filters]), [1, 2, 0])
        sums = g.MatMul(rows, patches, dtype="float32")
    return g.reshape(sums, [groups * filters, *taps, channels])
