"""Lays quantised weights out in the panels that `IntegerConv` and `BlockMatMul` read. Their meanings undo this."""

from typing import Any

import numpy as np

from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.ir.shapes import PANEL
from kernelyard.orchestrator.ops.integers import has_near_taps

_MOST_PAIR = 128
"""255 times this still fits 16 bits."""


def _in_panels(x: Array) -> Array:
    """The first axis becomes panels, and their columns go last."""
    spare = -len(x) % PANEL
    x = np.concatenate([x, np.zeros((spare, *x.shape[1:]), x.dtype)]) if spare else x
    return np.moveaxis(x.reshape(-1, PANEL, *x.shape[1:]), 1, -1)


def _in_words(x: Array) -> Array:
    """Four bytes of the last axis at a time."""
    words = np.zeros((*x.shape[:-1], -(-x.shape[-1] // 4)), np.int32)
    words.view(np.int8)[..., : x.shape[-1]] = x
    return words


def integer_panels(weights: Array, zeros: Array, groups: int, **slide: Any) -> tuple[Array, dict[str, Any]]:
    """From OHWI bytes and each filter's zero point: the panels, and the attributes that describe them."""
    filters, height, width, channels = weights.shape
    zeros = zeros.astype(np.int32)
    if weights.dtype == np.uint8:
        weights, zeros = (weights ^ 128).view(np.int8), zeros - 128
    if depthwise := channels == 1 and filters == groups > 1 and has_near_taps(**slide):
        words, groups = _in_words(weights[..., 0]).swapaxes(1, 2).reshape(filters, -1), 1
    else:
        words = _in_words(weights.reshape(filters, -1))
    codes = np.ascontiguousarray(words).view(np.int8)
    pairs = codes[:, ::2].astype(np.int16) + codes[:, 1::2]
    lines = np.column_stack([pairs.sum(1, np.int32), zeros, words])
    panels = np.concatenate([_in_panels(group) for group in np.split(lines, groups)])
    mild = bool(max(pairs.max(), -pairs.min()) <= _MOST_PAIR)
    form = {"filters": filters, "window": (height, width), "depthwise": depthwise, "centred": not zeros.any()}
    return np.ascontiguousarray(panels).reshape(len(panels), -1).view(np.uint8), form | {"mild": mild}


def _narrowest(scales: Array) -> tuple[Array, str]:
    """Scales that were made from 16-bit weights often fit 16 bits exactly."""
    bits = scales.view(np.uint32)
    if not (bits & 0xFFFF).any():
        return (bits >> 16).astype(np.uint16), "bfloat16"
    with np.errstate(over="ignore"):
        fits = not (bits & 0x1FFF).any() and np.array_equal(scales.astype(np.float16), scales)
    return (scales.astype(np.float16), "float16") if fits else (scales, "float32")


def block_panels(codes: Array, scales: Array, zeros: Array | None) -> tuple[Array, dict[str, Any]]:
    """From a row of packed codes for each column, and a scale and perhaps a zero point for each of its blocks."""
    columns, blocks = scales.shape
    scales, dtype = _narrowest(np.ascontiguousarray(scales))
    words = np.ascontiguousarray(codes).view(np.uint32).reshape(columns, blocks, -1)
    parts = [_in_panels(it) for it in (words, scales, zeros) if it is not None]
    record = [("", it.dtype, it.shape[2:]) for it in parts]
    panels = np.empty(parts[0].shape[:2], record)
    for name, part in zip(panels.dtype.names or (), parts, strict=True):
        panels[name] = part
    return panels.view(np.uint8), {"columns": columns, "scale_dtype": dtype, "has_zeros": zeros is not None}
