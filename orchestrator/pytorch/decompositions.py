"""The ops that are rewritten as other aten ops while AOTAutograd traces.

Tracing a decomposition is slow, so what models use most has a lowering instead.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm
from torch.nn import functional

_BY_PYTORCH = """
    _adaptive_avg_pool2d addcdiv addcmul addmv addr aminmax binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits celu channel_shuffle count_nonzero deg2rad elu_backward eye frac glu glu_backward
    hardshrink hardsigmoid_backward hardswish_backward heaviside huber_loss huber_loss_backward im2col lerp linalg_cross
    linspace log_sigmoid_backward log_sigmoid_forward logaddexp logaddexp2 logit mish_backward mse_loss
    mse_loss_backward nan_to_num nansum native_group_norm_backward nll_loss2d_backward nll_loss2d_forward
    nll_loss_backward nll_loss_forward pixel_shuffle pixel_unshuffle _prelu_kernel _prelu_kernel_backward rad2deg
    reflection_pad1d reflection_pad2d reflection_pad3d renorm replication_pad1d replication_pad2d replication_pad3d roll
    rot90 sinc smooth_l1_loss smooth_l1_loss_backward soft_margin_loss soft_margin_loss_backward softplus_backward
    softshrink special_entr special_xlog1py _weight_norm_interface xlogy
""".split()  # noqa: SIM905


def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    """The mask is drawn as on eager's CPU, in memory order, but without `x`: so it is ready before the program."""
    if x.device.type != "cpu" or train is False or not 0 < p < 1:
        return NotImplemented
    order, _ = compute_elementwise_output_logical_to_physical_perm(x)
    blank = torch.empty([x.shape[axis] for axis in order], dtype=torch.bool, device=x.device)
    mask = torch.ops.aten.bernoulli.p(blank, 1 - p).permute([order.index(axis) for axis in range(x.ndim)])
    return x * mask * (1 / (1 - p)), mask


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    weight: Tensor,
    bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> Any:
    """What `nn.MultiheadAttention` calls in inference. A mask hides where it is not 0; one of type 1 hides keys."""
    if query.is_nested or query.device.type != "cpu":
        return NotImplemented
    parts = zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    query, key, value = (torch.unflatten(functional.linear(*part), 2, (heads, -1)).transpose(1, 2) for part in parts)
    scores = query @ key.mT * (width // heads) ** -0.5
    if mask is not None:
        scores = scores.masked_fill(
            (mask[:, None, None] if mask_type == 1 and mask.ndim == 2 else mask) != 0, -torch.inf
        )
    weights = scores.softmax(3)
    result = functional.linear((weights @ value).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average_weights else weights) if need_weights else None


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Any:
    """What `nn.TransformerEncoderLayer` calls in inference."""
    if x.is_nested or x.device.type != "cpu":
        return NotImplemented
    projections, (use_gelu, norm_first, epsilon), norms, feed = rest[:4], rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(x: Tensor) -> Any:
        weight, bias, out_weight, out_bias = projections
        return _multi_head_attention(
            x, x, x, width, heads, weight, bias, out_weight, out_bias, mask, False, False, mask_type
        )[0]

    def feed_forward(x: Tensor) -> Any:
        hidden = functional.linear(x, *feed[:2])
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), *feed[2:])

    for block, (weight, bias) in (attend, norms[:2]), (feed_forward, norms[2:]):
        norm = partial(functional.layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=epsilon)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x.contiguous()


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    return {
        **get_decompositions([getattr(aten, name) for name in _BY_PYTORCH]),
        aten.native_dropout.default: _dropout,
        aten._native_multi_head_attention.default: _multi_head_attention,
        aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    }
