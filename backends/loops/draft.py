"""A nest while it is being built, and its numbering into canonical form."""

from dataclasses import field

from kernelyard.backends.ir.dtypes import SUB_BYTE
from kernelyard.backends.ir.graph import Op, Tensor
from kernelyard.backends.ir.ops import ATTENTIONS, PLACES
from kernelyard.backends.ir.sizes import Shape, Size
from kernelyard.backends.loops import index
from kernelyard.backends.loops.attention import attending
from kernelyard.backends.loops.domain import Domain
from kernelyard.backends.loops.index import Index
from kernelyard.backends.loops.kernel import (
    NO_BUFFER,
    Access,
    AttentionGeometry,
    Encoding,
    Geometry,
    Nest,
    NestBinding,
    Product,
    Store,
    Value,
)
from kernelyard.lazy import NamedTuple, dataclass


class Place(NamedTuple):
    """An access before the nest's axes are known."""

    buffer: Tensor | None
    dtype: str
    at: Index
    offset: Size = 0


class Scalar(NamedTuple):
    """A bound number. Equal ones stay apart, or the kernel would depend on their values."""

    bits: Size
    owner: object


class Step(NamedTuple):
    """A value before it is numbered."""

    op: str
    dtype: str
    operands: tuple[int, ...] = ()
    source: Place | Scalar | Tensor | None = None


@dataclass
class Draft:
    """Steps in the order of their making. Those that no store needs are left out of the finished nest."""

    domain: Domain
    steps: list[Step] = field(default_factory=list)
    origins: list[Op | None] = field(default_factory=list)
    stores: list[tuple[Place, int, bool]] = field(default_factory=list)
    factors: tuple[Tensor, ...] = ()
    """The buffers that the domain's product multiplies."""
    geometry: Geometry | None = None
    attention: AttentionGeometry | None = None
    _numbers: dict[Step, int] = field(default_factory=dict)

    def add(self, step: Step, origin: Op | None = None) -> int:
        """The number of a step, which is made only once."""
        if step.op in ("Maximum", "Minimum") and _is_nan(self.steps[step.operands[1]]):
            step = step._replace(op="Add")
        number = self._numbers.setdefault(step, len(self.steps))
        if number == len(self.steps):
            self.steps.append(step)
            self.origins.append(origin)
        return number

    def live(self) -> list[int]:
        """The steps that the stores need."""
        needed = {number for _, number, _ in self.stores}
        for number in reversed(range(len(self.steps))):
            if number in needed or self.steps[number].op == "barrier":
                needed.update((number, *self.steps[number].operands))
        return sorted(needed)

    def finish(self, buffers: dict[Tensor, int]) -> tuple[Nest, NestBinding, list[Op | None]]:
        """The nest, its numbers and each value's origin. `buffers` is extended in order of first use."""
        numbers = {old: new for new, old in enumerate(self.live())}
        places: dict[Place, int] = {}
        scalars: list[Size] = []
        values = []

        def buffer(tensor: Tensor | None) -> int:
            return NO_BUFFER if tensor is None else buffers.setdefault(tensor, len(buffers))

        for op, dtype, operands, source in map(self.steps.__getitem__, numbers):
            if isinstance(source, Place):
                number = places.setdefault(source, len(places))
            elif isinstance(source, Scalar):
                number = len(scalars)
                scalars.append(source.bits)
            else:
                number = buffer(source) if source else 0
            values.append(Value(op, _held_as(dtype), tuple([numbers[operand] for operand in operands]), number))
        stores = [Store(places.setdefault(at, len(places)), numbers[old], kept) for at, old, kept in self.stores]
        letters, sizes, strides = self._axes([place.at for place in places])
        accesses = [
            Access(buffer(place.buffer), _held_as(place.dtype), "".join(str(s) if s in (0, 1) else "n" for s in along))
            for place, along in zip(places, strides, strict=True)
        ]
        placements = tuple((place.offset, *along) for place, along in zip(places, strides, strict=True))
        made = self.domain.product if self.factors else None
        factors = [buffer(factor) for factor in self.factors]
        product = _product(made, factors) if made else None
        return (
            Nest(letters, tuple(accesses), tuple(values), tuple(stores), product),
            NestBinding(sizes, placements, tuple(scalars), self.geometry, self.attention),
            [self.origins[old] for old in numbers],
        )

    def _axes(self, indices: list[Index]) -> tuple[str, tuple[Size, ...], list[list[Size]]]:
        """The axes' letters and sizes, and each index's strides."""
        axes = index.axes_between(self.domain.cuts().union(*map(index.cuts, indices)))
        kept = self.domain.kept
        letters = "".join("k" if kept is None or index.stride_at(kept, place) != 0 else "r" for place, _ in axes)
        sizes = tuple(size for _, size in axes)
        strides = [[index.stride_at(at, place) for place, _ in axes] for at in indices]
        if self.domain.sequential:
            return _kept_last(letters, sizes, strides)
        if not axes or (self.domain.product and self.domain.columns == 1):
            # Along an axis of length 1 any stride will do, and this one makes the same kernel as other lengths.
            return letters + "k", (*sizes, 1), [[*along, 1] for along in strides]
        return letters, sizes, strides


def _is_nan(step: Step) -> bool:
    """No backend sees such a float32 scalar as the second operand of `Maximum` or `Minimum`, so none need check."""
    bits = step.source.bits if isinstance(step.source, Scalar) and step.dtype == "float32" else 0
    return isinstance(bits, int) and bits & 0x7FFFFFFF > 0x7F800000


def _held_as(dtype: str) -> str:
    """No backend sees a dtype that is narrower than a byte."""
    return "uint8" if dtype in SUB_BYTE else dtype


def _product(op: Op, buffers: list[int]) -> Product:
    left, right, *parameters = buffers
    if op.name in ATTENTIONS:
        return Product(op.name, left, right, op.inputs[0].dtype, attending=attending(op, *parameters))
    if op.name in PLACES:
        return Product(op.name, left, right, "float32", zero=parameters[0] if parameters else NO_BUFFER)
    if op.output.dtype == "int32":
        return Product(op.name, left, right, op.inputs[0].dtype, zero=parameters[0])
    form = (op.attributes.get(*it) for it in (("bits", 8), ("transpose_b", True), ("zero_form", "float")))
    encoding = Encoding._make([op.inputs[1].dtype, *form, *parameters]) if parameters else None
    return Product(op.name, left, right, op.inputs[0].dtype, encoding)


def _kept_last(letters: str, sizes: Shape, strides: list[list[Size]]) -> tuple[str, Shape, list[list[Size]]]:
    """A sequential nest is vectorised across a kept axis, so one goes last. It has an axis of each kind."""
    for missing in sorted({"k", "s"} - set(letters := letters.replace("r", "s"))):
        letters, sizes, strides = letters + missing, (*sizes, 1), [[*along, 1] for along in strides]
    last = letters.rindex("k")
    order = sorted(range(len(letters)), key=lambda axis: (axis == last, letters[axis]))
    return (
        "".join(letters[axis] for axis in order),
        tuple(sizes[axis] for axis in order),
        [[along[axis] for axis in order] for along in strides],
    )
