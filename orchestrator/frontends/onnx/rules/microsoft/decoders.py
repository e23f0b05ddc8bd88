"""What ONNX Runtime's model builder writes for a decoder: rotary embeddings, and attention over a cache."""

import math
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.sizes import Size
from kernelyard.orchestrator.frontends.onnx.rules.microsoft.attention import (
    heads_first,
    merge_heads,
    parts,
    split_heads,
)
from kernelyard.orchestrator.frontends.onnx.rules.microsoft.table import microsoft, refuse
from kernelyard.orchestrator.frontends.onnx.tracing.writer import ModelWriter
from kernelyard.orchestrator.ops.algebra import floor_div
from kernelyard.orchestrator.ops.expression import Value
from kernelyard.orchestrator.ops.slicing import Cut, cut

_PAST_THE_TABLE = "a position is past the end of its table of {} rotations"


def _angles(g: ModelWriter, positions: Value, cos: Value, sin: Value, heads_axis: int) -> list[Any]:
    """For a matrix of positions, with an axis to broadcast over the heads."""
    shape = [*positions.shape, cos.shape[1]]
    shape.insert(heads_axis, 1)
    return [g.reshape(g.Gather(table, positions, axis=0), shape) for table in (cos, sin)]


def _guard_positions(g: ModelWriter, positions: Value, cos: Value, more: Size = 0) -> None:
    g.guards.between(positions, 0, cos.shape[0] + -1 + more * -1, _PAST_THE_TABLE.format(cos.shape[0]))


@microsoft("RotaryEmbedding")
def rotary_embedding(
    g: ModelWriter,
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Any:
    """A lone position is that of the first token."""
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    flat = len(x.shape) == 3
    heads = num_heads or floor_div(x.shape[-1], 2 * cos.shape[1])
    turning = split_heads(g, x, g.static(heads, "the number of heads")) if flat else x
    if len(positions.shape) < 2:
        length = x.shape[-2]
        _guard_positions(g, positions, cos, length + -1)
        positions = g.reshape(positions, [1, 1]) + g.count(length)
    else:
        _guard_positions(g, positions, cos)
    angles = _angles(g, positions, cos, sin, 2 if flat else 1)
    if rotary_embedding_dim:
        g.guards.at_most(rotary_embedding_dim // 2, cos.shape[1], "its tables have too few angles")
        angles = [cut(g, it, {3: Cut(0, rotary_embedding_dim // 2)}) for it in angles]
    return g.reshape(g.nn.Rotary(turning, *angles, interleaved=bool(interleaved)), x.shape)


def _cache(g: ModelWriter, past: Value | None, new: Value, cached: Value, length: Size) -> Any:
    """For each row of the batch: its `cached` old positions, the new ones, and zeros. `new` has its heads third."""
    batch, count, heads, width = new.shape
    shape, places = [batch, heads, length], g.count(length)

    def picked(x: Value, places: Value, limit: Any, strides: list[Size], step: Size) -> Any:
        rows = batch * x.shape[1] * x.shape[2]
        at = g.Position(shape=shape, strides=[*strides, 0]) + places * step
        return g.Gather(g.reshape(x, [rows, width]), g.Select(g.LogicalAnd(places >= 0, places < limit), at, rows))

    fresh = picked(new, places - cached, count, [count * heads, 1], heads)
    if past is None:
        return fresh
    held = past.shape[2]
    old = picked(g.reshape(past, [batch, heads, held, width]), places, cached, [heads * held, held], 1)
    return g.Select(g.reshape(places < cached, [batch, 1, length, 1]), old, fresh)


@microsoft("GroupQueryAttention")
def group_query_attention(
    g: ModelWriter,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_norm_epsilon: float = 1e-6,  # only for the weights of q_norm and k_norm
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> Any:
    """`seqlens_k` has the place of each row's last token. A cache may be longer than its contents, and then stays so.

    In a first prompt, only the first of the `position_ids` counts.
    """
    refuse(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE", k_scale=k_scale, v_scale=v_scale)
    refuse(kv_cache_bit_width=kv_cache_bit_width, sliding_window_cache=sliding_window_cache, qk_output=qk_output)
    refuse(q_norm_weight=q_norm_weight, k_norm_weight=k_norm_weight, query_seqlens=query_seqlens)
    if key is None or value is None:
        width = floor_div(query.shape[2], num_heads + 2 * kv_num_heads)
        query, key, value = parts(g, query, [it * width for it in (num_heads, kv_num_heads, kv_num_heads)])
    query, key, value = split_heads(g, query, num_heads), *(split_heads(g, x, kv_num_heads) for x in (key, value))
    if (past_key is None) != (past_value is None):
        raise InputError("it needs both past keys and past values, or neither")

    (batch, count, *_), [total] = query.shape, g.sizes(total_sequence_length)
    key, value = (g.reshape(x, [batch, count, kv_num_heads, x.shape[3]]) for x in (key, value))
    held = 0 if past_key is None else past_key.shape[2]
    length, most = g.algebra.maximum(total, held), g.algebra.minimum(total, held + count)
    g.guards.at_most(count, total, "the total length is less than the number of new tokens")
    g.guards.between(seqlens_k, 0, most + -1, "a sequence's length does not fit its cache and new tokens")
    ends = g.cast(g.reshape(seqlens_k, [batch, 1, 1]), "int64") + 1
    cached = g.Maximum(ends - count, 0)
    places = g.reshape(cached, [batch, 1]) + g.count(count)

    if do_rotary:
        if cos is None or sin is None:
            raise InputError("do_rotary needs tables of cosines and sines")
        if position_ids is None:
            g.guards.at_most(total, cos.shape[0], _PAST_THE_TABLE.format(cos.shape[0]))
        else:
            following = g.window(position_ids, [1, 1], [0, 0]) + g.count(count)
            position_ids = g.Select(g.number(total, "int64") == count, following, position_ids)
            _guard_positions(g, position_ids, cos)
        angles = _angles(g, places if position_ids is None else position_ids, cos, sin, 2)
        query, key = (g.nn.Rotary(x, *angles, interleaved=bool(rotary_interleaved)) for x in (query, key))
    key, value = _cache(g, past_key, key, cached, length), _cache(g, past_value, value, cached, length)

    places, ends = g.reshape(places, [batch, 1, count, 1]), g.reshape(ends, [batch, 1, 1, 1])
    visible = g.Minimum(places + 1, ends) if causal else ends
    mask = g.cast(visible, "int32") if local_window_size < 0 and attention_bias is None else g.count(total) < visible
    mask = g.LogicalAnd(mask, places - g.count(total) < local_window_size) if local_window_size >= 0 else mask
    if attention_bias is not None:
        g.guards.at_most(total, attention_bias.shape[3], "its attention bias is shorter than the total length")
        mask = g.Select(mask, cut(g, attention_bias, {3: Cut(0, total)}), -math.inf)
    seen = (cut(g, x, {2: Cut(0, total)}) for x in (key, value))
    y, logsumexp = g.nn.Attention(heads_first(g, query), *seen, mask, scale=scale or None, softcap=softcap)
    if head_sink is not None or smooth_softmax == 1:  # one more score in each softmax, with no value
        excess = logsumexp if head_sink is None else logsumexp - g.on_axis(g.widened(head_sink), 1, 3)
        y = g.cast(g.widened(y) * g.reshape(g.Sigmoid(excess), [*excess.shape, 1]), y.dtype)
    return merge_heads(g, y), key, value
