"""How an attention reads its operands: where they lie, behind the views that one stride for each axis can express."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kernelyard.backends.ir.graph import Op, Tensor
from kernelyard.backends.ir.sizes import Size, dense_strides, derive
from kernelyard.backends.loops import index
from kernelyard.backends.loops.factors import views_of
from kernelyard.backends.loops.kernel import NO_BUFFER, Attending, AttentionGeometry
from kernelyard.backends.loops.roots import behind_reshapes

_NOWHERE = (0,) * 5
_PLAIN: dict[str, Any] = {"softcap": 0, "fill": None, "zeroed": "hidden", "logsumexp": False}
"""What the gradients have no attributes for."""


def attention_operands(op: Op, producers: Mapping[Tensor, Op]) -> tuple[tuple[Tensor, ...], AttentionGeometry]:
    """The tensors that must be in memory, and the sizes and strides in them. A mask that hides nothing is left out."""
    (query, key, value, mask, *backward), how = op.inputs, _PLAIN | dict(op.attributes)
    operands = [_placed(x, x.shape, producers) for x in (query, key, value)]
    if not (mask.dtype == "bool" and (given := behind_reshapes(mask, producers)).is_scalar and given.value):
        operands.append(_placed(mask, (*query.shape[:3], key.shape[2]), producers))
    sources, places = zip(*operands, strict=True)
    batch, heads, queries, features = query.shape
    scale = features**-0.5 if how["scale"] is None and isinstance(features, int) and features else how["scale"]
    sizes = batch, heads, key.shape[1], queries, key.shape[2], features, value.shape[3]
    fill = how["fill"] if how["fill"] is not None else -np.inf if mask.dtype in ("bool", "int32") else np.nan
    floats = -1 if scale is None else _bits(scale), _bits(how["softcap"]), _bits(fill)
    geometry = AttentionGeometry._make([*sizes, *(*places, _NOWHERE)[:4], *floats, ()])
    if not backward:
        return sources, geometry
    upstream, place = _placed(backward[0], backward[0].shape, producers)
    return (*sources, upstream, *backward[1:]), geometry._replace(upstream=place)


def attending(op: Op, values: int, *buffers: int) -> Attending:
    """The buffers are the mask's, if it is read, and then those of the further operands."""
    how, masks = _PLAIN | dict(op.attributes), len(buffers) - len(op.inputs[4:])
    form = bool(how["softcap"]), how["causal"], how["zeroed"], how["logsumexp"]
    return Attending(values, buffers[0] if masks else NO_BUFFER, op.inputs[3].dtype, *form, buffers[masks:])


def _bits(number: float) -> int:
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.uint32))


def _placed(x: Tensor, whole: tuple[Size, ...], producers: Mapping[Tensor, Op]) -> tuple[Tensor, tuple[Size, ...]]:
    """The source, and the offset and strides, of a tensor that is broadcast to the shape `whole`."""
    places, [first, *others] = dense_strides(x.shape), views_of(x, producers)
    source, offset, strides = first.source, first.offset, places
    for view in others:
        if index.cuts(view.at) <= {*places, x.size}:
            source, offset, strides = view.source, view.offset, tuple(index.stride_at(view.at, it) for it in places)
    moves = (
        0 if own == 1 else 1 if own == size else derive("differ", own, 1)
        for own, size in zip(x.shape, whole, strict=True)
    )
    return source, (offset, *(stride * it for stride, it in zip(strides, moves, strict=True)))
