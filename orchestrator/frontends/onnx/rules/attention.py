"""Attention: ONNX's layouts, caches and masks, around the library's op."""

import math
from functools import reduce
from typing import Any

from kernelyard.backends.ir.dtypes import computed_in
from kernelyard.backends.ir.sizes import Size
from kernelyard.orchestrator.frontends.onnx.package import TensorProto
from kernelyard.orchestrator.frontends.onnx.rules.table import rule
from kernelyard.orchestrator.frontends.onnx.tracing.dtypes import dtype_of
from kernelyard.orchestrator.frontends.onnx.tracing.writer import ModelWriter, Subgraph
from kernelyard.orchestrator.ops.algebra import floor_div, minus
from kernelyard.orchestrator.ops.attention import for_each_head
from kernelyard.orchestrator.ops.expression import Value
from kernelyard.orchestrator.ops.products import matmul
from kernelyard.orchestrator.ops.slicing import padded


def _by_head(g: ModelWriter, x: Value, heads: int) -> Any:
    batch, length, width = x.shape
    return g.transpose(g.reshape(x, [batch, length, heads, floor_div(width, heads)]), [0, 2, 1, 3])


def _lengthened(g: ModelWriter, mask: Value, keys: Size) -> Any:
    """The keys that a mask does not reach are hidden."""
    *rest, length = mask.shape
    none, missing = [0] * len(rest), g.algebra.maximum(minus(keys, length), 0)
    mask = padded(g, mask, [*none, 0], [*none, missing], False if mask.dtype == "bool" else -math.inf)
    return g.reshape(mask, [*rest, keys])


@rule("Attention")
def attention(
    g: ModelWriter,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    lengths: Value | None = None,
    *,
    is_causal: int,
    softcap: float,
    qk_matmul_output_mode: int,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softmax_precision: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> Any:
    """ONNX's function body serves where the scores are returned or in float64, and explains bad input.

    It serves float16 too, since ONNX's own tests hold that to its rounding at each step.
    """
    flat, cached = len(query.shape) == 3, past_key is not None
    usual = (
        {query.dtype, value.dtype} <= {"float32", "bfloat16"}
        and softmax_precision != TensorProto.DOUBLE
        and (mask is None or mask.dtype in ("bool", query.dtype))
        and flat == bool(q_num_heads) == bool(kv_num_heads)
        and cached == (past_value is not None)
        and not (cached and lengths is not None)
        and min(left_window_size, right_window_size) >= -1
    )
    if g.results > 3 or not usual:
        return NotImplemented
    if flat:
        query, key, value = _by_head(g, query, q_num_heads), *(_by_head(g, x, kv_num_heads) for x in (key, value))
    if cached:
        key, value = g.Concat(past_key, key, axis=2), g.Concat(past_value, value, axis=2)
    queries, keys = query.shape[2], key.shape[2]
    mask = _lengthened(g, mask, keys) if mask is not None and g.version >= 24 else mask

    # How far each key lies ahead of each query. The queries follow the cache, or end with the keys that count.
    ahead = g.Position(shape=[queries, keys], strides=[-1, 1], offset=0 if past_key is None else past_key.shape[2] * -1)
    seen = []
    if lengths is not None:
        ahead = ahead - (g.on_axis(lengths, 0, 4) - queries)
        seen.append(g.count(keys) < g.on_axis(lengths, 0, 4))
    causal = bool(is_causal) and not cached and lengths is None and (mask is None or mask.dtype == "bool")
    seen += [ahead <= 0] if is_causal and not causal else []
    seen += [ahead <= right_window_size] if right_window_size >= 0 else []
    seen += [ahead >= -left_window_size] if left_window_size >= 0 else []
    if is_causal and past_key is not None and mask is None and len(seen) == 1:
        mask = g.Position(shape=[queries, 1], strides=[1, 0], offset=past_key.shape[2] + 1, dtype="int32")
    elif seen and (mask is None or mask.dtype == "bool"):
        mask = reduce(g.LogicalAnd, seen if mask is None else [mask, *seen])
    elif seen:
        mask = g.Select(reduce(g.LogicalAnd, seen), mask, -math.inf)

    y, _ = g.nn.Attention(query, key, value, mask, causal=causal, scale=scale, softcap=softcap)
    if mask is not None and mask.dtype == query.dtype:  # a row that sees nothing is 0, even if its scores overflowed
        y = g.Select(g.ReduceMax(mask, axis=-1, keep_dims=True) == -math.inf, 0, y)
    if flat:
        y = g.reshape(g.transpose(y, [0, 2, 1, 3]), [y.shape[0], queries, q_num_heads * y.shape[3]])
    return y, key, value


@rule("ai.onnx.preview.FlexAttention")
def flex_attention(
    g: ModelWriter,
    query: Value,
    key: Value,
    value: Value,
    *,
    scale: float | None = None,
    softmax_precision: int = 0,
    score_mod: Subgraph | None = None,
    prob_mod: Subgraph | None = None,
) -> Any:
    """The two subgraphs each see a whole tensor of scores."""
    wide = computed_in(query.dtype)
    key, value = (g.widened(for_each_head(g, x, query)) for x in (key, value))
    factor = g.Rsqrt(g.number(query.shape[3], wide)) if scale is None else scale
    scores = matmul(g, g.widened(query), g.transpose(key, [0, 1, 3, 2])) * factor
    scores = g.cast(scores, dtype_of(softmax_precision) if softmax_precision else wide)
    [scores] = score_mod.write(scores) if score_mod else [scores]
    shares = g.Softmax(scores, axis=-1)
    [shares] = prob_mod.write(shares) if prob_mod else [shares]
    return g.cast(matmul(g, g.cast(shares, wide), value), query.dtype)
