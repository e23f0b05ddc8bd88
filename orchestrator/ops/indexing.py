"""Expanders for ops that pick and move elements: slices, tiles, scans, lookups and scatters."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.meanings import identity
from kernelyard.backends.ir.sizes import Size, dense_strides, derive, may_equal, product
from kernelyard.orchestrator.ops.call import axis_of
from kernelyard.orchestrator.ops.expanders import Axes, Indices, expander
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.slicing import flipped, tiled
from kernelyard.orchestrator.ops.table import STRUCTURED
from kernelyard.orchestrator.ops.validation import NonNegativeInt

_FRACTAL = 16
_FAR = 2**47  # files write "to the end" as the largest integer


def _only(axis: int, rank: int, value: int = 1) -> list[int]:
    return [value * (other == axis) for other in range(rank)]


@expander("ExpandDims", widen=False)
def expand_dims(g: Writer, x: Value, *, axis: Axes) -> Any:
    shape = list(x.shape)
    for one in (axis,) if isinstance(axis, int) else axis:
        shape.insert(axis_of(one, len(shape) + 1), 1)
    return g.Reshape(x, shape=shape)


@expander("Tile", widen=False)
def tile(g: Writer, x: Value, *, multiples: tuple[NonNegativeInt, ...]) -> Any:
    rank = max(len(x.shape), len(multiples))
    x = g.reshape(x, (1,) * (rank - len(x.shape)) + x.shape)
    return tiled(g, x, (1,) * (rank - len(multiples)) + multiples)


def _slice(size: Size, begin: int | None, end: int | None, step: int) -> tuple[Size, Size]:
    """The first index and the length, by Python's rules."""
    if step == 0:
        raise InputError("a slice's stride is 0")
    if not begin and end is None and step == 1:
        return 0, size
    low, high = (0, size) if step > 0 else (-1, size + -1)

    def clamped(index: int | None, default: Size) -> Size:
        if index is None:
            return default
        return derive("max", size + max(index, -_FAR), low) if index < 0 else derive("min", min(index, _FAR), high)

    first, last = (clamped(begin, low), clamped(end, high)) if step > 0 else (clamped(begin, high), clamped(end, low))
    span = derive("sub", last, first) if step > 0 else derive("sub", first, last)
    return first, derive("max", derive("div", span + (abs(step) - 1), abs(step)), 0)


@expander("StridedSlice", level=STRUCTURED, widen=False)
def strided_slice(
    g: Writer,
    x: Value,
    *,
    begin: Axes,
    end: Axes,
    strides: Axes = (),
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Any:
    """NumPy's basic indexing. Bit i of a mask makes entry i open at one end, an ellipsis, a new axis or an index."""
    begin, end, strides = ((it,) if isinstance(it, int) else it for it in (begin, end, strides))
    if not len(begin) == len(end) == len(strides or begin) or ellipsis_mask & (ellipsis_mask - 1):
        raise InputError("begin, end and strides must be equally long, with at most one ellipsis")
    spare = len(x.shape) - sum(not (ellipsis_mask | new_axis_mask) >> entry & 1 for entry in range(len(begin)))
    if spare < 0:
        raise InputError(f"it has more entries than shape {list(x.shape)} has axes")
    axes = list(zip(x.shape, dense_strides(x.shape), strict=True))
    picked: list[tuple[Size, Size]] = []
    offset: Size = 0
    for entry, (start, stop, step) in enumerate(zip(begin, end, strides or (1,) * len(begin), strict=True)):
        if ellipsis_mask >> entry & 1:
            picked, axes = picked + axes[:spare], axes[spare:]
        elif new_axis_mask >> entry & 1:
            picked.append((1, 0))
        elif shrink_axis_mask >> entry & 1:
            size, stride = axes.pop(0)
            if isinstance(size, int) and not -size <= start < size:
                raise InputError(f"index {start} is out of range for a size of {size}")
            offset = offset + (size + start if start < 0 else start) * stride
        else:
            size, stride = axes.pop(0)
            if isinstance(size, int):  # any longer step picks the same, and its stride might not fit
                step = max(-size - 1, min(step, size + 1))
            first, length = _slice(
                size, None if begin_mask >> entry & 1 else start, None if end_mask >> entry & 1 else stop, step
            )
            offset = offset + first * stride
            picked.append((length, stride * step))
    picked += axes
    return g.Window(x, shape=[size for size, _ in picked], strides=[stride for _, stride in picked], offset=offset)


def _register_scan(name: str, combiner: str) -> None:
    @expander(name, level=STRUCTURED, widen=False)
    def scan(g: Writer, x: Value, *, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Any:
        rank = len(x.shape)
        axis = axis_of(axis, rank)
        x = flipped(g, x, axis) if reverse else x
        if exclusive:
            padded = g.PadAkg(x, head=_only(axis, rank), tail=[0] * rank, pad_val=identity(combiner, "int64").item())
            x = g.Window(padded, shape=x.shape, strides=dense_strides(padded.shape))
        result = g.primitive(name, x, axis=axis)
        return flipped(g, result, axis) if reverse else result


_register_scan("CumSum", "Add")
_register_scan("CumProd", "Mul")


def _register_search(name: str, reduction: str) -> None:
    @expander(name, level=STRUCTURED, widen=False)
    def search(g: Writer, x: Value, *, axis: int = -1, output_type: Any = "int32", keep_dims: bool = False) -> Any:
        """The first place of the extreme, or of a NaN."""
        axis = axis_of(axis, len(x.shape))
        if x.shape[axis] == 0:
            raise InputError(f"axis {axis} of shape {list(x.shape)} is empty")
        # A description declares the result, and may give this attribute as MindSpore's number for the dtype.
        if not g.declared[0] and output_type not in ("int32", "int64"):
            raise InputError(f"output_type must be 'int32' or 'int64', not {output_type!r:.40}")
        found = g.LogicalOr(g.Equal(x, g.op(reduction, x, axis=axis, keep_dims=True)), g.NotEqual(x, x))
        length = x.shape[axis]
        dtype = "int32" if isinstance(length, int) and length < 2**31 else "int64"
        places = g.Position(shape=x.shape, strides=_only(axis, len(x.shape)), dtype=dtype)
        first = g.ReduceMin(g.Select(found, places, np.iinfo(dtype).max), axis=axis, keep_dims=keep_dims)
        return g.Cast(first, dtype=g.declared[0] or output_type)


_register_search("Argmax", "ReduceMax")
_register_search("Argmin", "ReduceMin")


def _as_rows(g: Writer, x: Value, indices: Value) -> tuple[Any, Any, Sequence[Size]]:
    """`x` as a matrix, the row that each index tuple names (past the end if it is out of range), and a row's shape."""
    depth = indices.shape[-1] if indices.shape else None
    if not isinstance(depth, int) or not 0 < depth <= len(x.shape) or "int" not in indices.dtype:
        raise InputError(f"{indices!r} does not hold index tuples for shape {list(x.shape)}")
    leading, rest = x.shape[:depth], x.shape[depth:]
    row: Any = 0
    inside: Any = True
    for axis, size in enumerate(leading):
        part = g.Window(indices, shape=indices.shape[:-1], strides=dense_strides(indices.shape)[:-1], offset=axis)
        part = g.Cast(part, dtype="int64")
        inside = g.LogicalAnd(inside, g.LogicalAnd(part >= 0, part < size))
        row = g.Mul(row, size) + part if axis else part
    return g.Reshape(x, shape=[product(leading), product(rest)]), g.Select(inside, row, product(leading)), rest


@expander("GatherNd", level=STRUCTURED, widen=False)
def gather_nd(g: Writer, x: Value, indices: Indices) -> Any:
    """An index that is negative or out of range gives 0."""
    rows, chosen, rest = _as_rows(g, x, indices)
    return g.Reshape(g.Gather(rows, chosen), shape=[*chosen.shape, *rest])


@expander("UnsortedSegmentSum", level=STRUCTURED)
def unsorted_segment_sum(g: Writer, x: Value, segments: Indices, *, num_segments: Any) -> Any:
    """A segment that is negative or out of range is dropped."""
    rest = x.shape[len(segments.shape) :]
    if len(x.shape) < len(segments.shape) or not all(map(may_equal, x.shape, segments.shape)):
        raise InputError(f"shape {list(x.shape)} does not start with {list(segments.shape)}")
    rows = g.Reshape(x, shape=[product(segments.shape), product(rest)])
    total = g.SegmentSum(rows, g.Reshape(segments, shape=rows.shape[:1]), count=num_segments)
    return g.Reshape(total, shape=[total.shape[0], *rest])


@expander("TensorScatterAdd", level=STRUCTURED)
def tensor_scatter_add(g: Writer, x: Value, indices: Indices, updates: Value) -> Any:
    """An index that is negative or out of range is dropped."""
    rows, chosen, rest = _as_rows(g, x, g.Reshape(indices, shape=[-1, 1]) if len(indices.shape) == 1 else indices)
    updates = g.Reshape(updates, shape=[*chosen.shape, *rest])
    return x + g.Reshape(g.UnsortedSegmentSum(updates, chosen, num_segments=rows.shape[0]), shape=x.shape)


@expander("TransData", level=STRUCTURED, widen=False)
def trans_data(g: Writer, x: Value, *, src_format: str, dst_format: str) -> Any:
    """To or from FRACTAL_NZ: 16 by 16 blocks, in columns. Going back, the declared shape says what was padding."""
    plain, rank = ("DefaultFormat", "NCHW", "ND"), len(x.shape)
    if src_format in plain and dst_format == "FRACTAL_NZ" and rank >= 2:
        blocks = [derive("div", size + (_FRACTAL - 1), _FRACTAL) for size in x.shape[-2:]]
        tail = [derive("sub", count * _FRACTAL, size) for count, size in zip(blocks, x.shape[-2:], strict=True)]
        padded = g.PadAkg(x, head=[0] * rank, tail=[0] * (rank - 2) + tail) if any(tail) else x
        cut = g.Reshape(padded, shape=[*x.shape[:-2], blocks[0], _FRACTAL, blocks[1], _FRACTAL])
        return g.Transpose(cut, perm=[*range(rank - 2), rank, rank - 2, rank - 1, rank + 1])
    if src_format == "FRACTAL_NZ" and dst_format in plain and rank >= 4:
        *batch, across, down, height, width = x.shape
        blocks = g.Transpose(x, perm=[*range(rank - 4), rank - 3, rank - 2, rank - 4, rank - 1])
        whole = g.Reshape(blocks, shape=[*batch, down * height, across * width])
        wanted = g.declared[1] or whole.shape
        tail = [
            derive("sub", size, size if kept is None else kept) for size, kept in zip(whole.shape, wanted, strict=False)
        ]
        return g.UnPadAkg(whole, tail=tail)
    raise InputError(f"the change of layout from {src_format:.40} to {dst_format:.40} is not supported for {rank} axes")
