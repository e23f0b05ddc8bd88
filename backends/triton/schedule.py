"""Chooses a nest's tiling from its sizes. A guess at a dynamic size steers the choice, but is never relied on."""

import math
from collections.abc import Iterator, Sequence

from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.ir.sizes import Size
from kernelyard.backends.loops.kernel import NO_BUFFER, Geometry, Nest, NestBinding
from kernelyard.backends.triton.sweeps import scatter_of
from kernelyard.backends.triton.tiling import LEAST_DOT, Factor, Mode, Tiling, axes_of, ceil_div

# Elements in a tile.
_PLAIN, _LOOPED, _TRANSPOSED, _WHOLE_COLUMNS, _WHOLE_ROWS = 1024, 2048, 2048, 4096, 8192
_MANY_ACCESSES = 12
_ENOUGH_PROGRAMS = 256
_STEPS_WORTH_A_LAUNCH = 8
_GUESS = 1024
# Leaves room for a last tile that overhangs.
_NARROW = 2**31 - 2**16


def choose(nest: Nest, bound: NestBinding) -> Tiling:
    """The tiling for a nest with these numbers."""
    factors: tuple[Factor, ...] = ()
    mode: Mode
    if nest.product and bound.geometry:
        mode, blocks = "dot", _dot_blocks(nest.product.dtype, bound.geometry)
        factors = _factors(nest.product.dtype, bound.geometry)
        tiled = [len(nest.axes) - 1]
    else:
        mode, blocks = (_reducing if "r" in nest.axes else _sequential if "s" in nest.axes else _plain)(nest, bound)
        tiled = [axis for axis, block in enumerate(blocks) if block > 1]
    strides = [placement[1:] for placement in bound.placements]
    firsts: dict[tuple[Size, ...], int] = {}
    layouts = tuple(firsts.setdefault(its, number) for number, its in enumerate(strides))
    vectors = tuple(_access_vector(nest, bound, number, tiled) for number in range(len(nest.accesses)))
    return Tiling(mode, tuple(blocks), _is_wide(bound), layouts, vectors, factors)


def _guess(size: Size) -> int:
    return abs(size) if isinstance(size, int) else abs(size.coefficient) * _GUESS


def _power_above(size: Size) -> int:
    return 1 << max(_guess(size) - 1, 0).bit_length()


def _snug(size: Size) -> int:
    """The longest block that leaves few lanes idle."""
    block = _power_above(size)
    while block > 64 and ceil_div(_guess(size), block) * block > 1.15 * _guess(size):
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
            return sorted(moving, key=lambda axis: _guess(strides[axis]))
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
    covering = {axis: max(_power_above(bound.sizes[axis]), 2) for axis in reduced}
    if static and math.prod([*blocks, *covering.values()]) <= (_WHOLE_COLUMNS if dense else _WHOLE_ROWS):
        blocks = [covering.get(axis, block) for axis, block in enumerate(blocks)]
        _grow(blocks, [kept], limits, _PLAIN)
        return "whole", blocks
    blocks[reduced[0]] = 2
    # Rows of unknown length may be short, so a tile takes several.
    _grow(blocks, [reduced], limits, _LOOPED if static or dense else _LOOPED // 4)
    _grow(blocks, [[*kept, *reduced]], limits, _LOOPED)
    programs, steps = (
        math.prod(ceil_div(_guess(bound.sizes[axis]), blocks[axis]) for axis in axes) for axes in (kept, reduced)
    )
    few = programs < _ENOUGH_PROGRAMS and (steps >= _STEPS_WORTH_A_LAUNCH or not static)
    return "split" if few else "loop", blocks


def _dot_blocks(dtype: str, geometry: Geometry) -> list[int]:
    # float32 is multiplied in full precision, so without tensor cores, and its tiles are held in registers.
    side, deepest = (128, 64) if dtype == "float16" else (64, 16)
    sizes = (geometry.rows, geometry.columns)
    if _guess(geometry.batch) * math.prod(ceil_div(_guess(size), side) for size in sizes) < _ENOUGH_PROGRAMS // 2:
        side = 64
    most = (side * 2 if _guess(geometry.columns) <= side // 4 else side, side, deepest)
    return [min(max(_power_above(n), LEAST_DOT), top) for n, top in zip((*sizes, geometry.depth), most, strict=True)]


def _vector(dtype: str, multiples: Sequence[Size]) -> int:
    """How many elements one instruction can move, if each of these numbers must be a multiple of that."""
    most = min(16 // ITEMSIZE[dtype], 8)
    common = math.gcd(most, *(size if isinstance(size, int) else size.coefficient for size in multiples))
    return common if common >= min(most, 4) else 1


def _access_vector(nest: Nest, bound: NestBinding, number: int, tiled: Sequence[int]) -> int:
    access, (offset, *strides) = nest.accesses[number], bound.placements[number]
    dense = access.steps.rfind("1")
    if access.buffer == NO_BUFFER or dense not in tiled:
        return 1
    del strides[dense]
    jumps = [bound.scalars[scalar] for scalar in gather_strides(nest, number)]
    # The columns of a grouped convolution start again with each group.
    groups = [bound.geometry.columns] if bound.geometry else []
    return _vector(access.dtype, [offset, bound.sizes[dense], *strides, *jumps, *groups])


def gather_strides(nest: Nest, access: int) -> list[int]:
    """The scalars by which indices move an access."""
    gathers = [value for value in nest.values if value.op == "gather" and value.source == access]
    return [nest.values[value.operands[2]].source for value in gathers]


def _factors(dtype: str, geometry: Geometry) -> tuple[Factor, Factor]:
    def factor(strides: tuple[Size, Size, Size], names: tuple[str, str], starts: Sequence[Size]) -> Factor:
        for place in (2, 1):
            if strides[place] == 1:
                name = names[place - 1]
                return Factor(name, _vector(dtype, [getattr(geometry, name), strides[0], strides[3 - place], *starts]))
        return Factor("", 1)

    left = factor(geometry.left_strides, ("rows", "depth"), geometry.placing[1::2])
    right = factor(geometry.right_strides, ("depth", "columns"), geometry.placing[2::2])
    if geometry.window:
        left = Factor("depth", _vector(dtype, [geometry.left_strides[0], geometry.window[2], geometry.placing[3]]))
    return left, Factor("panel", 1) if geometry.panel else right


def _factor_reaches(shape: Geometry) -> Iterator[Size]:
    """A bound on the positions in each operand, which may be a view of something far larger."""
    inner, *starts = shape.placing
    sides = ((shape.left_strides, (shape.rows, shape.depth)), (shape.right_strides, (shape.depth, shape.columns)))
    for (strides, sizes), outer, offset in zip(sides, starts, starts[2:], strict=False):
        terms = [offset, outer * shape.batch, *(n * step for n, step in zip((inner, *sizes), strides, strict=True))]
        yield sum(map(_guess, terms)) if all(isinstance(term, int) for term in terms) else max(terms, key=_is_dynamic)


def _is_dynamic(size: Size) -> bool:
    return not isinstance(size, int)


def _is_wide(bound: NestBinding) -> bool:
    reaches = [math.prod(bound.sizes)]
    for offset, *strides in bound.placements:
        reaches += [offset, *(size * stride for size, stride in zip(bound.sizes, strides, strict=True))]
    if shape := bound.geometry:
        reaches += [shape.batch * shape.depth * side for side in (shape.rows, shape.columns)]
        reaches += _factor_reaches(shape)
        if shape.window:
            height, width, channels, *others = shape.window
            if not all(isinstance(size, int) for size in (shape.rows, *shape.window)):
                return True
            images = _guess(shape.rows) // max(_guess(others[0] * others[1]), 1)
            reaches += [images * height * width * channels, *others]
    if not all(isinstance(reach, int) for reach in reaches):
        return True
    spans = [
        _guess(offset) + sum((_guess(n) - 1) * _guess(stride) for n, stride in zip(bound.sizes, strides, strict=True))
        for offset, *strides in bound.placements
    ]
    return max(*map(_guess, reaches), *spans, 0) >= _NARROW
