"""The NumPy meaning of each op that is more than one NumPy call."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from kernelyard.backends.ir.dtypes import FLOATS, INTEGERS, ITEMSIZE, SUB_BYTE
from kernelyard.backends.ir.shapes import PANEL, SCALE_BYTES

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]


def divide(a: Array, b: Array) -> Any:
    """Integers round toward zero, and give 0 when divided by 0."""
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def power(a: Array, b: Array) -> Any:
    """A negative power of an integer rounds toward zero."""
    if a.dtype.kind == "f":
        return np.power(a, b)
    return np.where(b >= 0, a ** np.maximum(b, 0), np.where(abs(a) == 1, a ** (b & 1), 0))


def make_complex(real: Array, imaginary: Array) -> Array:
    # Arithmetic with 1j would turn an infinite part into NaN.
    pairs = np.stack(np.broadcast_arrays(real, imaginary), axis=-1)
    return np.ascontiguousarray(pairs, np.float64).view(np.complex128)[..., 0]


def cast(x: Array, dtype: str) -> Array:
    """A float reaches a narrow integer through a wide one, so it wraps in the same way on every CPU.

    One that does not fit a dtype narrower than a byte gives 0, as ONNX's tests have it.
    """
    if x.dtype.name in SUB_BYTE or dtype in SUB_BYTE:
        whole = x.astype(np.int32)
        narrow = whole.astype(dtype)
        return np.where(narrow.astype(np.int32) == whole, whole, 0).astype(dtype) if x.dtype.kind == "f" else narrow
    if x.dtype.name in FLOATS and dtype in INTEGERS:
        x = x.astype(np.promote_types(x.dtype, np.float32))
        whole = _truncated(x, 64 if dtype in ("uint32", "int64", "uint64") else 32)
        x = np.where(x >= 2.0**63, _truncated(x - 2.0**63, 64) ^ -(2**63), whole) if dtype == "uint64" else whole
    return x.astype(dtype)


def _truncated(x: Array, bits: int) -> Array:
    """What does not fit gives the most negative number. NumPy leaves that to the processor, and AArch64 saturates."""
    limit = 2.0 ** (bits - 1)
    return np.where(abs(x) < limit, x, -limit).astype(f"int{bits}")


def bit_cast(x: Array, dtype: str) -> Array:
    """A float arrives in double precision, whatever its own width."""
    return x.astype(f"{x.dtype.kind}{ITEMSIZE[dtype]}").view(dtype)


def identity(combiner: str, dtype: str) -> Array:
    """What a reduction gives for no elements."""
    if combiner in ("Add", "LogicalOr", "Mul"):
        return np.array(combiner == "Mul", dtype)
    low, high = (-np.inf, np.inf) if dtype in FLOATS else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.array(low if combiner == "Maximum" else high, dtype)


def reduction(ufunc: np.ufunc, combiner: str) -> Callable[..., Any]:
    def meaning(x: Array, axes: tuple[int, ...], keep_dims: bool) -> Any:
        return ufunc.reduce(x, axes, x.dtype, keepdims=keep_dims, initial=identity(combiner, x.dtype.name))

    return meaning


def pad(x: Array, fill: Array, head: tuple[int, ...], tail: tuple[int, ...]) -> Array:
    return np.pad(x, list(zip(head, tail, strict=True)), constant_values=fill) if head else x


def unpad(x: Array, tail: tuple[int, ...]) -> Array:
    return x[tuple(slice(size - cut) for size, cut in zip(x.shape, tail, strict=True))]


def gather(x: Array, indices: Array, axis: int) -> Array:
    """A negative index counts from the end, and one out of range gives 0."""
    length = x.shape[axis]
    indices = (np.minimum(indices, length) if indices.dtype == np.uint64 else indices).astype(np.int64)
    with_zeros = np.insert(x, length, 0, axis)
    inside = (indices >= -length) & (indices < length)
    return with_zeros.take(np.where(inside, np.where(indices < 0, indices + length, indices), length), axis)


def one_hot(indices: Array, on: Array, off: Array, depth: int, axis: int) -> Array:
    positions = np.arange(depth).reshape((depth,) + (1,) * (indices.ndim - axis))
    return np.where(np.expand_dims(indices, axis) == positions, on.reshape(()), off.reshape(()))


def position(like: Array, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Array:
    """`offset`, plus each index times its stride. The operand gives only the dtype."""
    total: Any = np.full(shape, offset, np.int64)
    for indices, stride in zip(np.indices(shape, sparse=True), strides, strict=True):
        total = total + indices * stride
    return np.asarray(total)


def window(x: Array, shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> Array:
    """The elements at those positions of `x`, flattened."""
    return np.asarray(x.reshape(-1)[position(x, shape, strides, offset)])


def segments(ufunc: np.ufunc, combiner: str) -> Callable[..., Array]:
    """Each row of `x` is combined into the row that its segment names, or into none if that is out of range."""

    def meaning(x: Array, segments: Array, count: int) -> Array:
        total = np.full((count, x.shape[1]), identity(combiner, x.dtype.name))
        inside = (segments >= 0) & (segments < count)
        ufunc.at(total, segments[inside].astype(np.int64), x[inside])
        return total

    return meaning


def segment_put(x: Array, segments: Array, base: Array, count: int) -> Array:
    """`base` is taken for `count` rows. Each row of `x` in turn replaces the one that its segment names, if any."""
    rows, inside = base.reshape(count, x.shape[1]).copy(), (segments >= 0) & (segments < count)
    rows[segments[inside].astype(np.int64)] = x[inside]
    return rows.reshape(base.shape)


def sort_keys(x: Array, count: int) -> Array:
    """Each row's `count` least elements in order, and then zeros."""
    return np.where(np.arange(x.shape[1]) < count, np.sort(x), 0)


def matmul(a: Array, b: Array, transpose_a: bool, transpose_b: bool, panel: int, dtype: str) -> Any:
    """With `panel`, B's memory holds row-major panels of that many columns, the remainder last."""
    logical = b.mT if transpose_b else b
    if panel and b.size:
        *batch, depth, columns = logical.shape
        panels = np.split(b.reshape(*batch, -1), range(depth * panel, depth * columns, depth * panel), axis=-1)
        logical = np.concatenate([part.reshape(*batch, depth, -1) for part in panels], axis=-1)
    return (a.mT if transpose_a else a) @ logical


def _for_each_head(x: Array, query: Array) -> Array:
    return np.repeat(x, query.shape[1] // max(x.shape[1], 1), axis=1)


def _scale(query: Array, scale: float | None) -> Any:
    return 1 / np.sqrt(query.shape[3]) if scale is None else scale


def _scores(
    query: Array, key: Array, mask: Array, scale: float | None, causal: bool, cap: float = 0, fill: float | None = None
) -> Any:
    scores = query @ key.mT * _scale(query, scale)
    scores = np.tanh(scores / cap) * cap if cap else scores
    mask = np.arange(key.shape[2]) < mask if mask.dtype == np.int32 else mask
    scores = np.where(mask, scores, -np.inf if fill is None else fill) if mask.dtype == bool else scores + mask
    scores = scores if fill is None or mask.dtype == bool else np.where(mask <= fill, mask, scores)
    return np.where(np.tri(scores.shape[2], scores.shape[3], dtype=np.bool_), scores, -np.inf) if causal else scores


def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array,
    *,
    scale: float | None,
    softcap: float,
    fill: float | None,
    causal: bool,
    zeroed: str,
    logsumexp: bool,
) -> Any:
    """Where a bool mask is false the score is `fill`, or else -inf. A float mask is added, but where it is no more than
    `fill` it takes the score's place. An int32 mask has one column, and counts the leading keys that each row sees.

    With `logsumexp`, that is each row's last column.

    `zeroed` says which weights become 0 and not NaN: "none", those of a row that is all "hidden", or every "nan".
    """
    key, value = (_for_each_head(x, query) for x in (key, value))
    scores = _scores(query, key, mask, scale, causal, softcap, fill)
    most = scores.max(3, keepdims=True, initial=-np.inf)
    most = np.where(most == -np.inf, 0, most) if zeroed == "hidden" else most
    powers = np.exp(scores - most)
    total = np.maximum(powers.sum(3, keepdims=True), 1)
    weights = powers / total
    y = (np.where(np.isnan(weights), 0, weights) if zeroed == "nan" else weights) @ value
    return np.concatenate([y, most + np.log(total)], 3) if logsumexp else y


def attention_grad(*operands: Array, scale: float | None, causal: bool) -> Any:
    """For each head of keys: the gradients of the queries that share it, then of its keys, then of its values.

    A row's `alignment` is the dot product of its result and that result's gradient.
    """
    query, key, value, mask, dy, logsumexp, alignment = operands
    (batch, heads, keys, width), sharing = key.shape, query.shape[1] // max(key.shape[1], 1)
    key, value = (_for_each_head(x, query) for x in (key, value))
    weights = np.exp(_scores(query, key, mask, scale, causal) - logsumexp[..., None])
    slopes = weights * (dy @ value.mT - alignment[..., None]) * _scale(query, scale)
    shared = (x.reshape(batch, heads, sharing, keys, width).sum(2) for x in (slopes.mT @ query, weights.mT @ dy))
    return np.concatenate([(slopes @ key).reshape(batch, heads, sharing * query.shape[2], width), *shared], 2)


def unpacked(packed: Array, bits: int) -> Array:
    """The codes in each byte, lowest first. They are signed if the bytes are."""
    raised = packed[..., None] << np.arange(8 - bits, -1, -bits).astype(packed.dtype)
    return np.reshape(raised >> 8 - bits, (*packed.shape[:-1], packed.shape[-1] * 8 // bits))


def packed_matmul(
    a: Array, codes: Array, scales: Array, zeros: Array, transpose_b: bool, bits: int, block_size: int, zero_form: str
) -> Any:
    """The right operand is `(code - zero) * scale` or, where `zeros` are levels, `zeros[code] * scale`."""

    def by_depth(x: Array) -> Array:
        return np.repeat(x.T if transpose_b else x, block_size, 0)[: a.shape[1]]

    weights = (unpacked(codes, bits).T if transpose_b else unpacked(codes, bits))[: a.shape[1]]
    if zero_form == "levels":
        return a @ (zeros[weights] * by_depth(scales))
    zeros = unpacked(zeros, bits)[:, : scales.shape[1]] if zero_form == "packed" else zeros
    return a @ ((weights - by_depth(np.broadcast_to(zeros, scales.shape).astype(a.dtype))) * by_depth(scales))


def filter_gradient(
    x: Array,
    dy: Array,
    window: tuple[int, ...],
    stride: tuple[int, ...],
    dilation: tuple[int, ...],
    padding: tuple[int, ...],
    groups: int,
) -> Array:
    """Of a convolution from `x` to `dy`. The `padding` leads, and zeros follow as far as the windows reach."""
    (images, rows, columns, filters), channels = dy.shape, x.shape[3] // groups
    reach = np.multiply((rows, columns), stride) + np.multiply(window, dilation)
    x = np.pad(x, [(0, 0), *zip(padding, np.maximum(reach - x.shape[1:3], 0), strict=True), (0, 0)])
    result, pixels = np.empty((channels, *window, filters), x.dtype), images * rows * columns
    for i, j in np.ndindex(window):
        seen = x[:, i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]][:, :rows, :columns]
        left = seen.reshape(pixels, groups, channels).transpose(1, 2, 0)
        sums = left @ dy.reshape(pixels, groups, filters // groups).swapaxes(0, 1)
        result[:, i, j] = sums.swapaxes(0, 1).reshape(channels, filters)
    return result


def conv2d(
    x: Array,
    weights: Array,
    *encoding: Array,
    stride: tuple[int, ...],
    dilation: tuple[int, ...],
    pads: tuple[int, ...],
    groups: int,
    dtype: str,
) -> Array:
    """NHWC data and OHWI weights, as one matrix product for each position in the window."""
    if encoding:
        scales, zeros = (it.reshape(-1, 1, 1, 1) for it in encoding)
        weights = (weights - zeros) * scales
    filters, height, width, channels = weights.shape
    x = np.pad(x, [(0, 0), pads[:2], pads[2:], (0, 0)])
    rows = x.shape[1] - (height - 1) * dilation[0]
    columns = x.shape[2] - (width - 1) * dilation[1]
    total: Any = 0
    for i, j in np.ndindex(height, width):
        seen = x[:, i * dilation[0] :, j * dilation[1] :][:, : rows : stride[0], : columns : stride[1]]
        taps = weights[:, i, j].reshape(groups, -1, channels)
        total = total + seen.reshape(-1, groups, channels).swapaxes(0, 1) @ taps.mT
    return np.reshape(total.swapaxes(0, 1), (*seen.shape[:3], filters))


def _by_column(panels: Array, dtype: Any) -> Array:
    """From panels of lines, a row for each of their columns."""
    lines = np.ascontiguousarray(panels).view(dtype).reshape(len(panels), -1, PANEL)
    return np.ascontiguousarray(lines.swapaxes(1, 2)).reshape(len(panels) * PANEL, -1)


def integer_conv(
    x: Array,
    panels: Array,
    zero: Array,
    *,
    filters: int,
    window: tuple[int, ...],
    groups: int,
    depthwise: bool,
    centred: bool,
    mild: bool,
    **slide: tuple[int, ...],
) -> Array:
    """A convolution of NHWC bytes with signed ones, each less its zero point.

    A panel is lines of a 32-bit word for each of its filters: the sums of their weights, their zero points, and then
    their weights, four to a word. Each group starts a panel, and has its weights in HWI order. If `depthwise`, all are
    one group, and a word holds four taps of one row of the window; the rows vary fastest. Two more attributes state
    facts: `centred` that the zero points are 0, and `mild` that the sum of each half of a word is at most 128 in size.
    """
    (height, width), words, runs = window, _by_column(panels, np.int32), 1 if depthwise else groups
    words = words.reshape(runs, -1, words.shape[1])[:, : filters // runs].reshape(filters, -1)
    codes = words[:, 2:].copy().view(np.int8)
    if depthwise:
        codes = codes.reshape(filters, -1, height, 4).swapaxes(1, 2).reshape(filters, height, -1)[..., :width]
    else:
        codes = codes[:, : height * width * x.shape[3] // groups]
    weights = codes.reshape(filters, height, width, -1) - words[:, 1, None, None, None].astype(np.float64)
    return conv2d(x - zero.astype(np.float64), weights, **slide, groups=groups, dtype="").astype(np.int64)


def integer_matmul(a: Array, b: Array, zeros: Array) -> Any:
    """`zeros` has the zero point of `a`, and then the bits of that of `b`, or of each of its columns."""
    return ((a - np.float64(zeros[0])) @ (b - zeros[1:].view(b.dtype).astype(np.float64))).astype(np.int64)


def block_matmul(
    a: Array, panels: Array, *, columns: int, bits: int, block_size: int, scale_dtype: str, has_zeros: bool
) -> Any:
    """Each block of a row is rounded to 127 steps of its largest magnitude, and then multiplied as by `packed_matmul`.

    A panel has a record for each block: lines of a 32-bit word of codes for each column, then the columns' scales, and
    then with `has_zeros` a byte for each one's zero point. Otherwise that is the middle code.
    """
    blocks = -(-a.shape[1] // block_size)
    ends = np.cumsum([PANEL * block_size * bits // 8, PANEL * SCALE_BYTES[scale_dtype]])
    codes, scales, zeros = np.split(panels.reshape(len(panels), blocks, -1), ends, axis=2)
    scales = _by_column(scales, np.uint16 if scale_dtype == "bfloat16" else scale_dtype)
    scales = (scales.astype(np.uint32) << 16).view(np.float32) if scale_dtype == "bfloat16" else scales
    zeros = _by_column(zeros, np.uint8) if has_zeros else np.array(2 ** (bits - 1))
    x = np.pad(a.astype(np.float32), [(0, 0), (0, -a.shape[1] % block_size)]).reshape(len(a), blocks, block_size)
    most = np.abs(x).max(2, keepdims=True)
    x = np.rint(x * np.where(most > 2.0**-120, 127 / most, 0)) * (most / 127).astype(np.float64)
    weights = _by_column(codes, np.uint32).view(np.uint8), scales.astype(np.float64), zeros
    return packed_matmul(x.reshape(len(a), blocks * block_size), *weights, True, bits, block_size, "float")[:, :columns]
