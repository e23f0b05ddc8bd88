"""Boxes in images: pooling what lies in each, and dropping those that overlap a better one."""

import math
from typing import Annotated, Any, Literal

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.graph import Tensor
from kernelyard.backends.ir.sizes import Size, may_equal
from kernelyard.orchestrator.ops.call import Call
from kernelyard.orchestrator.ops.control import read_sizes, require, true_places
from kernelyard.orchestrator.ops.expanders import Indices, OneSize, expander
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.interpolation import offsets_of
from kernelyard.orchestrator.ops.maths import clamped
from kernelyard.orchestrator.ops.pooling import channels_first, channels_last
from kernelyard.orchestrator.ops.reductions import number
from kernelyard.orchestrator.ops.table import OPS, STRUCTURED, OpDefinition
from kernelyard.orchestrator.ops.validation import NonNegativeInt, PositiveInt, Where

Bins = Annotated[tuple[PositiveInt, ...], Where(min_length=2, max_length=2)]
_MOST_SAMPLES = 4096
_MOST_BOXES = 2**31 - 1
_MOST_UNCOUNTED = 512
"""If a class may keep more boxes, those that pass the threshold are counted first, to make less room."""


def _sides(g: Writer, x: Value, boxes: Value) -> list[tuple[Any, Any]]:
    """Where each box starts and ends, down and then across."""
    if len(x.shape) != 4 or len(boxes.shape) != 2 or boxes.shape[1] != 4:
        raise InputError(f"it takes images of four axes and rows of four numbers, not {x.tensor} and {boxes.tensor}")
    left, top, right, bottom = (g.on_axis(g.Gather(boxes, corner, axis=1), 0, 3) for corner in range(4))
    return [(top, bottom), (left, right)]


def _most(g: Writer, counts: Value) -> Size:
    """The largest of some whole floats, and at least 1."""
    bounded = g.Select(counts > 0, g.Minimum(counts, 2.0**30), 0)
    return g.algebra.maximum(read_sizes(g, g.Maximum(g.ReduceMax(g.cast(bounded, "int64")), 1))[0], 1)


def _crossed(g: Writer, down: Value, across: Value) -> tuple[Any, Any]:
    """From [boxes, bins, samples] each, to [boxes, bins down, bins across, samples down, samples across]."""
    (count, high, tall), (_, wide, broad) = down.shape, across.shape
    return g.reshape(down, [count, high, 1, tall, 1]), g.reshape(across, [count, 1, wide, 1, broad])


def _for_channels(g: Writer, x: Value) -> Any:
    return g.reshape(x, [*x.shape, 1])


def _seen(g: Writer, x: Value, images: Value, down: Value, across: Value) -> Any:
    """The channels at each pair of places; 0 outside the image."""
    count, channels, height, width = x.shape
    total = count * height * width
    starts = g.reshape(g.cast(images, "int64"), [down.shape[0], 1, 1]) * (height * width)
    rows = _crossed(g, starts + offsets_of(g, down, height, width, total), offsets_of(g, across, width, 1, total))
    return g.Gather(g.reshape(channels_last(g, x), [total, channels]), g.Add(*rows))


def _greatest(g: Writer, seen: Value, down: Value, across: Value) -> Any:
    """Of the samples that count along both axes; 0 if none does."""
    counted = _for_channels(g, g.LogicalAnd(*_crossed(g, down, across)))
    most = g.ReduceMax(g.Select(counted, seen, -math.inf), axis=(3, 4))
    return channels_first(g, g.Select(g.ReduceAny(counted, axis=(3, 4)), most, 0))


@expander("nn.RoiAlign", level=STRUCTURED)
def roi_align(
    g: Writer,
    x: Value,
    boxes: Value,
    images: Indices,
    *,
    bins: Bins,
    scale: float = 1.0,
    samples: NonNegativeInt = 0,
    aligned: bool = True,
    mode: Literal["avg", "max"] = "avg",
) -> Any:
    """With 0 `samples`, a bin has about one for each pixel. A sample is two taps along each axis."""
    axes, total = [], g.constant(1, x.dtype)
    for (start, end), count, length in zip(
        _sides(g, x, boxes * scale - 0.5 * aligned), bins, x.shape[2:], strict=False
    ):
        step = (end - start if aligned else g.Maximum(end - start, 1)) / count
        each = g.constant(samples, x.dtype) if samples else g.math.Ceil(step)
        most, size = samples or _most(g, each), number(g, length, x.dtype)
        require(g, most + -_MOST_SAMPLES, f"a box has more than the limit of {_MOST_SAMPLES} samples across a bin")
        tap = g.cast(g.count(most * 2), x.dtype)
        sample = g.Floor(tap / 2)
        at = start + g.on_axis(g.cast(g.count(count), x.dtype), 1, 3) * step + (sample + 0.5) * step / each
        counted = g.expand(sample < each, at.shape)
        inside, at = g.LogicalAnd(at >= -1, at - 1 <= size - 1), clamped(g, at, 0, size - 1)
        place = g.Floor(at) + (tap - 2 * sample)
        weights = g.Select(g.LogicalAnd(counted, inside), 1 - g.Abs(at - place), 0)
        axes.append((g.Select(g.LogicalAnd(counted, inside), place, -1), weights, counted))
        total = total * g.Maximum(each, 1)
    places, both, counts = zip(*axes, strict=True)
    terms = _seen(g, x, images, *places) * _for_channels(g, g.Mul(*_crossed(g, *both)))
    if mode == "max":
        return _greatest(g, terms, *counts)
    return channels_first(g, g.ReduceSum(terms, axis=(3, 4)) / (_for_channels(g, total) if total.shape else total))


@expander("nn.RoiPool", level=STRUCTURED)
def roi_pool(g: Writer, x: Value, boxes: Value, images: Indices, *, bins: Bins, scale: float = 1.0) -> Any:
    """The greatest pixel of each bin, once the corners are rounded away from zero to whole pixels."""
    scaled, axes = boxes * scale, []
    whole = g.Sign(scaled) * g.Floor(g.Abs(scaled) + 0.5)
    for (start, end), count, length in zip(_sides(g, x, whole), bins, x.shape[2:], strict=False):
        step, each = g.Maximum(end - start + 1, 1) / count, g.on_axis(g.cast(g.count(count), x.dtype), 1, 3)
        edges = g.Floor(each * step), g.math.Ceil((each + 1) * step)
        first, last = (clamped(g, edge + start, 0, number(g, length, x.dtype)) for edge in edges)
        places = first + g.cast(g.count(_most(g, last - first)), x.dtype)
        axes.append((places, places < last))
    both, counts = zip(*axes, strict=True)
    return _greatest(g, _seen(g, x, images, *both), *counts)


def _suppression(call: Call) -> Tensor:
    call.expect(3)
    how = {"count": call.size(call.attribute("count", Any)), "thresholded": call.attribute("thresholded", bool)}
    return call.emit("Suppression", *map(call.tensor, range(3)), **how)


OPS["math.Suppression"] = OpDefinition(_suppression, STRUCTURED)


@expander("nn.NonMaxSuppression", level=STRUCTURED)
def non_max_suppression(
    g: Writer, boxes: Value, scores: Value, overlap: Value, threshold: Value | None = None, *, most: OneSize
) -> Any:
    """The image, class and box of each that is kept."""
    if len(scores.shape) != 3 or len(boxes.shape) != 3 or not may_equal(boxes.shape[2], 4):
        raise InputError(f"shapes {list(boxes.shape)} and {list(scores.shape)} are not those of boxes and their scores")
    images, classes, count = scores.shape
    require(g, count + -_MOST_BOXES, f"an image has more than the limit of {_MOST_BOXES} boxes")
    boxes, scores = g.cast(g.reshape(boxes, [images, count, 4]), "float32"), g.cast(scores, "float32")
    limits = [g.cast(g.reshape(it, [1]), "float32") for it in (overlap, overlap if threshold is None else threshold)]
    width = g.algebra.minimum(g.algebra.maximum(most, 0), count)
    if threshold is not None and not g.algebra.at_least(_MOST_UNCOUNTED, width):
        counts = g.ReduceSum(g.cast(scores > limits[1], "int32"), axis=2)
        width = g.algebra.minimum(width, read_sizes(g, g.Maximum(g.ReduceMax(counts), 0))[0])
    taken = g.math.Suppression(scores, boxes, g.Concat(*limits, axis=0), count=width, thresholded=threshold is not None)
    taken = g.reshape(taken, [images * classes * width])
    kept = true_places(g, taken >= 0)
    row = g.FloorDiv(kept, width)
    columns = g.FloorDiv(row, classes), g.FloorMod(row, classes), g.Gather(taken, kept)
    return g.Concat(*(g.on_axis(column, 0, 2) for column in columns), axis=1)
