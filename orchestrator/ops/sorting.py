"""Sorting, and what is built on it. NaN counts as the largest number, and equal elements keep their order."""

from typing import Any

import numpy as np

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import FLOATS, ITEMSIZE, REALS
from kernelyard.backends.ir.graph import Tensor
from kernelyard.backends.ir.places import top_shape
from kernelyard.backends.ir.sizes import Size, product
from kernelyard.orchestrator.ops.call import Call, axis_of
from kernelyard.orchestrator.ops.control import Trip, Values, scan, true_places
from kernelyard.orchestrator.ops.expanders import OneSize, composite, expander
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.lookups import elements
from kernelyard.orchestrator.ops.slicing import Cut, cut
from kernelyard.orchestrator.ops.table import OPS, STRUCTURED, OpDefinition

_MOST_SEARCHES = 8
"""So few elements are found sooner by searching for each."""
_LEAST_RANKED = 48
"""In shorter rows, that is so even on a target that has a routine for ranking."""


def _sort_keys(call: Call) -> Tensor:
    call.expect(1)
    return call.emit("SortKeys", call.tensor(0), count=call.size(call.attribute("count", Any)))


def _true_places(call: Call) -> Tensor:
    call.expect(1)
    return call.emit("TruePlaces", call.tensor(0), count=call.size(call.attribute("count", Any)))


OPS["math.SortKeys"] = OpDefinition(_sort_keys, STRUCTURED)
OPS["math.TruePlaces"] = OpDefinition(_true_places, STRUCTURED)


def ordinals(g: Writer, x: Value) -> Any:
    """Unsigned integers of 32 or 64 bits that are in the same order as the elements. Zeros are equal, and NaNs."""
    bits = max(8 * ITEMSIZE[x.dtype], 32)
    signed, unsigned, top = f"int{bits}", f"uint{bits}", 2 ** (bits - 1)
    if x.dtype not in FLOATS:
        return g.cast(x, unsigned) + top * x.dtype.startswith("int")
    stored = g.math.BitCast(g.widened(x), dtype=signed)
    magnitude = g.BitwiseAnd(stored, top - 1)
    return g.cast(g.Select(x != x, top - 1, g.Select(stored < 0, -magnitude, magnitude)), unsigned) + top


def argsort(g: Writer, keys: Value, count: Size) -> Any:
    """The places of the `count` least ordinals in each row of a matrix."""
    length = keys.shape[1]
    if keys.dtype == "uint64":
        by_low = argsort(g, g.cast(keys, "uint32"), length)
        highs = elements(g, g.cast(g.ShiftRight(keys, 32), "uint32"), by_low, 1)
        return elements(g, by_low, argsort(g, highs, count), 1)
    # Each key carries its place in its low half, which also makes the sort stable.
    packed = g.ShiftLeft(g.cast(keys, "uint64"), 32) + g.cast(g.count(length), "uint64")
    least = cut(g, g.math.SortKeys(packed, count=count), {1: Cut(0, count)})
    return g.cast(g.BitwiseAnd(least, 2**32 - 1), "int64")


def _ranks(g: Writer, x: Value, descending: bool) -> Any:
    keys = ordinals(g, x)
    return g.Sub(np.iinfo(keys.dtype).max, keys) if descending else keys


def _searched(g: Writer, keys: Value, axis: int, count: int) -> Any:
    """Each search is among the keys that come after the last one found, by value and then by place."""
    length = keys.shape[axis]
    # Vectors of 32-bit numbers are several times as fast.
    dtype = "int32" if isinstance(length, int) and length < 2**31 else "int64"
    places = g.on_axis(g.cast(g.count(length), dtype), axis, len(keys.shape))
    free, found = g.expand(g.constant(True), keys.shape), []
    for _ in range(count):
        least = g.ReduceMin(g.Select(free, keys, np.iinfo(keys.dtype).max), axis=axis, keep_dims=True)
        ties = keys == least
        first = g.ReduceMin(g.Select(g.LogicalAnd(free, ties), places, np.iinfo(dtype).max), axis=axis, keep_dims=True)
        free = g.LogicalOr(keys > least, g.LogicalAnd(ties, places > first))
        found.append(g.cast(first, "int64"))
    return g.Concat(*found, axis=axis)


@composite("math.TopPlaces", widen=False)
def top_places(g: Writer, x: Value, *, count: OneSize, descending: bool = False) -> Any:
    """The places of the `count` least or greatest elements in each row of a matrix, in order."""
    if x.dtype not in REALS | {"bool"}:
        raise InputError(f"it does not take {x.dtype}")
    top_shape(x.shape, count, descending)
    if isinstance(count, int) and 0 < count <= _MOST_SEARCHES and x.dtype in REALS:
        return _searched(g, _ranks(g, x, descending), 1, count)
    return argsort(g, _ranks(g, x, descending), count)


@expander("math.Sort", level=STRUCTURED, widen=False)
def sort(g: Writer, x: Value, *, axis: int = -1, descending: bool = False, count: OneSize = None) -> Any:
    """The first `count` elements in sorted order, or all of them, and their places."""
    if x.dtype not in REALS | {"bool"}:
        raise InputError(f"it does not take {x.dtype}")
    axis = axis_of(axis, len(x.shape))
    count = x.shape[axis] if count is None else count
    if isinstance(count, int) and not 0 <= count <= g.algebra.bounds(x.shape[axis])[1]:
        raise InputError(f"it cannot take {count} of {x.shape[axis]} elements")
    # If a dynamic axis is too short, this is refused once the sizes are known.
    x = g.reshape(x, [*x.shape[:axis], g.algebra.maximum(x.shape[axis], count), *x.shape[axis + 1 :]])
    length, is_last = x.shape[axis], product(x.shape[axis + 1 :]) == 1
    is_ranked = is_last and count != 1 and not (isinstance(length, int) and length < _LEAST_RANKED)
    if isinstance(count, int) and 0 < count <= _MOST_SEARCHES and x.dtype in REALS and not is_ranked:
        places = _searched(g, _ranks(g, x, descending), axis, count)
    else:
        others = [other for other in range(len(x.shape)) if other != axis]
        keys = g.transpose(g.widened(x), [*others, axis])
        rows = g.math.TopPlaces(g.reshape(keys, [product(keys.shape[:-1]), length]), count=count, descending=descending)
        back = [*range(axis), len(others), *range(axis, len(others))]
        places = g.transpose(g.reshape(rows, [*keys.shape[:-1], count]), back)
    return elements(g, x, places, axis), places


def _row_order(g: Writer, keys: Value) -> Any:
    """The places of a matrix's columns, sorted as words are: by one stable sort for each row, the last first."""
    depth, length = keys.shape

    def by_row(state: Values, rows: Values) -> Trip:
        shuffled = g.reshape(g.Gather(rows[0], state[0]), [1, length])
        return [g.Gather(state[0], g.reshape(argsort(g, shuffled, length), [length]))], []

    return scan(g, by_row, [g.count(length)], [keys], reverse=True)[0][0] if depth != 0 else g.count(length)


@expander("math.Unique", level=STRUCTURED, widen=False)
def unique(g: Writer, x: Value, *, axis: int = 0, ordered: bool = True) -> Any:
    """The different slices along an axis; where each first is; which one each slice is; and how often each comes."""
    axis = axis_of(axis, len(x.shape))
    others, length = [other for other in range(len(x.shape)) if other != axis], x.shape[axis]
    keys = g.transpose(ordinals(g, x), [*others, axis])
    order = _row_order(g, keys := g.reshape(keys, [product(keys.shape[:-1]), length]))
    places = g.count(length)
    differs = g.Gather(keys, order, axis=1) != g.Gather(keys, g.Gather(order, places - 1), axis=1)
    leads = g.LogicalOr(g.ReduceAny(differs, axis=0), places == 0)
    firsts = g.Gather(order, true_places(g, leads))
    [count], groups = firsts.shape, g.CumSum(g.cast(leads, "int64")) - 1
    if not ordered:
        firsts, by_place = g.math.Sort(g.cast(firsts, "uint32"))
        groups = g.Gather(g.UnsortedSegmentSum(g.count(count), by_place, num_segments=count), groups)
        firsts = g.cast(firsts, "int64")
    counts = g.UnsortedSegmentSum(g.expand(g.constant(1, "int64"), [length]), groups, num_segments=count)
    return g.Gather(x, firsts, axis=axis), firsts, g.UnsortedSegmentSum(groups, order, num_segments=length), counts
