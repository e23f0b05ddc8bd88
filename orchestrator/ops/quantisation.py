"""Quantised tensors and their products. Each is a composite, so a quantised weight stays a constant of integers."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import INTEGERS, ITEMSIZE, SUB_BYTE, integer_range
from kernelyard.backends.ir.sizes import Dynamic, Size, product
from kernelyard.orchestrator.ops.algebra import ceil_div, minus
from kernelyard.orchestrator.ops.call import axis_of, known_dtype
from kernelyard.orchestrator.ops.expanders import Sizes, composite
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.pooling import Slide, channels_first, channels_last
from kernelyard.orchestrator.ops.products import convolved, matmul
from kernelyard.orchestrator.ops.slicing import Cut, cut, padded
from kernelyard.orchestrator.ops.table import ELEMENTWISE, PRODUCT
from kernelyard.orchestrator.ops.validation import NonNegativeInt, PositiveInt

_EXACT_TERMS = 256
"""So many products of two bytes sum to less than 2^24, which float32 holds exactly."""
_EXACT_CHANNELS = 15
"""Of a 3 by 3 window. With more, a CPU would use Winograd's method, whose transforms need more bits."""


def spread(g: Writer, parameter: Value, x: Value, axis: int, block_size: int = 0) -> Any:
    """A scale or zero point for the whole of `x`, for each index along an axis, or for each block, as it broadcasts."""
    if product(parameter.shape) == 1:
        return g.reshape(parameter, [])
    axis = axis_of(axis, len(x.shape))
    if not block_size:
        return g.on_axis(parameter, axis, len(x.shape))
    if isinstance(blocks := parameter.shape[axis], int) and blocks * block_size == x.shape[axis]:
        before, after = parameter.shape[: axis + 1], parameter.shape[axis + 1 :]
        repeated = g.expand(g.reshape(parameter, [*before, 1, *after]), [*before, block_size, *after])
        return g.reshape(repeated, [*before[:-1], x.shape[axis], *after])
    return g.Gather(parameter, g.FloorDiv(g.count(x.shape[axis]), block_size), axis=axis)


def _saturated(g: Writer, steps: Value, zero: Value | None, dtype: str) -> Any:
    if known_dtype(dtype) not in INTEGERS and dtype not in SUB_BYTE:
        raise InputError(f"quantising to {dtype} is not supported")
    rounded = g.Round(g.widened(steps))
    shifted = rounded if zero is None else rounded + g.cast(zero, rounded.dtype)
    least, most = integer_range(dtype)
    return g.cast(g.Minimum(g.Maximum(shifted, least), most), dtype)


def _centred(g: Writer, x: Value, zero: Value | None) -> Any:
    dtype = "float32" if ITEMSIZE[x.dtype] <= 2 else x.dtype
    return g.cast(x if zero is None else g.cast(x, dtype) - g.cast(zero, dtype), "float32")


@composite("nn.Quantize", level=ELEMENTWISE, widen=False)
def quantize(
    g: Writer,
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    to: str,
    axis: int = 1,
    block_size: NonNegativeInt = 0,
) -> Any:
    steps = x / spread(g, scale, x, axis, block_size)
    return _saturated(g, steps, None if zero is None else spread(g, zero, x, axis, block_size), to)


@composite("nn.Dequantize", level=ELEMENTWISE, widen=False)
def dequantize(
    g: Writer, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: NonNegativeInt = 0
) -> Any:
    centred = _centred(g, x, None if zero is None else spread(g, zero, x, axis, block_size))
    return centred * spread(g, scale, x, axis, block_size)


@composite("nn.Unpack", level=ELEMENTWISE, widen=False)
def unpack(g: Writer, packed: Value, *, to: str, sizes: Sizes) -> Any:
    """A tensor of 4-bit or 2-bit integers, from the bytes that hold them in order, lowest bits first."""
    if to not in SUB_BYTE or packed.dtype != f"{to[:-1]}8":
        raise InputError(f"it cannot take {to:.40} out of {packed.dtype}")
    bits, count = SUB_BYTE[to], product(sizes)
    shifts = g.constant(range(0, 8, bits), packed.dtype)
    codes = g.ShiftRight(g.reshape(packed, [packed.tensor.size, 1]), shifts)
    codes = codes if codes.tensor.size == count else g.window(codes, [count], [1])
    return g.cast(g.reshape(codes, sizes), to)


@composite("nn.Requantize", level=ELEMENTWISE, widen=False)
def requantize(g: Writer, total: Value, factor: Value, zero: Value) -> Any:
    """An integer product, scaled to the dtype of `zero`."""
    return _saturated(g, g.cast(total, "float32") * factor, zero, zero.dtype)


@composite("nn.RoundToBytes", level=ELEMENTWISE)
def round_to_bytes(g: Writer, x: Value, *, block_size: PositiveInt) -> Any:
    """Each block of the last axis, in 127 steps of its largest magnitude."""
    rows, depth = product(x.shape[:-1]), _static(product(x.shape[-1:]), "its last axis")
    whole = padded(g, g.reshape(x, [rows, depth]), [0, 0], [0, -depth % block_size])
    blocks = g.reshape(whole, [rows * ceil_div(depth, block_size), block_size])
    most = g.ReduceMax(g.Abs(blocks), axis=1, keep_dims=True)
    y = g.Round(blocks * g.Select(most == 0, 0, 127 / most)) * (most / 127)
    return g.reshape(cut(g, g.reshape(y, whole.shape), {1: Cut(0, depth)}), x.shape)


def _static(size: Size, what: str) -> int:
    if isinstance(size, Dynamic):
        raise InputError(f"{what} must be static, but is {size!s:.80}")
    return size


def _in_parts(g: Writer, depth: int, most: int, part: Callable[[Cut], Value]) -> Any:
    """An int32 sum of float32 products, each over so little of the depth that it is exact."""
    cuts = [Cut(first, min(most, depth - first)) for first in range(0, max(depth, 1), most)]
    return reduce(g.Add, [g.cast(part(it), "int32") for it in cuts])


def _check_bytes(*factors: Value) -> None:
    for x in factors:
        if x.dtype not in ("int8", "uint8") or not x.shape:
            raise InputError(f"it multiplies arrays of int8 or uint8, not {x.tensor}")


def _by_matrix(g: Writer, a: Value, b: Value, zero: Value) -> Any:
    """`b` is decoded as it is multiplied, so it stays bytes."""
    rows, ones = g.reshape(a, [product(a.shape[:-1]), b.shape[0]]), g.expand(g.constant(1, "float32"), zero.shape)

    def part(some: Cut) -> Any:
        return g.PackedMatMul(cut(g, rows, {1: some}), cut(g, b, {0: some}), ones, zero, bits=8, block_size=some.length)

    return g.reshape(
        _in_parts(g, _static(b.shape[0], "the inner size"), _EXACT_TERMS, part), [*a.shape[:-1], b.shape[1]]
    )


def _in_a_batch_of_parts(g: Writer, a: Value, b: Value) -> Any:
    """As `_in_parts`, where their number is dynamic."""
    depth, rows, columns = a.shape[-1], a.shape[-2:-1], b.shape[-1:] if b.shape[1:] else ()
    parts, length = ceil_div(depth, _EXACT_TERMS), g.algebra.minimum(depth, _EXACT_TERMS)
    spare = g.algebra.maximum(minus(parts * length, depth), 0)

    def divided(x: Value, lines: Size) -> Any:
        """From `lines` rows of the whole depth, a matrix for each part."""
        batch, rank = x.shape[:-2], len(x.shape[:-2])
        x = padded(g, g.reshape(x, [*batch, lines, depth]), [0] * (rank + 2), [0] * (rank + 1) + [spare])
        return g.transpose(g.reshape(x, [*batch, lines, parts, length]), [*range(rank), rank + 1, rank, rank + 2])

    left, right = divided(a, product(rows)), divided(swapped(g, b), product(columns))
    total = g.ReduceSum(g.cast(matmul(g, left, swapped(g, right)), "int32"), axis=-3)
    return g.reshape(total, [*total.shape[:-2], *rows, *columns])


def swapped(g: Writer, x: Value) -> Any:
    axes = list(range(len(x.shape)))
    return g.transpose(x, axes[:-2] + axes[:-3:-1])


@composite("nn.QuantizedMatMul", level=PRODUCT, widen=False)
def quantized_matmul(g: Writer, a: Value, b: Value, a_zero: Value, b_zero: Value) -> Any:
    _check_bytes(a, b)
    a = _centred(g, a, a_zero)
    if (
        len(b.shape) == 2
        and all(isinstance(it, int) and it for it in b.shape)
        and b_zero.shape in ((), (1,), b.shape[1:])
    ):
        return _by_matrix(g, a, b, g.reshape(g.cast(b_zero, "float32"), [1, product(b_zero.shape)]))
    b = _centred(g, b, b_zero)
    across, down = len(a.shape) - 1, max(len(b.shape) - 2, 0)
    depth = b.shape[down]
    a = g.reshape(a, [*a.shape[:-1], depth])
    if isinstance(depth, Dynamic):
        return _in_a_batch_of_parts(g, a, b)
    return _in_parts(g, depth, _EXACT_TERMS, lambda part: matmul(g, cut(g, a, {across: part}), cut(g, b, {down: part})))


@composite("nn.QuantizedConv", level=PRODUCT, widen=False)
def quantized_conv(
    g: Writer,
    x: Value,
    weights: Value,
    x_zero: Value,
    weights_zero: Value,
    *,
    stride: tuple[PositiveInt, ...],
    dilation: tuple[PositiveInt, ...],
    head: Sizes,
    tail: Sizes,
    groups: PositiveInt = 1,
) -> Any:
    """Channels come first."""
    _check_bytes(x, weights)
    rank = len(x.shape) - 2
    if rank < 1 or {len(weights.shape) - 2, *map(len, (stride, dilation, head, tail))} != {rank}:
        raise InputError(f"its weights and attributes do not fit the axes of shape {list(x.shape)}")
    x, weights = (
        _centred(g, x, g.reshape(x_zero, [])),
        g.nn.Dequantize(weights, g.constant(1, "float32"), weights_zero, axis=0),
    )
    _, depth, *window = (_static(size, "the shape of its weights") for size in weights.shape)
    if not 0 < (taps := math.prod(window)) <= _EXACT_TERMS:
        raise InputError(f"its window has {taps} elements; the limit is {_EXACT_TERMS}")
    batch, space, slides = x.shape[0], x.shape[2:], list(map(Slide, window, stride, dilation, head, tail))
    grouped = g.reshape(x, [batch, groups, depth, *space])

    def part(channels: Cut) -> Any:
        some = g.reshape(cut(g, grouped, {2: channels}), [batch, groups * channels.length, *space])
        factors = channels_last(g, some), channels_last(g, cut(g, weights, {1: channels}))
        return channels_first(g, convolved(g, *factors, slides, groups))

    most = _EXACT_TERMS // taps
    return _in_parts(g, depth, min(most, _EXACT_CHANNELS) if window[-2:] == [3, 3] else most, part)
