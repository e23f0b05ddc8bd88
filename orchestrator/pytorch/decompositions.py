"""The ops that are rewritten as other aten ops while AOTAutograd traces.

Tracing a decomposition is slow, so what models use most has a lowering instead.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch._decomp import get_decompositions

DECOMPOSED = """
    _adaptive_avg_pool2d addcdiv addcmul aminmax binary_cross_entropy binary_cross_entropy_backward
    binary_cross_entropy_with_logits celu channel_shuffle count_nonzero deg2rad elu_backward eye frac glu glu_backward
    hardshrink hardsigmoid_backward hardswish_backward heaviside huber_loss huber_loss_backward lerp linspace
    log_sigmoid_backward log_sigmoid_forward logaddexp logit mish_backward mse_loss mse_loss_backward nan_to_num nansum
    native_group_norm_backward nll_loss2d_backward nll_loss2d_forward nll_loss_backward nll_loss_forward pixel_shuffle
    pixel_unshuffle _prelu_kernel _prelu_kernel_backward rad2deg reflection_pad1d reflection_pad2d replication_pad1d
    replication_pad2d roll sinc smooth_l1_loss smooth_l1_loss_backward softplus_backward softshrink
    _weight_norm_interface xlogy
""".split()  # noqa: SIM905


def _dropout(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """The mask is drawn as eager draws it on the CPU, but without reading `x`, so it is ready before the program."""
    if x.device.type != "cpu" or train is False or not 0 < p < 1:
        return NotImplemented
    like = torch.empty_like(x)
    blank = torch.empty_strided(like.shape, like.stride(), dtype=torch.bool, device=x.device)
    mask = torch.ops.aten.bernoulli.p(blank, 1 - p)
    return x * mask * (1 / (1 - p)), mask


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    table = get_decompositions([getattr(torch.ops.aten, name) for name in DECOMPOSED])
    return {**table, torch.ops.aten.native_dropout.default: _dropout}
