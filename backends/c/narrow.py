"""Other forms for a nest whose last axis is shorter than a vector. The kernel's variant says which it takes."""

import json
import math

from kernelyard.backends.ir.sizes import Shape
from kernelyard.backends.loops.kernel import Binding, Kernel, Nest

LABEL = "narrow "
_LONG = (64, 16)
# With so few points in each item of a batch, vectors across the batch lose little even if it has only two.
_MOST_POINTS_IN_ITEM = 32


def variant(kernel: Kernel, binding: Binding, lanes: int) -> str:
    """Empty, unless some nest is narrow."""
    axes = [_vector_axis(nest, bound.sizes, lanes) for nest, bound in zip(kernel.nests, binding.nests, strict=True)]
    return "" if all(axis is None for axis in axes) else LABEL + json.dumps(axes)


def widened(kernel: Kernel) -> list[tuple[Nest, int]]:
    """Each nest as it is compiled, and how many places one of its axes has moved to become the last."""
    if kernel.basic or not kernel.variant.startswith(LABEL):
        return [(nest, 0) for nest in kernel.nests]
    axes = json.loads(kernel.variant.removeprefix(LABEL))
    return [_widened(nest, axis) for nest, axis in zip(kernel.nests, axes, strict=True)]


def _vector_axis(nest: Nest, sizes: Shape, lanes: int) -> int | None:
    """A reduction takes a longer axis for its vectors. A map keeps its last, and is flattened."""
    last, width = len(sizes) - 1, sizes[-1]
    if not last or nest.product or "s" in nest.axes or not isinstance(width, int) or width >= lanes:
        return None
    if nest.axes[-1] == "k" and 2 * width > lanes:
        return None
    steps = {op: [nest.accesses[it.source].steps for it in nest.values if it.op == op] for op in ("load", "gather")}
    if "r" not in nest.axes:
        plain = not any(value.op in ("gather", "position") for value in nest.values)
        return last if plain and any(map(_is_read_by_row, steps["load"])) else None
    if nest.axes[-1] == "k" and any(it[-1] == "1" for it in steps["gather"]):
        return None
    return _long_axis(sizes)


def _long_axis(sizes: Shape) -> int | None:
    """The innermost that is long, or else fairly so. A dynamic one counts, unless it is a batch of large items."""
    first, *inner, _ = sizes
    item = math.prod(size for size in sizes[1:] if isinstance(size, int))
    for least in _LONG:
        if long := [axis for axis, size in enumerate(inner, 1) if not isinstance(size, int) or size >= least]:
            return long[-1]
        if item <= _MOST_POINTS_IN_ITEM or (isinstance(first, int) and first >= least):
            return 0
    return None


def _is_read_by_row(steps: str) -> bool:
    return steps[-1] == "0" and set(steps) != {"0"}


def _widened(nest: Nest, axis: int | None) -> tuple[Nest, int]:
    if axis is None:
        return nest, 0
    if places := len(nest.axes) - 1 - axis:
        accesses = [it._replace(steps=_to_end(it.steps, axis)) for it in nest.accesses]
        return nest._replace(axes=_to_end(nest.axes, axis), accesses=tuple(accesses)), places
    # What was one value for each row becomes a column that the runtime stages, so rows can be joined.
    accesses = [it._replace(steps=it.steps[:-1] + "n") if _is_read_by_row(it.steps) else it for it in nest.accesses]
    return nest._replace(accesses=tuple(accesses)), 0


def _to_end(letters: str, axis: int) -> str:
    return letters[:axis] + letters[axis + 1 :] + letters[axis]
