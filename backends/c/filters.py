"""A convolution's constant filters as the bands that native/convolutions.c reads where they lie."""

from collections.abc import Sequence

import numpy as np

from kernelyard.backends.c.isa import Isa
from kernelyard.backends.ir.graph import Tensor
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.loops.kernel import Geometry, Product
from kernelyard.backends.plan.packing import Packing

_BAND = 16  # as in native/convolutions.h


def filter_bands(product: Product, geometry: Geometry, buffers: Sequence[Tensor], isa: Isa) -> Packing | None:
    """For float32 filters that are a whole tensor. The layout is the same on every processor."""
    if product.op != "Conv2D" or product.dtype != "float32" or product.encoding:
        return None
    groups, filters, depth, channels = geometry.batch, geometry.columns, geometry.depth, geometry.left_strides[0]
    if geometry.placing[-1] != 0 or groups * filters * depth != buffers[product.right].size:
        return None
    assert isinstance(filters, int) and isinstance(channels, int)
    if channels <= filters < _BAND and _BAND % filters == 0:  # small groups share bands: see native/depthwise.c
        groups, filters = 1, groups * filters
    arguments = groups, filters, channels, geometry.right_strides[1] != 1
    return Packing(geometry._replace(panel=_BAND), (product.right,), _bands, arguments)


def _bands(weights: Array, groups: int, filters: int, channels: int, taps_last: bool) -> list[Array]:
    """By group, band, tap, channel and filter. Zeros fill each group's last band."""
    if taps_last:
        weights = weights.reshape(groups, filters, channels, -1).swapaxes(2, 3)
    weights = weights.reshape(groups, filters, -1, channels)
    if filters % _BAND:
        weights = np.pad(weights, [(0, 0), (0, -filters % _BAND), (0, 0), (0, 0)])
    return [weights.reshape(-1, _BAND, *weights.shape[2:]).transpose(0, 2, 3, 1)]
