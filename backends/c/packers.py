"""The layouts in which the C routines would rather read constant weights."""

from collections.abc import Callable, Sequence

from kernelyard.backends.c.backend import CBackend
from kernelyard.backends.c.filters import filter_bands
from kernelyard.backends.c.isa import Isa
from kernelyard.backends.c.panels import float_panels
from kernelyard.backends.ir.graph import Tensor
from kernelyard.backends.loops.kernel import Geometry, Product
from kernelyard.backends.plan.packing import Packing

PACKERS: tuple[Callable[[Product, Geometry, Sequence[Tensor], Isa], Packing | None], ...] = (
    float_panels,
    filter_bands,
)
"""The first that has a packing for a product decides."""


def packing(backend: CBackend, product: Product, geometry: Geometry, buffers: Sequence[Tensor]) -> Packing | None:
    """A `Packer`, once it is given the backend."""
    return next(filter(None, (packer(product, geometry, buffers, backend.isa) for packer in PACKERS)), None)
