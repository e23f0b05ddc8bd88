"""The primitives whose results are places: their shape rules, and their meanings in NumPy."""

import numpy as np

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.ir.sizes import Shape, Size, may_equal

LONGEST = 2**32
"""Of the rows that are ranked."""


def _within(count: Size, length: Size) -> None:
    if isinstance(length, int) and length > LONGEST:
        raise InputError(f"rows of {length} are past a sort's limit of 2^32")
    if isinstance(count, int) and (count < 0 or (isinstance(length, int) and count > length)):
        raise InputError(f"it cannot take {count} of {length} elements")


def top_shape(x: Shape, count: Size, descending: bool) -> Shape:
    if len(x) != 2:
        raise InputError(f"shape {list(x)} is not a matrix")
    _within(count, x[1])
    return x[0], count


def top(x: Array, count: int, descending: bool) -> Array:
    """Of each row's `count` least or greatest elements, in order. NaN is greatest, and equals keep their order."""
    order = np.lexsort((-x, ~np.isnan(x))) if descending else np.argsort(x, kind="stable")
    return order[:, :count]


def true_shape(mask: Shape, count: Size) -> Shape:
    if len(mask) != 1:
        raise InputError(f"shape {list(mask)} is not a vector")
    return (count,)


def true(mask: Array, count: int) -> Array:
    """Of the first `count` elements that are set, and then -1."""
    found = np.flatnonzero(mask)[:count]
    return np.pad(found, (0, count - len(found)), constant_values=-1)


def suppression_shape(scores: Shape, boxes: Shape, limits: Shape, count: Size, thresholded: bool) -> Shape:
    if len(scores) != 3 or len(boxes) != 3 or not all(map(may_equal, boxes, (scores[0], scores[2], 4))):
        raise InputError(f"shapes {list(boxes)} and {list(scores)} are not those of boxes and their scores")
    if limits != (2,):
        raise InputError(f"its limits are two numbers, not of shape {list(limits)}")
    _within(count, scores[2])
    return scores[0] * scores[1], count


def suppression(scores: Array, boxes: Array, limits: Array, count: int, thresholded: bool) -> Array:
    """For each class of each image, the first `count` boxes that are kept, and then -1. It works in float32.

    The limits are the greatest overlap with a better box, and the score to exceed if it is `thresholded`.
    """
    boxes, (overlap, threshold) = boxes.astype("float32"), limits.astype("float32")
    starts, ends = np.minimum(boxes[..., :2], boxes[..., 2:]), np.maximum(boxes[..., :2], boxes[..., 2:])
    areas = (ends - starts).prod(-1)
    kept = np.full((*scores.shape[:2], count), -1)
    for image, kind in np.ndindex(scores.shape[:2]):
        row, start, end, area = scores[image, kind].astype("float32"), starts[image], ends[image], areas[image]
        [left] = top(row[None], len(row), descending=True)
        left = left[row[left] > threshold] if thresholded else left
        for place in range(count):
            if not len(left):
                break
            kept[image, kind, place], best, left = left[0], left[0], left[1:]
            shared = np.maximum(np.minimum(end[best], end[left]) - np.maximum(start[best], start[left]), 0).prod(-1)
            left = left[~(shared / (area[best] + area[left] - shared) > overlap)]
    return kept.reshape(scores.shape[0] * scores.shape[1], count)
