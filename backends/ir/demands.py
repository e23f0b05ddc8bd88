"""What each shape rule demands of dynamic sizes, as sizes that must not be positive, for a plan to check as it runs."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir import places, shapes
from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.ir.graph import MAX_BYTES, Op
from kernelyard.backends.ir.ops import PRIMITIVES
from kernelyard.backends.ir.sizes import Dynamic, Shape, Size, derive, product


def _equal(a: Shape, b: Shape) -> Iterator[Size]:
    return (derive("differ", *pair) for pair in zip(a, b, strict=True) if pair[0] != pair[1])


def _broadcast(result: Shape, *operands: Shape, **_: Any) -> Iterator[Size]:
    for shape in operands:
        for size, whole in zip(shape[::-1], result[::-1], strict=False):
            if size not in (1, whole):
                yield derive("differ", size, 1) * derive("differ", size, whole)


def _reshape(result: Shape, x: Shape, **_: Any) -> Iterator[Size]:
    return _equal((product(x),), (product(result),))


def _concat(result: Shape, *parts: Shape, axis: int) -> Iterator[Size]:
    for part in parts:
        yield from _equal(part[:axis] + part[axis + 1 :], result[:axis] + result[axis + 1 :])


def _window(result: Shape, x: Shape, *, strides: Shape, offset: Size, **_: Any) -> Iterator[Size]:
    reaches = [(size + -1) * stride for size, stride in zip(result, strides, strict=True)]
    first, last = (offset + sum(derive(end, reach, 0) for reach in reaches) for end in ("min", "max"))
    yield derive("min", product(result), first * -1)
    yield derive("min", product(result), last + 1 + product(x) * -1)


def _segment_sum(result: Shape, x: Shape, segments: Shape, **_: Any) -> Iterator[Size]:
    return _equal(x[:1], segments)


def _segment_put(result: Shape, x: Shape, segments: Shape, base: Shape, *, count: Size) -> Iterator[Size]:
    return _equal((x[0], count * x[1]), (*segments, product(base)))


def _matmul(result: Shape, a: Shape, b: Shape, *, transpose_a: bool, transpose_b: bool, **_: Any) -> Iterator[Size]:
    yield from _equal((a[-2 if transpose_a else -1],), (b[-1 if transpose_b else -2],))
    if a[:-2] and b[:-2]:
        yield from _equal(a[:-2], b[:-2])


def _attention(result: Shape, query: Shape, key: Shape, value: Shape, mask: Shape, **_: Any) -> Iterator[Size]:
    heads = derive("div", query[1], key[1]) * key[1]
    yield from _equal((query[0], query[1], query[3], *value[:3]), (key[0], heads, key[3], *key[:3]))
    yield from _broadcast((*query[:3], key[2]), mask)


def _attention_grad(result: Shape, *operands: Shape, **_: Any) -> Iterator[Size]:
    query, key, value, mask, dy, logsumexp, alignment = operands
    yield from _attention(result, query, key, value, mask)
    yield from _equal((value[3], *dy, *logsumexp, *alignment), (query[3], *query, *query[:3], *query[:3]))


def _conv2d(result: Shape, x: Shape, weights: Shape, *encoding: Shape, groups: int, **_: Any) -> Iterator[Size]:
    yield from _equal((x[3],), (weights[3] * groups,))
    yield from (size * -1 + 1 for size in result[1:3])


def _suppression(result: Shape, scores: Shape, boxes: Shape, limits: Shape, **_: Any) -> Iterator[Size]:
    yield from _equal(boxes, (scores[0], scores[2], 4))
    yield from _top_places(result, scores)


def _top_places(result: Shape, x: Shape, **_: Any) -> list[Size]:
    return [x[-1] + -places.LONGEST, result[1] + x[-1] * -1]


def _nothing(*shapes: Shape, **_: Any) -> Iterable[Size]:
    return ()


RULES: dict[Callable[..., Shape], Callable[..., Iterable[Size]]] = {
    shapes.broadcast: _broadcast,
    shapes.broadcast_to: _broadcast,
    shapes.reshape: _reshape,
    shapes.concat: _concat,
    shapes.window: _window,
    shapes.segment_sum: _segment_sum,
    shapes.sort_keys: lambda y, x, count: [x[1] + -(2**32)],
    shapes.segment_put: _segment_put,
    shapes.matmul: _matmul,
    shapes.attention: _attention,
    shapes.attention_grad: _attention_grad,
    shapes.conv2d: _conv2d,
    shapes.filter_gradient: lambda y, x, dy, **_: _equal(x[:1], dy[:1]),
    shapes.integer_conv: lambda y, *operands, **_: [size * -1 + 1 for size in y[1:3]],
    shapes.integer_matmul: lambda y, a, b, zeros: _matmul(y, a, b, transpose_a=False, transpose_b=False),
    shapes.block_matmul: _nothing,
    places.top_shape: _top_places,
    places.true_shape: _nothing,
    places.suppression_shape: _suppression,
    **dict.fromkeys((shapes.cast, shapes.transpose, shapes.reduction, shapes.pad, shapes.unpad), _nothing),
    **dict.fromkeys((shapes.gather, shapes.one_hot, shapes.position, shapes.scan, shapes.packed_matmul), _nothing),
}
"""By shape rule. Each takes the result's shape, and then what the shape rule takes."""


def demands(op: Op) -> Iterator[tuple[Size, str]]:
    """Each with its error. They hold only if the operands' own have."""
    y, rule = op.output, RULES.get(PRIMITIVES[op.name].shape)
    if rule is None:
        raise InputError(f"{op.name} {y.name!r:.80} cannot take sizes that depend on data")
    what = f"{op.name} {y.name!r:.80}"
    yield from ((size * -1, f"{what} would have a negative size") for size in y.shape if isinstance(size, Dynamic))
    if isinstance(y.size, Dynamic):
        yield y.size + -(MAX_BYTES // ITEMSIZE[y.dtype]), f"{what} would be past the limit of 2^48 bytes"
    for excess in rule(y.shape, *[x.shape for x in op.inputs], **op.attributes):
        if isinstance(excess, Dynamic) or excess > 0:
            yield excess, f"the sizes in this call do not fit {what}"
