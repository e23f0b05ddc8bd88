"""The range that a nest counts through, and how a reduction or product in it shapes that range."""

from typing import Self

from kernelyard.backends.ir.graph import Op
from kernelyard.backends.ir.ops import Kind
from kernelyard.backends.ir.sizes import Size, product, quotient
from kernelyard.backends.loops import index
from kernelyard.backends.loops.index import Index
from kernelyard.lazy import dataclass


@dataclass(frozen=True)
class Domain:
    """Two reductions can share a loop when their domains are equal."""

    size: Size
    kept: Index | None = None
    """The index of the reductions' results, in a nest that reduces."""
    product: Op | None = None
    sequential: bool = False
    """Whether the axes outside `kept` are scanned in order, rather than reduced."""

    @classmethod
    def of(cls, op: Op) -> Self:
        """The domain in which a reduction, scan, scatter, sort or product is computed."""
        if op.kind is Kind.PRODUCT:
            return cls(op.output.size, product=op)
        x = op.inputs[0]
        axes = op.attributes.get("axes", [op.attributes.get("axis", int(op.kind is Kind.SORT))])
        result = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        kept = index.remap(index.flat(x.size), index.broadcasting(x.shape, result))
        return cls(x.size, kept, sequential=op.kind is not Kind.REDUCTION)

    def index_of(self, size: Size) -> Index | None:
        """The index of a result with `size` elements, if this domain can make one."""
        if size == self.size:
            return index.flat(size)
        if self.kept is not None and not self.sequential and size == product(term.size for term in self.kept):
            return self.kept
        return None

    @property
    def columns(self) -> Size:
        """The length of the last axis, which is never cut, in a product's nest; else 1."""
        return self.product.output.shape[-1] if self.product else 1

    def cuts(self) -> set[Size]:
        """Where the count is cut whatever the nest computes."""
        return {1, self.size, self.columns} | index.cuts(self.kept or ())

    def allows(self, cut: Size) -> bool:
        return cut == 1 or quotient(cut, self.columns) is not None
