"""Chooses the tile of a matrix product or convolution, or of an attention."""

from collections.abc import Sequence

from kernelyard.backends.ir.sizes import Size
from kernelyard.backends.loops.kernel import NO_BUFFER, Attending, AttentionGeometry, Geometry
from kernelyard.backends.triton.tiling import LEAST_DOT, Factor, Tiling, ceil_div, guess, power_above, vector

_NARROW_GROUP = 4
# About as many as a large GPU has multiprocessors.
_ENOUGH_PROGRAMS = 128
# Sharing out the depth costs a launch, so it must shorten the loop severalfold.
_LEAST_CHUNK, _LEAST_CHUNKS, _MOST_CHUNKS = 256, 4, 16


def product_tiling(dtype: str, shape: Geometry) -> Tiling:
    """All but what depends on the epilogue."""
    left, right = _factors(dtype, shape)
    if shape.window and shape.batch != 1 and guess(shape.columns) <= _NARROW_GROUP:
        depthwise = shape.columns == shape.left_strides[0] == 1
        left = Factor("columns", vector(dtype, [shape.batch, shape.placing[3]])) if depthwise else Factor("", 1)
        return _grouped(shape)._replace(factors=(left, right._replace(vector=1)))
    tiling = _dot(dtype, shape)
    run = shape.left_strides[0] if shape.window else shape.depth
    return tiling._replace(factors=(left, right), even=isinstance(run, int) and run % tiling.blocks[2] == 0)


def _grouped(shape: Geometry) -> Tiling:
    width = min(max(power_above(shape.batch * shape.columns), 2), 32)
    return Tiling("grouped", (1024 // width, width, 1))


def _dot(dtype: str, shape: Geometry) -> Tiling:
    # float32 is multiplied in full precision, so without tensor cores, and its tiles are held in registers.
    side, deepest = (64, 16) if dtype == "float32" else (128, 64)
    if _tiles(shape, side, side) < _ENOUGH_PROGRAMS:
        side = 64
    most = (side * 2 if guess(shape.columns) <= side // 4 else side, side, deepest)
    height, width, deep = (min(max(power_above(n), LEAST_DOT), top) for n, top in zip(shape[1:4], most, strict=True))
    chunks = 1
    if all(isinstance(size, int) for size in shape[:4]):
        room = min(_ENOUGH_PROGRAMS * 2 // max(_tiles(shape, height, width), 1), guess(shape.depth) // _LEAST_CHUNK)
        chunks = min(power_above(room + 1) // 2, _MOST_CHUNKS) if room >= _LEAST_CHUNKS else 1
    return Tiling("dot", (height, width, deep), warps=8 if height * width >= 128 * 128 else 4, chunks=chunks)


def attention_tiling(dtype: str, how: Attending, shape: AttentionGeometry) -> Tiling:
    """All but what depends on the epilogue. The queries and their sums stay in registers, so wide heads get fewer."""
    features, width = (max(power_above(it), LEAST_DOT) for it in (shape.features, shape.value_features))
    widest, rows = (
        max(features, width),
        guess(shape.queries) * max(guess(shape.heads) // (guess(shape.key_heads) or 1), 1),
    )
    one_row = shape.mask[2:] == (0, 0, 1)
    mask_tile = how.mask != NO_BUFFER and not one_row and how.mask_dtype != "int32"
    if dtype == "float32":
        height, step, warps = (32, 32, 4) if widest <= 64 else (32, 16, 8)
    else:
        height, step, warps = (128, 32 if mask_tile and widest > 64 else 64, 8) if widest <= 128 else (64, 32, 4)
    matrices = guess(shape.batch) * guess(shape.key_heads)
    if height == 128 and (rows <= 64 or matrices * ceil_div(rows, height) < _ENOUGH_PROGRAMS):
        height, warps = 64, 4
    height, step = (min(max(power_above(n), LEAST_DOT), most) for n, most in ((rows, height), (shape.keys, step)))
    seen = min(guess(shape.keys), guess(shape.queries)) if how.causal else guess(shape.keys)
    room = min(_ENOUGH_PROGRAMS * 2 // max(matrices * ceil_div(rows, height), 1), seen // _LEAST_CHUNK)
    chunks = min(power_above(room + 1) // 2, _MOST_CHUNKS) if room >= _LEAST_CHUNKS else 1
    factors = (
        _attended(dtype, shape.query, shape.queries, shape.features),
        _attended(dtype, shape.key, shape.keys, shape.features),
        _attended(dtype, shape.value, shape.keys, shape.value_features),
        _attended(how.mask_dtype, shape.mask, shape.queries, shape.keys),
    )
    if one_row:
        factors = (*factors[:3], factors[3]._replace(dense="row"))
    # Each step in flight takes shared memory for its keys, its values and its part of the mask.
    stages = 2 if widest > 128 or mask_tile else 3
    even = (shape.features, shape.value_features) == (features, width)
    blocks = height, width, step, features
    return Tiling("attention", blocks, factors=factors, warps=warps, stages=stages, even=even, chunks=chunks)


def _attended(dtype: str, placement: Sequence[Size], places: Size, features: Size) -> Factor:
    *starts, down, along = placement
    if along == 1:
        return Factor("features", vector(dtype, [features, down, *starts]))
    return Factor("places", vector(dtype, [places, along, *starts])) if down == 1 else Factor("", 1)


def _tiles(shape: Geometry, height: int, width: int) -> int:
    return guess(shape.batch) * ceil_div(guess(shape.rows), height) * ceil_div(guess(shape.columns), width)


def _factors(dtype: str, shape: Geometry) -> tuple[Factor, Factor]:
    def factor(strides: tuple[Size, Size, Size], names: tuple[str, str], starts: Sequence[Size]) -> Factor:
        for place in (2, 1):
            if strides[place] == 1:
                name = names[place - 1]
                return Factor(name, vector(dtype, [getattr(shape, name), strides[0], strides[3 - place], *starts]))
        return Factor("", 1)

    left = factor(shape.left_strides, ("rows", "depth"), shape.placing[1::2])
    right = factor(shape.right_strides, ("depth", "columns"), shape.placing[2::2])
    if shape.window:
        left = Factor("depth", vector(dtype, [shape.left_strides[0], shape.window[2], shape.placing[3]]))
    if shape.packing:
        return left, Factor("", 1)
    return left, Factor("panel", 1) if shape.panel else right
