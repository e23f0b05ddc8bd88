"""Chooses a nest's tiling from its sizes."""

import math
from collections.abc import Iterator, Sequence

from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.ir.sizes import Size
from kernelyard.backends.loops.kernel import NO_BUFFER, AttentionGeometry, Geometry, Nest, NestBinding
from kernelyard.backends.triton.product_tiles import attention_tiling, product_tiling
from kernelyard.backends.triton.sweeps import scatter_of, sort_of
from kernelyard.backends.triton.tiling import Mode, Tiling, axes_of, ceil_div, guess, power_above, vector

# Elements in a tile.
_PLAIN, _LOOPED, _TRANSPOSED, _WHOLE_COLUMNS, _WHOLE_ROWS = 1024, 2048, 2048, 4096, 8192
_MANY_ACCESSES = 12
_ENOUGH_PROGRAMS = 256
_STEPS_WORTH_A_LAUNCH = 8
# Leaves room for a last tile that overhangs.
_NARROW = 2**31 - 2**16


def choose(nest: Nest, bound: NestBinding) -> Tiling:
    """The tiling for a nest with these numbers."""
    if nest.product and bound.geometry:
        tiling, tiled = product_tiling(nest.product.dtype, bound.geometry), [len(nest.axes) - 1]
    elif nest.product and nest.product.attending and bound.attention:
        tiling = attention_tiling(nest.product.dtype, nest.product.attending, bound.attention)
        tiled = [len(nest.axes) - 1]
    else:
        mode, blocks = (_reducing if "r" in nest.axes else _sequential if "s" in nest.axes else _plain)(nest, bound)
        tiling = Tiling(mode, tuple(blocks), warps=_warps(nest, mode, blocks))
        tiled = [axis for axis, block in enumerate(blocks) if block > 1]
    strides = [placement[1:] for placement in bound.placements]
    firsts: dict[tuple[Size, ...], int] = {}
    layouts = tuple(firsts.setdefault(its, number) for number, its in enumerate(strides))
    # The columns of a grouped convolution start again with each group.
    runs = [bound.geometry.columns] if bound.geometry and tiling.mode == "dot" else []
    vectors = tuple(_access_vector(nest, bound, number, tiled, runs) for number in range(len(nest.accesses)))
    return tiling._replace(wide=_is_wide(bound), layouts=layouts, vectors=vectors)


def _warps(nest: Nest, mode: Mode, blocks: Sequence[int]) -> int:
    return min(max(math.prod(blocks) // 512, 4), 16)


def _snug(size: Size) -> int:
    """The longest block that leaves few lanes idle."""
    block = power_above(size)
    while block > 64 and ceil_div(guess(size), block) * block > 1.15 * guess(size):
        block //= 2
    return block


def _grow(blocks: list[int], orders: Sequence[Sequence[int]], limits: Sequence[int], elements: int) -> None:
    """Each order in turn doubles the first of its axes that is under its limit, until the tile has enough elements."""
    growing = True
    while growing:
        growing = False
        for order in orders:
            axis = next((axis for axis in order if blocks[axis] < limits[axis]), None)
            if axis is not None and math.prod(blocks) < elements:
                blocks[axis] *= 2
                growing = True


def _crosswise(nest: Nest, bound: NestBinding) -> list[int]:
    """The axes in the memory order of a transposed access, innermost first; empty if there is none."""
    for access, (_, *strides) in zip(nest.accesses, bound.placements, strict=True):
        if access.buffer != NO_BUFFER and access.steps[-1] == "n" and "1" in access.steps:
            moving = [axis for axis, stride in enumerate(strides) if stride != 0]
            return sorted(moving, key=lambda axis: guess(strides[axis]))
    return []


def _plain(nest: Nest, bound: NestBinding) -> tuple[Mode, list[int]]:
    blocks, inward = [1] * len(nest.axes), range(len(nest.axes))[::-1]
    limits, crosswise = [_snug(size) for size in bound.sizes], _crosswise(nest, bound)
    elements = _TRANSPOSED if crosswise else _PLAIN
    if len(nest.accesses) > _MANY_ACCESSES:
        elements //= 2
    elif all(ITEMSIZE[access.dtype] <= 2 for access in nest.accesses):
        elements *= 2
    # Several rows to a tile share what is broadcast down them.
    _grow(blocks, [inward, crosswise], [min(limit, 256) for limit in limits], elements)
    _grow(blocks, [inward], limits, elements)
    # A small nest gets a full tile all the same, and so shares its kernel with larger ones.
    blocks[0] *= elements // math.prod(blocks)
    return "whole", blocks


def _sequential(nest: Nest, bound: NestBinding) -> tuple[Mode, list[int]]:
    kept, inner = axes_of(nest, "k")[::-1], nest.axes.rindex("s")
    blocks, limits = [1] * len(nest.axes), [_snug(size) for size in bound.sizes]
    if sort_of(nest):
        return "sequence", blocks
    if scatter_of(nest):
        blocks[-1] = min(max(limits[-1], 2), 512)
        return "sequence", blocks
    blocks[inner] = 2
    _grow(blocks, [kept[:1]], limits, 1 if _crosswise(nest, bound) else 64)
    _grow(blocks, [[inner, *kept]], limits, _PLAIN)
    return "sequence", blocks


def _reducing(nest: Nest, bound: NestBinding) -> tuple[Mode, list[int]]:
    kept, reduced = axes_of(nest, "k")[::-1], axes_of(nest, "r")[::-1]
    blocks, limits = [1] * len(nest.axes), [_snug(size) for size in bound.sizes]
    dense = [axis for axis in (len(nest.axes) - 1, *_crosswise(nest, bound)[:1]) if axis in kept]
    _grow(blocks, [[axis] for axis in dense], limits, 64)
    static = all(isinstance(bound.sizes[axis], int) for axis in reduced)
    covering = {axis: max(power_above(bound.sizes[axis]), 2) for axis in reduced}
    if static and math.prod([*blocks, *covering.values()]) <= (_WHOLE_COLUMNS if dense else _WHOLE_ROWS):
        blocks = [covering.get(axis, block) for axis, block in enumerate(blocks)]
        _grow(blocks, [kept], limits, _PLAIN)
        return "whole", blocks
    blocks[reduced[0]] = 2
    # Rows of unknown length may be short, so a tile takes several.
    _grow(blocks, [reduced], limits, _LOOPED if static or dense else _LOOPED // 4)
    _grow(blocks, [[*kept, *reduced]], limits, _LOOPED)
    programs, steps = (
        math.prod(ceil_div(guess(bound.sizes[axis]), blocks[axis]) for axis in axes) for axes in (kept, reduced)
    )
    few = programs < _ENOUGH_PROGRAMS and (steps >= _STEPS_WORTH_A_LAUNCH or not static)
    return "split" if few else "loop", blocks


def _access_vector(nest: Nest, bound: NestBinding, number: int, tiled: Sequence[int], runs: Sequence[Size]) -> int:
    access, (offset, *strides) = nest.accesses[number], bound.placements[number]
    dense = access.steps.rfind("1")
    if access.buffer == NO_BUFFER or dense not in tiled:
        return 1
    del strides[dense]
    jumps = [bound.scalars[scalar] for scalar in gather_strides(nest, number)]
    return vector(access.dtype, [offset, bound.sizes[dense], *strides, *jumps, *runs])


def gather_strides(nest: Nest, access: int) -> list[int]:
    """The scalars by which indices move an access."""
    gathers = [value for value in nest.values if value.op == "gather" and value.source == access]
    return [nest.values[value.operands[2]].source for value in gathers]


def _factor_reaches(shape: Geometry) -> Iterator[Size]:
    """A bound on the positions in each operand, which may be a view of something far larger."""
    inner, *starts = shape.placing
    sides = ((shape.left_strides, (shape.rows, shape.depth)), (shape.right_strides, (shape.depth, shape.columns)))
    for (strides, sizes), outer, offset in zip(sides, starts, starts[2:], strict=False):
        terms = [offset, outer * shape.batch, *(n * step for n, step in zip((inner, *sizes), strides, strict=True))]
        yield sum(map(guess, terms)) if all(isinstance(term, int) for term in terms) else max(terms, key=_is_dynamic)


def _attention_reaches(shape: AttentionGeometry) -> Iterator[Size]:
    """The same for an attention."""
    yield from shape[:7]
    for (offset, *strides), heads, places, features in (
        (shape.query, shape.heads, shape.queries, shape.features),
        (shape.key, shape.key_heads, shape.keys, shape.features),
        (shape.value, shape.key_heads, shape.keys, shape.value_features),
        (shape.mask, shape.heads, shape.queries, shape.keys),
    ):
        terms = [offset, *(n * step for n, step in zip((shape.batch, heads, places, features), strides, strict=True))]
        yield sum(map(guess, terms)) if all(isinstance(term, int) for term in terms) else max(terms, key=_is_dynamic)


def _is_dynamic(size: Size) -> bool:
    return not isinstance(size, int)


def _is_wide(bound: NestBinding) -> bool:
    reaches = [math.prod(bound.sizes)]
    for offset, *strides in bound.placements:
        reaches += [offset, *(size * stride for size, stride in zip(bound.sizes, strides, strict=True))]
    if bound.attention:
        reaches += _attention_reaches(bound.attention)
    if shape := bound.geometry:
        reaches += [shape.batch * shape.depth * side for side in (shape.rows, shape.columns)]
        reaches += _factor_reaches(shape)
        if shape.window:
            height, width, channels, *others = shape.window
            if not all(isinstance(size, int) for size in (shape.rows, *shape.window)):
                return True
            images = guess(shape.rows) // max(guess(others[0] * others[1]), 1)
            reaches += [images * height * width * channels, *others]
    if not all(isinstance(reach, int) for reach in reaches):
        return True
    spans = [
        guess(offset) + sum((guess(n) - 1) * guess(stride) for n, stride in zip(bound.sizes, strides, strict=True))
        for offset, *strides in bound.placements
    ]
    return max(*map(guess, reaches), *spans, 0) >= _NARROW
