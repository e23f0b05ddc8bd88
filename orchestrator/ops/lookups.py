"""Reading and writing single elements at indices. A negative index counts from the end."""

from collections.abc import Mapping, Sequence
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import FLOATS, computed_in
from kernelyard.backends.ir.sizes import Shape, Size, dense_strides, product
from kernelyard.orchestrator.ops.expression import Value, Writer

_REDUCTIONS = {
    "add": ("SegmentSum", "Add"),
    "mul": ("math.SegmentProd", "Mul"),
    "max": ("math.SegmentMax", "Maximum"),
    "min": ("math.SegmentMin", "Minimum"),
}


def strided_places(g: Writer, base: Value, axes: Sequence[tuple[Value, Size, Size]]) -> Any:
    """`base` plus each index times its axis's stride."""
    for indices, size, stride in axes:
        indices = g.cast(indices, "int64")
        base = base + g.Select(indices < 0, indices + size, indices) * stride
    return base


def element_places(g: Writer, shape: Shape, indices: Value, axis: int) -> Any:
    """The flat place, in a tensor of this shape, of each element that an index along one axis names."""
    strides = dense_strides(shape)
    base = g.Position(shape=indices.shape, strides=[*strides[:axis], 0, *strides[axis + 1 :]])
    return strided_places(g, base, [(indices, shape[axis], strides[axis])])


def elements(g: Writer, x: Value, indices: Value, axis: int) -> Any:
    return g.Gather(g.reshape(x, [product(x.shape)]), element_places(g, x.shape, indices, axis))


def replaced_rows(g: Writer, x: Value, rank: int, rows: Value, values: Value) -> Any:
    """`x`, whose first `rank` axes count its rows, with new values in the named rows. A negative one is skipped."""
    matrix = g.reshape(values, [product(rows.shape), product(x.shape[rank:])])
    return g.math.SegmentPut(matrix, g.reshape(rows, matrix.shape[:1]), x, count=product(x.shape[:rank]))


def indexed_rows(g: Writer, shape: Shape, indices: Mapping[int, Value], first: int) -> Any:
    """The rows that NumPy's advanced indexing picks, where a row is all that follows the last indexed axis.

    The indices' own axes come after `first` of the other axes.
    """
    leading = shape[: max(indices) + 1]
    strides, others = dense_strides(leading), [axis for axis in range(len(leading)) if axis not in indices]
    places = strided_places(g, g.constant(0), [(it, shape[axis], strides[axis]) for axis, it in indices.items()])
    axes: list[tuple[Size, Size]] = [(shape[axis], strides[axis]) for axis in others]
    axes[first:first] = [(1, 0)] * len(places.shape)
    base = g.Position(shape=[size for size, _ in axes], strides=[stride for _, stride in axes])
    return base + g.reshape(places, [*places.shape, *[1] * (len(others) - first)])


def _segment_means(g: Writer, matrix: Value, rows: Value, updates: Value) -> Any:
    """The old row counts once. An integer mean rounds down; its halves are summed apart, so that none overflows."""

    def sums(old: Any, new: Any) -> Any:
        return old + g.UnsortedSegmentSum(new, rows, num_segments=matrix.shape[0])

    wide = "float64" if matrix.dtype in FLOATS else "uint64" if matrix.dtype == "uint64" else "int64"
    counts = sums(1, g.expand(g.constant(1, wide), [*rows.shape, 1]))
    both = [g.cast(x, wide) for x in (matrix, updates)]
    if wide == "float64":
        return g.cast(sums(*both) / counts, matrix.dtype)
    high, low = sums(*(g.ShiftRight(x, 32) for x in both)), sums(*(g.BitwiseAnd(x, 2**32 - 1) for x in both))
    rest = g.FloorDiv(g.FloorMod(high, counts) * 2**32 + low, counts)
    return g.cast(g.FloorDiv(high, counts) * 2**32 + rest, matrix.dtype)


def scattered(g: Writer, matrix: Value, rows: Value, updates: Value, reduction: str) -> Any:
    """The matrix, with each update combined into the row that it names. With `none`, the last one wins."""
    count, width = matrix.shape
    rows = g.reshape(rows, [product(rows.shape)])
    updates = g.reshape(updates, [rows.shape[0], width])
    if reduction == "none":
        few = g.algebra.at_least(2**31, rows.shape[0])  # vectors of 32-bit numbers are several times as fast
        numbers = g.cast(g.count(rows.shape[0]), "int32" if few else "int64")
        writers = g.math.SegmentMax(g.on_axis(numbers, 0, 2), rows, count=count)
        return g.Select(writers < 0, matrix, g.Gather(updates, g.reshape(writers, [count])))
    if reduction == "mean":
        return _segment_means(g, matrix, rows, updates)
    if reduction not in _REDUCTIONS:
        raise InputError(f"the reduction {reduction!r:.40} is not one of none, mean, {', '.join(_REDUCTIONS)}")
    (scatter, combiner), wide = _REDUCTIONS[reduction], "int64" if matrix.dtype == "bool" else computed_in(matrix.dtype)
    combined = g.op(combiner, g.cast(matrix, wide), g.op(scatter, g.cast(updates, wide), rows, count=count))
    return g.cast(combined, matrix.dtype)
