"""Matrix products of any rank and dtype, and convolutions over any number of axes, whose channels come last."""

from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.ops import PRIMITIVES
from kernelyard.backends.ir.shapes import broadcast
from kernelyard.backends.ir.sizes import Dynamic, may_equal, product
from kernelyard.orchestrator.ops.algebra import floor_div
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.pooling import Slide
from kernelyard.orchestrator.ops.slicing import Cut, cut, padded


def matmul(g: Writer, a: Value, b: Value) -> Any:
    """NumPy's. All that is multiplied by one matrix makes one product."""
    if not a.shape or not b.shape or not may_equal(a.shape[-1], b.shape[-2:][0]):
        raise InputError(f"shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    if product(b.shape[:-2]) == 1:
        a = g.reshape(a, [product(a.shape[:-1]), a.shape[-1]])
        b = g.reshape(b, [b.shape[-2:][0], product(columns)])
    else:
        shared = product(a.shape[:-2]) == 1
        a = g.reshape(a, [product(rows), a.shape[-1]]) if shared else g.expand(a, [*batch, 1, 1])
        b = b if shared else g.expand(b, [*batch, 1, 1])
    if a.dtype in PRIMITIVES["MatMul"].dtypes:
        return g.reshape(g.MatMul(a, b), [*batch, *rows, *columns])
    # With one depth for both, a depth of 1 is refused instead of broadcast.
    terms = g.reshape(a, [*a.shape, 1]) * g.reshape(b, [*b.shape[:-2], 1, a.shape[-1], b.shape[-1]])
    return g.reshape(g.ReduceSum(terms, axis=-2), [*batch, *rows, *columns])


def convolved(g: Writer, x: Value, weights: Value, slides: list[Slide], groups: int, dtype: str | None = None) -> Any:
    """Any number of spatial axes, from convolutions over two. The result's `dtype` may be wider than the operands'."""
    if len(slides) > 2 or any(isinstance(it, Dynamic) for slide in slides for it in (slide.head, slide.tail)):
        x = padded(g, x, [0, *(it.head for it in slides), 0], [0, *(it.tail for it in slides), 0])
        slides = [it._replace(head=0, tail=0) for it in slides]
    if len(slides) == 1:
        x, weights = (g.reshape(it, [it.shape[0], 1, *it.shape[1:]]) for it in (x, weights))
        y = convolved(g, x, weights, [Slide(1, 1, 1, 0, 0), *slides], groups, dtype)
        return g.reshape(y, [y.shape[0], *y.shape[2:]])
    if len(slides) == 2:
        pads = [it for slide in slides for it in (slide.head, slide.tail)]
        steps = {"stride": [it.stride for it in slides], "dilation": [it.dilation for it in slides]}
        return g.Conv2D(x, weights, **steps, pad_list=pads, groups=groups, dtype=dtype)
    outer, *inner = slides
    depth, parts = floor_div(x.shape[1] + -outer.span, outer.stride) + 1, []
    for tap in range(outer.taps):
        planes = cut(g, x, {1: Cut(tap * outer.dilation, depth, outer.stride)})
        taps = g.reshape(cut(g, weights, {1: Cut(tap, 1)}), [weights.shape[0], *weights.shape[2:]])
        planes = g.reshape(planes, [x.shape[0] * depth, *x.shape[2:]])
        parts.append(convolved(g, planes, taps, inner, groups, "float32"))
    return g.cast(g.reshape(g.AddN(*parts), [x.shape[0], depth, *parts[0].shape[1:]]), dtype or x.dtype)
