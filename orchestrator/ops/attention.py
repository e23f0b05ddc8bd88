"""Scaled dot-product attention. Its operands have the axes batch, heads, positions and features."""

import math
from collections.abc import Sequence
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.graph import Op, Tensor
from kernelyard.backends.ir.sizes import derive
from kernelyard.orchestrator.ops.call import Call
from kernelyard.orchestrator.ops.expanders import composite
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.reductions import masked_powers, summed
from kernelyard.orchestrator.ops.slicing import Cut, cut, flipped
from kernelyard.orchestrator.ops.table import OPS, PRODUCT, OpDefinition


def _product(g: Writer, a: Value, b: Value, **transposes: bool) -> Any:
    """In float32, so that a narrow result is rounded only once."""
    return g.MatMul(a, b, dtype="float32", **transposes)


def for_each_head(g: Writer, x: Value, query: Value) -> Any:
    """Keys or values, where several of the query's heads may share one."""
    if len(x.shape) != 4 or len(query.shape) != 4:
        raise InputError(f"shapes {list(query.shape)} and {list(x.shape)} must both have four axes")
    batch, heads, *rest = x.shape
    if heads == query.shape[1]:
        return x
    groups = derive("div", query.shape[1], heads)
    shared = g.BroadcastTo(g.Reshape(x, shape=[batch, heads, 1, *rest]), shape=[batch, heads, groups, *rest])
    return g.Reshape(shared, shape=[batch, query.shape[1], *rest])


def _scale(g: Writer, query: Value, scale: float | None) -> Any:
    return g.Rsqrt(g.Cast(query.shape[-1], dtype="float32")) if scale is None else scale


def _checked(mask: Tensor) -> Tensor:
    if mask.dtype == "int32" and mask.shape[-1:] not in ((), (1,)):
        raise InputError(f"an int32 mask counts each query's keys, so its last axis must be 1, not {mask.shape[-1]}")
    return mask


def _scores(
    g: Writer,
    query: Value,
    key: Value,
    mask: Value | None,
    causal: bool,
    scale: float | None,
    cap: float = 0,
    fill: float | None = None,
) -> Any:
    scores = _product(g, query, key, transpose_b=True) * _scale(g, query, scale)
    scores = g.Tanh(scores / cap) * cap if cap else scores
    if mask is not None and _checked(mask.tensor).dtype == "int32":
        mask = g.Position(shape=key.shape[2:3], strides=[1], dtype="int32") < mask
    if mask is not None and mask.dtype == "bool":
        scores = g.Select(mask, scores, -math.inf if fill is None else fill)
    elif mask is not None:
        term = g.cast(mask, "float32")
        scores = scores + term if fill is None else g.Select(term <= fill, term, scores + term)
    if causal:
        return g.Select(g.Position(shape=scores.shape[-2:], strides=[1, -1], dtype="int32") >= 0, scores, -math.inf)
    return scores


@composite("nn.Attention", level=PRODUCT, widen=False)
def attention(
    g: Writer,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float = 0,
) -> Any:
    """The result, and each row's log-sum-exp in float32. The division comes last, where there is least to divide."""
    key, value = (for_each_head(g, x, query) for x in (key, value))
    powers, total, most = masked_powers(g, _scores(g, query, key, mask, causal, scale, softcap), [3])
    y = _product(g, g.cast(powers, value.dtype), value) * (1 / total)
    return g.cast(y, query.dtype), g.Reshape(most + g.Log(total), shape=total.shape[:3])


def _primitive(call: Call) -> Tensor:
    call.expect(4)
    _checked(call.tensor(3))
    zeroed = call.attribute("zeroed", str, "none")
    if zeroed not in ("none", "hidden", "nan"):
        raise InputError(f"zeroed must be 'none', 'hidden' or 'nan', not {zeroed!r:.40}")
    attributes: dict[str, Any] = {name: call.attribute(name, float, None) for name in ("scale", "fill")}
    attributes |= {name: call.attribute(name, bool, False) for name in ("causal", "logsumexp")}
    softcap = call.attribute("softcap", float, 0.0)
    return call.emit("Attention", *map(call.tensor, range(4)), **attributes, softcap=softcap, zeroed=zeroed)


OPS["math.Attention"] = OpDefinition(_primitive, PRODUCT)


def attention_in_parts(g: Writer, op: Op) -> Any:
    """Either primitive as products and a softmax, for where its own kernel cannot be had."""
    if op.name == "AttentionGrad":
        return _gradients_in_parts(g, op)
    how = op.attributes
    query, key, value, mask = (Value(g, x) for x in op.inputs)
    key, value = (for_each_head(g, x, query) for x in (key, value))
    scores = _scores(g, query, key, mask, how["causal"], how["scale"], how["softcap"], how["fill"])
    if how["zeroed"] == "hidden":
        powers, total, most = masked_powers(g, scores, [3])
    else:
        powers = g.Exp(scores - (most := g.ReduceMax(scores, axis=3, keep_dims=True)))
        total = g.Maximum(summed(g, powers, [3]), 1)
    weights = powers * (1 / total)
    y = _product(g, g.Select(g.IsNan(weights), 0, weights) if how["zeroed"] == "nan" else weights, g.widened(value))
    return g.Concat(y, most + g.Log(total), axis=3) if how["logsumexp"] else y


@composite("nn.AttentionGrad", level=PRODUCT, widen=False)
def attention_grad(
    g: Writer,
    dy: Value,
    query: Value,
    shared_key: Value,
    shared_value: Value,
    y: Value,
    logsumexp: Value,
    mask: Value | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Any:
    """The gradients of the query, the keys and the values."""
    operands = query, shared_key, shared_value
    gradients = _gradients(g, operands, mask, dy, logsumexp, alignments(g, dy, y), causal=causal, scale=scale)
    return tuple(g.cast(it, x.dtype) for it, x in zip(gradients, operands, strict=True))


def alignments(g: Writer, dy: Value, y: Value) -> Any:
    """Each row's dot product with its gradient."""
    return summed(g, g.cast(dy, "float32") * g.cast(y, "float32"), [3], keep_dims=False)


def _gradients(
    g: Writer,
    operands: Sequence[Value],
    mask: Value | None,
    dy: Value,
    *of_rows: Value,
    causal: bool,
    scale: float | None,
) -> list[Any]:
    query, shared = operands[:2]
    key, value = (for_each_head(g, x, query) for x in operands[1:])
    logsumexp, alignment = (g.Reshape(x, shape=[*x.shape, 1]) for x in of_rows)
    weights = g.Exp(_scores(g, query, key, mask, causal, scale) - logsumexp)
    centred = _product(g, dy, value, transpose_b=True) - alignment
    dscores = g.cast(weights * centred * _scale(g, query, scale), query.dtype)

    def gathered(gradient: Value) -> Any:
        if (groups := derive("div", query.shape[1], shared.shape[1])) == 1:
            return gradient
        return g.ReduceSum(g.Reshape(gradient, shape=[*shared.shape[:2], groups, *gradient.shape[2:]]), axis=2)

    dkey = _product(g, dscores, query, transpose_a=True)
    dvalue = _product(g, g.cast(weights, dy.dtype), dy, transpose_a=True)
    return [_product(g, dscores, key), gathered(dkey), gathered(dvalue)]


def _gradients_primitive(call: Call) -> Tensor:
    call.expect(7)
    _checked(call.tensor(3))
    scale, causal = call.attribute("scale", float, None), call.attribute("causal", bool, False)
    return call.emit("AttentionGrad", *map(call.tensor, range(7)), scale=scale, causal=causal)


OPS["math.AttentionGrad"] = OpDefinition(_gradients_primitive, PRODUCT)


def _gradients_in_parts(g: Writer, op: Op) -> Any:
    query, key, value, *rest = (Value(g, x) for x in op.inputs)
    dquery, *others = _gradients(g, (query, key, value), *rest, **op.attributes)
    rows = derive("div", query.shape[1], key.shape[1]) * query.shape[2]
    return g.Concat(g.reshape(dquery, [*key.shape[:2], rows, query.shape[3]]), *others, axis=2)


@composite("nn.Rotary")
def rotary(g: Writer, x: Value, cos: Value, sin: Value, *, interleaved: bool = False) -> Any:
    """Turns pairs of the leading features, one pair for each angle. The pairs are neighbours, or else half apart."""
    if not x.shape or not cos.shape or cos.shape != sin.shape:
        raise InputError(
            f"cosines of shape {list(cos.shape)} and sines of shape {list(sin.shape)} cannot turn {x.tensor}"
        )
    *outer, width = x.shape
    half, last = cos.shape[-1], len(outer)
    if not g.algebra.at_least(width, 2 * half):
        raise InputError(f"{half} angles are too many for {width} features")
    pairs, one = ([half, 2], [half, 1]) if interleaved else ([2, half], [1, half])
    cos, sin = (g.reshape(it, [*it.shape[:-1], *one]) for it in (cos, sin))
    signs = g.constant([-1, 1] if interleaved else [[-1], [1]], x.dtype)
    turning = g.reshape(cut(g, x, {last: Cut(0, 2 * half)}), [*outer, *pairs])
    y = g.reshape(turning * cos + flipped(g, turning, last + interleaved) * (sin * signs), [*outer, 2 * half])
    return y if width == 2 * half else g.Concat(y, cut(g, x, {last: Cut(2 * half, width + -2 * half)}), axis=last)
