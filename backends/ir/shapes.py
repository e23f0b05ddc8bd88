"""Shape rules. Each takes the operands' shapes and the op's attributes, and says what is wrong with them.

What depends on a dynamic size passes here, and is checked by the same rule once the size is known.
"""

from collections.abc import Sequence
from functools import reduce

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.sizes import Dynamic, Shape, Size, broadcast_sources, derive, may_equal, product

PANEL = 16
"""The columns of the weights of an `IntegerConv` or a `BlockMatMul` that are stored together."""
SCALE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


def _require(condition: bool, message: str, *shapes: Sequence[object]) -> None:
    if not condition:
        raise InputError(message.format(*map(list, shapes)))


def agree(a: Shape, b: Shape) -> bool:
    """Whether two shapes can be the same."""
    return a == b or (len(a) == len(b) and all(map(may_equal, a, b)))


def _broadcast_size(a: Size, b: Size) -> Size | None:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if not isinstance(a, Dynamic):
        return a if isinstance(b, Dynamic) else None
    if not isinstance(b, Dynamic) or broadcast_sources(a) <= broadcast_sources(b):
        return b
    return a if b in broadcast_sources(a) else derive("broadcast", *sorted((a, b), key=repr))


def _broadcast_pair(a: Shape, b: Shape) -> Shape:
    if a == b or not b:
        return a
    rank = max(len(a), len(b))
    sizes = list(map(_broadcast_size, (1,) * (rank - len(a)) + a, (1,) * (rank - len(b)) + b))
    _require(None not in sizes, "shapes {} and {} do not broadcast", a, b)
    return tuple(size for size in sizes if size is not None)


def broadcast(*operands: Shape) -> Shape:
    return reduce(_broadcast_pair, operands)


def cast(x: Shape, dtype: str) -> Shape:
    return x


def broadcasts(x: Shape, shape: Shape) -> bool:
    """Whether `x` can be broadcast to `shape`."""
    return len(x) <= len(shape) and all(a == 1 or may_equal(a, b) for a, b in zip(x[::-1], shape[::-1], strict=False))


def broadcast_to(x: Shape, shape: Shape) -> Shape:
    _require(broadcasts(x, shape), "shape {} does not broadcast to {}", x, shape)
    return shape


def reshape(x: Shape, shape: Shape) -> Shape:
    _require(may_equal(product(x), product(shape)), "shapes {} and {} hold different numbers of elements", x, shape)
    return shape


def transpose(x: Shape, perm: tuple[int, ...]) -> Shape:
    _require(sorted(perm) == list(range(len(x))), "{} is not a permutation of the axes of shape {}", perm, x)
    return tuple(x[axis] for axis in perm)


def reduction(x: Shape, axes: tuple[int, ...], keep_dims: bool) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(x) if keep_dims or axis not in axes)


def concat(*parts: Shape, axis: int) -> Shape:
    first = parts[0]
    for part in parts:
        same = len(part) == len(first) and agree(part[:axis] + part[axis + 1 :], first[:axis] + first[axis + 1 :])
        _require(same, f"shapes {{}} and {{}} differ outside axis {axis}", first, part)
    length: Size = sum(part[axis] for part in parts)
    return (*first[:axis], length, *first[axis + 1 :])


def pad(x: Shape, fill: Shape, head: tuple[int, ...], tail: tuple[int, ...]) -> Shape:
    fits = len(head) == len(tail) == len(x) and min(head + tail, default=0) >= 0
    _require(fits, "cannot pad shape {} by {} and {}", x, head, tail)
    return tuple(size + (before + after) for size, before, after in zip(x, head, tail, strict=True))


def unpad(x: Shape, tail: tuple[int, ...]) -> Shape:
    fits = len(tail) == len(x) and all(
        cut >= 0 and (isinstance(size, Dynamic) or cut <= size) for size, cut in zip(x, tail, strict=True)
    )
    _require(fits, "cannot drop {} from shape {}", tail, x)
    return tuple(derive("sub", size, cut) if cut else size for size, cut in zip(x, tail, strict=True))


def gather(x: Shape, indices: Shape, axis: int) -> Shape:
    return x[:axis] + indices + x[axis + 1 :]


def one_hot(indices: Shape, on: Shape, off: Shape, depth: int, axis: int) -> Shape:
    _require(product(on) == product(off) == 1, "the on and off values must be scalars, not {} and {}", on, off)
    _require(0 <= depth < 2**31, f"the depth {depth} is outside 0 to 2^31")
    return (*indices[:axis], depth, *indices[axis:])


def position(like: Shape, shape: Shape, strides: Shape, offset: Size) -> Shape:
    _require(len(shape) == len(strides), "shape {} does not go with strides {}", shape, strides)
    steps = [size if isinstance(size, int) else size.coefficient for size in (*strides, offset)]
    _require(max(map(abs, steps)) < 2**48, "strides {} or their offset are past the limit of 2^48", strides)
    return shape


def window(x: Shape, shape: Shape, strides: Shape, offset: Size) -> Shape:
    position(x, shape, strides, offset)
    reaches = [(size + -1) * stride for size, stride in zip(shape, strides, strict=True)]
    known = [size for size in (offset, product(x), product(shape), *reaches) if isinstance(size, int)]
    if len(known) == 3 + len(shape) and known[2]:
        first, last = (known[0] + sum(end(reach, 0) for reach in known[3:]) for end in (min, max))
        _require(first >= 0 and last < known[1], "a window of {} reaches outside shape {}", shape, x)
    return shape


def scan(x: Shape, axis: int) -> Shape:
    return x


def segment_sum(x: Shape, segments: Shape, count: Size) -> Shape:
    _require(len(x) == 2 and agree(x[:1], segments), "shape {} does not have a row for each of {}", x, segments)
    return count, x[1]


def segment_put(x: Shape, segments: Shape, base: Shape, count: Size) -> Shape:
    return reshape(segment_sum(x, segments, count), base)


def sort_keys(x: Shape, count: Size) -> Shape:
    _require(len(x) == 2, "shape {} is not a matrix", x)
    _require(isinstance(x[1], Dynamic) or x[1] <= 2**32, "the rows of shape {} are past a sort's limit of 2^32", x)
    return x


def matmul(a: Shape, b: Shape, transpose_a: bool, transpose_b: bool, panel: int, dtype: str) -> Shape:
    _require(min(len(a), len(b)) >= 2, "shapes {} and {} are not matrices", a, b)
    rows, depth = a[:-3:-1] if transpose_a else a[-2:]
    other_depth, columns = b[:-3:-1] if transpose_b else b[-2:]
    _require(may_equal(depth, other_depth), "the inner sizes of {} and {} differ", a, b)
    _require(not (a[:-2] and b[:-2]) or agree(a[:-2], b[:-2]), "the batch sizes of {} and {} differ", a, b)
    return (*(a[:-2] or b[:-2]), rows, columns)


def attention(query: Shape, key: Shape, value: Shape, mask: Shape, *, logsumexp: bool, **_: object) -> Shape:
    operands = query, key, value
    _require(all(len(it) == 4 for it in (*operands, mask)), "{}, {}, {} and {} must have four axes", *operands, mask)
    heads, shared = query[1], key[1]
    fits = agree((query[0], query[3]), (key[0], key[3])) and agree(key[:3], value[:3])
    fits &= not (isinstance(heads, int) and isinstance(shared, int)) or derive("div", heads, shared) * shared == heads
    _require(fits, "queries {}, keys {} and values {} do not fit each other", *operands)
    scores = (*query[:3], key[2])
    _require(broadcasts(mask, scores), "a mask of shape {} does not broadcast to the scores' {}", mask, scores)
    return (*query[:3], value[3] + int(logsumexp))


def attention_grad(
    query: Shape, key: Shape, value: Shape, mask: Shape, dy: Shape, *of_rows: Shape, **_: object
) -> Shape:
    y = attention(query, key, value, mask, logsumexp=False)
    fits = agree(query, y) and agree(dy, y) and all(agree(it, y[:3]) for it in of_rows)
    _require(fits, "shapes {}, {}, {} and {} do not go with a result of {}", query, dy, *of_rows, y)
    return key[0], key[1], derive("div", query[1], key[1]) * query[2] + 2 * key[2], query[3]


def packed_matmul(
    a: Shape, codes: Shape, scales: Shape, zeros: Shape, transpose_b: bool, bits: int, block_size: int, zero_form: str
) -> Shape:
    known = [size for size in (*a[1:], *codes, *scales) if isinstance(size, int) and size > 0]
    matrices = len(a) == len(codes) == len(scales) == 2 and len(known) == 5
    _require(matrices, "{}, {} and {} must be matrices, static but for the first one's rows", a, codes, scales)
    depth, lines, width, *parameters = known
    whole_words = not transpose_b or block_size % 16 == 0 or block_size >= depth
    _require(
        bits in (2, 4, 8) and block_size > 0 and whole_words, f"it cannot take {bits} bits in blocks of {block_size}"
    )
    length, columns = (width * 8 // bits, lines) if transpose_b else (lines, width * 8 // bits)
    _require(length >= depth if transpose_b else length == depth, "the inner sizes of {} and {} differ", a, codes)
    blocks, across = parameters[::-1] if transpose_b else parameters
    fits = blocks == -(-depth // block_size) and across in (1, columns)
    _require(fits, f"scales of shape {{}} do not fit codes of shape {{}} in blocks of {block_size}", scales, codes)
    forms: dict[str, list[Shape]] = {
        "packed": [(scales[0], -(-parameters[1] * bits // 8))],
        "float": [scales, (1, 1)],
        "levels": [(2**bits,)],
    }
    _require(zeros in forms[zero_form], "zero points of shape {} do not go with scales of shape {}", zeros, scales)
    return a[0], columns


def filter_gradient(x: Shape, dy: Shape, window: tuple[int, ...], groups: int, **_: object) -> Shape:
    """A group's channels, by the window, by the filters."""
    _require(len(x) == len(dy) == 4 and may_equal(x[0], dy[0]), "shapes {} and {} must be images of one batch", x, dy)
    whole = all(isinstance(size, int) and size % groups == 0 for size in (x[3], dy[3]))
    _require(whole, f"the channels of {{}} and {{}} do not fit {groups} group(s)", x, dy)
    return (derive("div", x[3], groups), *window, dy[3])


def conv2d(
    x: Shape,
    weights: Shape,
    *encoding: Shape,
    stride: tuple[int, ...],
    dilation: tuple[int, ...],
    pads: tuple[int, ...],
    groups: int,
    dtype: str,
) -> Shape:
    _require(len(x) == len(weights) == 4, "shapes {} and {} must both have four axes", x, weights)
    sane = len(stride) == len(dilation) == 2 and len(pads) == 4 and min(*stride, *dilation, groups) > 0 <= min(pads)
    _require(sane, f"stride {{}}, dilation {{}}, padding {{}} or groups {groups} is not valid", stride, dilation, pads)
    static = [size for size in weights if isinstance(size, int) and size > 0]
    _require(len(static) == 4, "the weights' shape {} must be static and not empty", weights)
    filters, *window, channels = static
    encoded = not encoding or (groups == 1 and set(encoding) == {(filters, 1)})
    _require(encoded, "quantised weights {} need one group, and a column of scales and of zero points", weights)
    fits = may_equal(x[3], channels * groups) and filters % groups == 0
    _require(fits, f"the channels of {{}} (NHWC) and {{}} (OHWI) do not fit {groups} group(s)", x, weights)
    sizes = []
    for axis in range(2):
        slack = x[axis + 1] + (pads[2 * axis] + pads[2 * axis + 1] - (window[axis] - 1) * dilation[axis] - 1)
        _require(isinstance(slack, Dynamic) or slack >= 0, "the window of {} does not fit in {}", weights, x)
        sizes.append(derive("div", slack, stride[axis]) + 1)
    return (x[0], *sizes, filters)


def integer_conv(
    x: Shape,
    panels: Shape,
    zero: Shape,
    *,
    filters: int,
    window: tuple[int, ...],
    groups: int,
    depthwise: bool,
    centred: bool,
    mild: bool,
    **slide: tuple[int, ...],
) -> Shape:
    channels = x[-1] if x and isinstance(x[-1], int) else 0
    weights = (filters, *window, channels // max(groups, 1))
    result = conv2d(x, weights, **slide, groups=groups, dtype="int32")
    height, width = window
    steps = height * -(-width // 4) if depthwise else -(-height * width * channels // groups // 4)
    count = -(-filters // PANEL) if depthwise else groups * -(-filters // groups // PANEL)
    fits = panels == (count, (2 + steps) * 4 * PANEL) and not zero and (not depthwise or filters == groups == channels)
    _require(fits, "panels of shape {} do not hold weights of shape {}", panels, weights)
    return result


def integer_matmul(a: Shape, b: Shape, zeros: Shape) -> Shape:
    result = matmul(a, b, False, False, 0, "int32")
    _require(zeros in ((2,), (result[-1] + 1,)), "zero points of shape {} do not go with shape {}", zeros, b)
    return result


def block_matmul(
    a: Shape, panels: Shape, *, columns: int, bits: int, block_size: int, scale_dtype: str, has_zeros: bool
) -> Shape:
    known = bits in (4, 8) and block_size in (16, 32, 64, 128, 256) and scale_dtype in SCALE_BYTES
    _require(known, f"it cannot take {bits} bits in blocks of {block_size}")
    depth = a[1] if len(a) == 2 and isinstance(a[1], int) else 0
    record = PANEL * (block_size * bits // 8 + SCALE_BYTES[scale_dtype] + has_zeros)
    fits = min(depth, columns) > 0 and panels == (-(-columns // PANEL), -(-depth // block_size) * record)
    _require(fits, "panels of shape {} do not fit data of shape {}", panels, a)
    return a[0], columns
