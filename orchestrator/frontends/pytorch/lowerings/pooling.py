"""Pooling. In two dimensions, like a convolution, it works on NHWC, between transposes that later cancel."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelyard.backends.ir.dtypes import FLOATS
from kernelyard.backends.ir.sizes import Shape, dense_strides, product
from kernelyard.orchestrator.frontends.pytorch.lowerings.indexing import added_at
from kernelyard.orchestrator.frontends.pytorch.lowerings.table import lowers, require
from kernelyard.orchestrator.frontends.pytorch.lowerings.writer import AtenWriter
from kernelyard.orchestrator.ops.algebra import ceil_div
from kernelyard.orchestrator.ops.expression import Value
from kernelyard.orchestrator.ops.pooling import Slide, Windows, channels_first, channels_last
from kernelyard.orchestrator.ops.slicing import Cut, cut, padded

Pair = Sequence[int]


def slides(taps: Sequence[Any], stride: Pair, padding: Pair, dilation: Pair = (1,)) -> list[Slide]:
    """How a window moves. One number serves all axes, and no stride means that windows do not overlap."""
    stated = (tuple(it) * len(taps) for it in (stride or taps, dilation, padding, padding))
    return list(map(Slide, taps, *stated))


def _images(g: AtenWriter, x: Value) -> Any:
    """As NHWC, with a batch of one if it has none."""
    return channels_last(g, g.reshape(g.widened(x), (1, *x.shape)[-4:]))


def _windows(
    g: AtenWriter,
    before: Shape,
    after: Shape,
    size: Pair,
    stride: Pair,
    padding: Pair,
    ceil: bool,
    dilation: Pair = (1,),
) -> Windows:
    """Those over `_images`, for a pool from one shape to the other."""
    batch, channels, *sizes = (1, *before)[-4:]
    moves = slides((size[0], size[-1]), stride, padding, dilation)
    return Windows(g, (batch, *sizes, channels), moves, after[-2:], [ceil] * 2)


def _has_small_planes(x: Value) -> bool:
    """Whether an int32 holds any index, with room to spare."""
    return isinstance(area := product(x.shape[-2:]), int) and area < 2**27


def _tap_by_tap(g: AtenWriter, x: Value, windows: Windows) -> tuple[Any, Any]:
    """The maxima and their indices. A window that holds only -inf has the index of its first element."""
    (rows, columns), (height, width), pitch = windows.slides, windows.counts, x.shape[2]
    (most, *rest), offset = windows.each(x, -np.inf), g.cast(0, "int32")
    for tap, seen in enumerate(rest, 1):
        wins = g.LogicalOr(seen > most, seen != seen)
        offset = g.select(wins, tap // columns.taps * pitch + tap % columns.taps, offset)
        most = g.select(wins, seen, most)
    row = g.position((1, height, 1, 1), (0, rows.stride, 0, 0), rows.head * -1, "int32")
    column = g.position((1, 1, width, 1), (0, 0, columns.stride, 0), columns.head * -1, "int32")
    first = g.Maximum(row, 0) * pitch + g.Maximum(column, 0)
    return most, g.select(most == -np.inf, first, row * pitch + column + offset)


@lowers("max_pool2d_with_indices")
def max_pool(
    g: AtenWriter,
    x: Value,
    size: Pair,
    stride: Pair = (),
    padding: Pair = (0,),
    dilation: Pair = (1,),
    ceil: bool = False,
) -> Any:
    """An index is that of the first maximum, or of the last NaN."""
    windows = _windows(g, x.shape, g.shape, size, stride, padding, ceil, dilation)
    if windows.are_small and _has_small_planes(x) and x.dtype in FLOATS and max(dilation) == 1:
        return tuple(channels_first(g, it) for it in _tap_by_tap(g, _images(g, x), windows))
    (seen, most), (rows, columns), (height, width) = windows.maxima(_images(g, x)), windows.slides, windows.counts
    row = g.position((rows.taps, 1, 1, height, 1, 1), (rows.dilation, 0, 0, rows.stride, 0, 0), rows.head * -1)
    column = g.position((columns.taps, 1, 1, width, 1), (columns.dilation, 0, 0, columns.stride, 0), columns.head * -1)
    place = row * g.cast(x.shape[-1], "int64") + column
    found = g.LogicalAnd(seen == most, g.LogicalAnd(row >= 0, column >= 0))
    ranks = g.select(seen != seen, -1 - place, g.select(found, place, np.iinfo(np.int64).max))
    best = windows.reduced("ReduceMin", ranks)
    return channels_first(g, most), channels_first(g, g.select(best < 0, -1 - best, best))


def _tile(before: Shape, after: Shape) -> list[int]:
    """The window of an adaptive pool whose windows are all alike."""
    pairs = zip(before[-2:], after[-2:], strict=True)
    sizes = [a // b for a, b in pairs if isinstance(a, int) and isinstance(b, int) and a % b == 0]
    require(len(sizes) == 2, "an adaptive pool with uneven or dynamic windows")
    return sizes


lowers("adaptive_max_pool2d")(lambda g, x, _: max_pool(g, x, _tile(x.shape, g.shape)))


@lowers("adaptive_max_pool2d_backward")
def _scattered(g: AtenWriter, dy: Value, x: Value, indices: Value) -> Any:
    planes = g.position((*x.shape[:-2], 1, 1), dense_strides(x.shape))
    return added_at(g, dy, planes + indices, x.shape)


@lowers("max_pool2d_with_indices_backward")
def max_pool_backward(
    g: AtenWriter, dy: Value, x: Value, size: Pair, stride: Pair, padding: Pair, dilation: Pair, ceil: bool, at: Value
) -> Any:
    """Each element sums the gradients of the windows that chose it. Those of one phase of the strides go together."""
    windows = _windows(g, x.shape, dy.shape, size, stride, padding, ceil, dilation)
    moves: Sequence[Any] = windows.slides
    down, across = moves
    if not (windows.are_small and _has_small_planes(x)) or max(dilation) > 1 or down.stride * across.stride > 9:
        return _scattered(g, dy, x, at)
    (batch, *sizes, channels), pitch = windows.shape, x.shape[-1]
    counts: list[Any] = [ceil_div(size, it.stride) for size, it in zip(sizes, moves, strict=True)]
    height, width = counts
    # For each phase, the windows that hold element `n * stride + phase`, counted from window `n`.
    holders = [
        [
            range((phase + it.head - it.taps) // it.stride + 1, (phase + it.head) // it.stride + 1)
            for phase in range(it.stride)
        ]
        for it in moves
    ]
    head = [max(-its[0].start, 0) for its in holders]
    tail = [
        max(count + its[-1].stop - 1 - had, 0) for count, its, had in zip(counts, holders, windows.counts, strict=True)
    ]
    chosen, shares = (
        padded(g, it, [0, *head, 0], [0, *tail, 0], fill)
        for it, fill in ((_images(g, g.cast(at, "int32")), -1), (_images(g, dy), 0))
    )

    def phase(i: int, j: int) -> Any:
        steps = (0, down.stride * pitch, across.stride, 0)
        place, total = g.position((1, height, width, 1), steps, i * pitch + j, "int32"), g.cast(0, shares.dtype)
        for y, x in itertools.product(holders[0][i], holders[1][j]):
            near = {1: Cut(head[0] + y, height), 2: Cut(head[1] + x, width)}
            total = total + g.select(cut(g, chosen, near) == place, cut(g, shares, near), 0)
        return g.reshape(g.expand(total, [batch, height, width, channels]), [batch, height, 1, width, 1, channels])

    lines = [g.Concat(*(phase(i, j) for j in range(across.stride)), axis=4) for i in range(down.stride)]
    dx = g.reshape(g.Concat(*lines, axis=2), [batch, height * down.stride, width * across.stride, channels])
    return channels_first(g, cut(g, dx, {1: Cut(0, sizes[0]), 2: Cut(0, sizes[1])}))


def _averaged(g: AtenWriter, sums: Value, windows: Windows, count_padding: bool, divisor: int | None) -> Any:
    return sums / g.cast(divisor or windows.populations(count_padding), sums.dtype)


@lowers("avg_pool2d")
def average_pool(
    g: AtenWriter,
    x: Value,
    size: Pair,
    stride: Pair = (),
    padding: Pair = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    windows = _windows(g, x.shape, g.shape, size, stride, padding, ceil_mode)
    return channels_first(g, _averaged(g, windows.sums(_images(g, x)), windows, count_padding, divisor))


@lowers("avg_pool2d_backward")
def average_pool_backward(
    g: AtenWriter, dy: Value, x: Value, size: Pair, stride: Pair, padding: Pair, ceil_mode: bool, *how: Any
) -> Any:
    windows = _windows(g, x.shape, dy.shape, size, stride, padding, ceil_mode)
    return channels_first(g, windows.shared_out(_averaged(g, _images(g, dy), windows, *how)))


@lowers("_adaptive_avg_pool2d_backward")
def adaptive_average_pool_backward(g: AtenWriter, dy: Value, x: Value) -> Any:
    return average_pool_backward(g, dy, x, _tile(x.shape, dy.shape), (), (0,), False, True, None)


@lowers("avg_pool3d")
def average_pool_3d(
    g: AtenWriter,
    x: Value,
    size: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Any:
    """Whole windows only, such as those of `local_response_norm`."""
    require(not ceil_mode and not any(padding), "a three-dimensional pool with padding")
    moves = slides((*size, *size, *size)[:3], stride, padding)
    windows = Windows(g, x.shape, moves, g.shape[-3:], [False] * 3, first=len(x.shape) - 3)
    return _averaged(g, windows.sums(g.widened(x)), windows, count_padding, divisor)
