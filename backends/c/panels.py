"""A matrix of constant floats as the panels that native/matrices.c reads where they lie."""

from collections.abc import Sequence

import numpy as np

from kernelyard.backends.c.isa import Isa
from kernelyard.backends.ir.graph import Tensor
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.loops.kernel import Geometry, Product
from kernelyard.backends.plan.packing import Packing

_WIDTH = 16  # LINE in native/matrices.h
_LEAST_ELEMENTS = 2**10


def float_panels(product: Product, geometry: Geometry, buffers: Sequence[Tensor], isa: Isa) -> Packing | None:
    """For a float32 product that has one whole matrix on its right. The layout is the same on every processor."""
    depth, columns, size = geometry.depth, geometry.columns, buffers[product.right].size
    if product.op != "MatMul" or product.dtype != "float32" or geometry.panel:
        return None
    if not (isinstance(depth, int) and isinstance(columns, int) and depth * columns == size):
        return None
    (between, *strides), (*_, outer, _, offset) = geometry.right_strides, geometry.placing
    whole = offset == 0 and (geometry.batch == 1 or between == outer == 0) and strides in ([columns, 1], [1, depth])
    if not whole or columns < _WIDTH or depth * columns < _LEAST_ELEMENTS:
        return None
    packed = geometry._replace(right_strides=(0, columns, 1), panel=-_WIDTH)
    return Packing(packed, (product.right,), _panels, (depth, columns, strides[1] != 1))


def _panels(weights: Array, depth: int, columns: int, transposed: bool) -> list[Array]:
    matrix = weights.reshape(columns, depth).T if transposed else weights.reshape(depth, columns)
    whole = columns - columns % _WIDTH
    panels = matrix[:, :whole].reshape(depth, -1, _WIDTH).swapaxes(0, 1)
    if whole == columns:
        return [panels]
    padded = np.zeros((len(panels) + 1, depth, _WIDTH), weights.dtype)
    padded[:-1], padded[-1, :, : columns - whole] = panels, matrix[:, whole:]
    return [padded]
