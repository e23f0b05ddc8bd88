"""What a nest's code may be passed: each parameter's type, what divides it, and its value for given sizes."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.ir.sizes import Size, resolve
from kernelyard.backends.loops.kernel import NO_BUFFER, Geometry, Nest, NestBinding, Product, combiner
from kernelyard.backends.triton.schedule import gather_strides
from kernelyard.backends.triton.spellings import PASSED_AS
from kernelyard.backends.triton.sweeps import shares_segments, sweeps
from kernelyard.backends.triton.tiling import Tiling, axes_of, ceil_div

ALIGNMENT = 16
"""The code may take every buffer's address for a multiple of this."""
SCRATCH = -1
"""Stands for the memory that holds partial results, where a buffer's number is expected."""

# These are fixed, not taken from the GPU at hand, so that a sum is added up in the same order everywhere.
_SPLIT_PROGRAMS, _MOST_PARTIALS = 1024, 16384
# Each owner of a scatter's segments reads every index, so there are no more than fill a GPU.
_OWNERS = 128

_GEOMETRY = (
    *("batch", "rows", "columns", "depth", "left_batch", "left_rows", "left_depth"),
    *("right_batch", "right_depth", "right_columns", "panel"),
    *("inner", "left_outer", "right_outer", "left_offset", "right_offset"),
)
_WINDOW = (
    *("height", "width", "channels", "result_height", "result_width", "window_height", "window_width"),
    *("stride_y", "stride_x", "dilation_y", "dilation_x", "top", "margin"),
)
_PACKING = ("block", "scale_block", "scale_column", "zero_block", "zero_column")

_ATTENDED = {
    "query": ("queries", "features"),
    "key": ("keys", "features"),
    "value": ("keys", "value_width"),
    "masks": ("queries", "keys"),
}
"""An attention's operands, and their sizes along `places` and `features`."""
_PLACING = ("offset", "batch", "heads", "places", "features")
_ATTENTION = (
    *("batch", "heads", "groups", "queries", "keys", "features", "value_width"),
    *(f"{side}_{part}" for side in _ATTENDED for part in _PLACING),
)
_ATTENTION_FLOATS = ("scale", "softcap", "fill")


class Parameter(NamedTuple):
    """A Triton type, and a power of two that divides every value, or for a pointer every address."""

    type: str
    divisor: int = 1


class Address(NamedTuple):
    """So many bytes into a buffer."""

    buffer: int
    offset: int


class Arguments(NamedTuple):
    """A nest's parameters by name, the programs in each of its stages, and where its scratch ends."""

    values: dict[str, int | Address]
    programs: list[int]
    scratch_end: int


def declared(nest: Nest, tiling: Tiling) -> dict[str, Parameter]:
    """Every parameter that the nest's code can name."""
    types: dict[str, str] = {}
    divisors: dict[str, int] = {}

    def promise(names: list[str], divisor: int) -> None:
        divisors.update({name: max(divisor, divisors.get(name, 1)) for name in names})

    axes, numbers = range(len(nest.axes)), ["programs", "steps", "chunks"]
    for number, (buffer, dtype, steps) in enumerate(nest.accesses):
        strides, vector = [f"s{tiling.layouts[number]}_{axis}" for axis in axes], tiling.vectors[number]
        numbers += strides
        if buffer == NO_BUFFER:
            numbers.append(f"p{number}")
            continue
        types[f"p{number}"] = f"*{PASSED_AS[dtype]}"
        promise([f"p{number}"], vector * ITEMSIZE[dtype])
        jumps = [f"c{scalar}" for scalar in gather_strides(nest, number)]
        bound = [stride for stride, step in zip(strides, steps, strict=True) if step == "n"]
        promise([f"n{steps.rfind('1')}", "columns", *bound, *jumps], vector)
    for number, value in enumerate(nest.values):
        if value.op == "scalar":
            types[f"c{value.source}"] = PASSED_AS[value.dtype]
        elif combiner(value.op) and tiling.mode == "split":
            types[f"partials{number}"] = f"*{PASSED_AS[value.dtype]}"
            promise([f"partials{number}"], ALIGNMENT)
    numbers += [f"{name}{axis}" for name in ("n", "tiles") for axis in axes]
    if (product := nest.product) and product.attending:
        numbers += [*_ATTENTION, "rows", "all_rows", "row_tiles"]
        types |= dict.fromkeys(_ATTENTION_FLOATS, "fp32") | dict.fromkeys(("partials", "sums"), "*fp32")
        types |= dict.fromkeys(_ATTENDED, _operand_type(product)) | {
            "masks": f"*{PASSED_AS[product.attending.mask_dtype]}"
        }
        promise([*_ATTENDED, "partials", "sums"], ALIGNMENT)
        for (side, (places, features)), (dense, vector) in zip(_ATTENDED.items(), tiling.factors, strict=True):
            size, axis = (places, dense) if dense == "places" else (features, "features")
            promise([size, *(f"{side}_{part}" for part in _PLACING if part != axis)], vector)
    elif product:
        numbers += [*_GEOMETRY, *_WINDOW, "row_tiles", "column_tiles"]
        sides = {"left": ("batch", "rows", "depth"), "right": ("batch", "depth", "columns")}
        for (side, sizes), (dense, vector) in zip(sides.items(), tiling.factors, strict=True):
            types[side] = _operand_type(product)
            promise([side], ALIGNMENT)
            promise([dense, *(f"{side}_{size}" for size in (*sizes, "outer", "offset") if size != dense)], vector)
        if code := product.encoding:
            numbers += _PACKING
            types |= {"right": "*u8", "scales": "*fp32", "zeros": "*u8" if code.zero_form == "packed" else "*fp32"}
        promise(["channels"], tiling.factors[0].vector)
        if tiling.mode == "grouped":  # its vectors run across the groups
            divisors = {name: it for name, it in divisors.items() if name not in _GEOMETRY or name == "left_offset"}
        types["partials"] = "*fp32"
        promise(["partials"], ALIGNMENT)
    types |= dict.fromkeys(numbers, "i64" if tiling.wide else "i32")
    return {name: Parameter(its, divisors.get(name, 1)) for name, its in types.items()}


def _operand_type(product: Product) -> str:
    return "*bf16" if product.dtype == "bfloat16" else f"*{PASSED_AS[product.dtype]}"


def bind(nest: Nest, tiling: Tiling, bound: NestBinding, dimensions: Mapping[str, int], scratch: int) -> Arguments:
    """The arguments for one set of sizes. Partial results go `scratch` bytes into the scratch memory."""

    def known(sizes: tuple[Size, ...]) -> list[int]:
        return [resolve(size, dimensions) for size in sizes]

    sizes = known(bound.sizes)
    values: dict[str, int | Address] = {f"n{axis}": size for axis, size in enumerate(sizes)}
    values |= {f"c{number}": bits for number, bits in enumerate(known(bound.scalars))}
    for number, (access, placement) in enumerate(zip(nest.accesses, bound.placements, strict=True)):
        offset, *strides = known(placement)
        at = offset if access.buffer == NO_BUFFER else Address(access.buffer, offset * ITEMSIZE[access.dtype])
        values |= {f"p{number}": at, **{f"s{number}_{axis}": stride for axis, stride in enumerate(strides)}}
    if nest.product and bound.geometry:
        shape = dict(zip((*_GEOMETRY, *_WINDOW), known(_flattened(bound.geometry)), strict=False))
        values |= {**shape, "left": Address(nest.product.left, 0), "right": Address(nest.product.right, 0)}
        if code := nest.product.encoding:
            values |= dict(zip(_PACKING, known(bound.geometry.packing), strict=True))
            values |= {"scales": Address(code.scales, 0), "zeros": Address(code.zeros, 0)}
        return _with_tiles(values, tiling, shape["batch"], shape["rows"], shape["columns"], scratch)
    if nest.product and bound.attention:
        numbers = NestBinding((), (), (), None, bound.attention).numbers(dimensions)
        shape = dict(zip((*_ATTENTION, *_ATTENTION_FLOATS), numbers, strict=True))
        values |= {name: Address(buffer, 0) for name, buffer in zip(_ATTENDED, nest.product.buffers, strict=False)}
        return _with_attention_tiles(values | shape, tiling, shape, scratch)

    tiles = [ceil_div(size, block) for size, block in zip(sizes, tiling.blocks, strict=True)]
    kept = axes_of(nest, "k")
    programs = math.prod(tiles[axis] for axis in kept)
    steps = math.prod(count for axis, count in enumerate(tiles) if axis not in kept)
    values |= {"programs": programs, "steps": steps, **{f"tiles{axis}": count for axis, count in enumerate(tiles)}}
    if tiling.mode == "sequence":
        values["chunks"] = chunks = max(_OWNERS // max(programs, 1), 1) if shares_segments(nest) else 1
        return Arguments(values, [programs * chunks], scratch)
    if tiling.mode != "split":
        return Arguments(values, [programs], scratch)

    lanes, passes = math.prod(tiling.blocks[axis] for axis in kept), sweeps(nest)
    values["chunks"] = chunks = max(min(steps // 2, _SPLIT_PROGRAMS // max(programs, 1), _MOST_PARTIALS // lanes), 1)
    for number in (number for sweep in passes for number in sweep.reductions):
        values[f"partials{number}"] = Address(SCRATCH, scratch)
        scratch += ceil_div(programs * chunks * lanes * ITEMSIZE[nest.values[number].dtype], ALIGNMENT) * ALIGNMENT
    last = [programs] if any(store.kept for store in nest.stores) else []
    return Arguments(values, [programs * chunks] * len(passes) + last, scratch)


def _with_tiles(
    values: dict[str, int | Address], tiling: Tiling, batch: int, rows: int, columns: int, scratch: int
) -> Arguments:
    if tiling.mode == "grouped":
        batch, columns = 1, batch * columns
    down, across = ceil_div(rows, tiling.blocks[0]), ceil_div(columns, tiling.blocks[1])
    values |= {"row_tiles": down, "column_tiles": across, "partials": Address(SCRATCH, scratch)}
    if tiling.chunks == 1:
        return Arguments(values, [batch * down * across], scratch)
    programs = [batch * down * across * tiling.chunks, batch * ceil_div(rows, tiling.summed_rows) * across]
    return Arguments(values, programs, scratch + 4 * tiling.chunks * batch * rows * across * tiling.blocks[1])


def _with_attention_tiles(
    values: dict[str, int | Address], tiling: Tiling, shape: Mapping[str, int], scratch: int
) -> Arguments:
    matrices, rows = shape["batch"] * shape["groups"], shape["heads"] // max(shape["groups"], 1) * shape["queries"]
    down, parts = ceil_div(rows, tiling.blocks[0]), tiling.chunks * matrices * rows
    sums = scratch + 4 * parts * tiling.blocks[1]
    values |= {"rows": rows, "all_rows": matrices * rows, "row_tiles": down}
    values |= {"partials": Address(SCRATCH, scratch), "sums": Address(SCRATCH, sums)}
    if tiling.chunks == 1:
        return Arguments(values, [matrices * down], scratch)
    programs = [matrices * down * tiling.chunks, ceil_div(matrices * rows, tiling.summed_rows)]
    return Arguments(values, programs, sums + ceil_div(8 * parts, ALIGNMENT) * ALIGNMENT)


def _flattened(shape: Geometry) -> tuple[Size, ...]:
    sizes = (shape.batch, shape.rows, shape.columns, shape.depth)
    return (*sizes, *shape.left_strides, *shape.right_strides, shape.panel, *shape.placing, *shape.window)
