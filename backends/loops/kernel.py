"""A kernel's canonical form, which has no sizes, and the binding that supplies them."""

from __future__ import annotations

import json
from collections.abc import Mapping

import xxhash

from kernelyard.backends.base.forks import cached_property
from kernelyard.backends.ir.graph import Op, Tensor
from kernelyard.backends.ir.ops import PRIMITIVES
from kernelyard.backends.ir.sizes import Size, resolve
from kernelyard.lazy import NamedTuple, dataclass

NO_BUFFER = -1
SCATTERS = {"scatter": "Add", "scatter_prod": "Mul", "scatter_max": "Maximum", "scatter_min": "Minimum"}
"""The op that each kind of scatter repeats."""
SCATTERING = (*SCATTERS, "put")
_LEADING_OPS = 4


class Access(NamedTuple):
    """An element of a buffer for each point of a nest. With `NO_BUFFER`, it is only a position."""

    buffer: int
    dtype: str
    steps: str
    """How the position moves along each axis: not at all (`0`), by one element (`1`), or by a bound stride (`n`)."""


class Value(NamedTuple):
    """One step of a nest's body: an elementwise, reducing or scanning primitive, or one of the following.

    `load` reads access number `source`; `position` is that access's position; `scalar` is bound scalar number `source`;
    `to_float16` and `to_bfloat16` round; `product` is the nest's matrix product or convolution. `gather` reads access
    `source`, moved by its first operand (an index) times its third (a stride), if the index is within its second.
    `barrier` has no result: it says that buffer `source`, which another nest writes, must be complete first.

    A scan (`CumSum`, `CumProd`) runs along the `s` axes. So does `scatter`, whose operands are a value and then a
    gather's three, and which is only ever stored: its store first zeroes the access at every index within the length,
    then adds the value at the index, unless that is negative or too large. The other `SCATTERS` start from their op's
    identity, and repeat that op. `put` replaces what is at the index. It starts from a fifth operand, if it has one.
    Otherwise it first copies the rows of access `source`, unless they lie where it stores.

    `sort` too is only ever stored, alone in a sequential nest. Its operands are the load of a row's first key, the
    row's length and a count. The row that starts at its store's access gets so many of the least keys, and then zeros.
    """

    op: str
    dtype: str
    operands: tuple[int, ...] = ()
    source: int = 0


class Store(NamedTuple):
    """Writes a value to an access: at each point or, if `kept`, once for each point of the kept axes."""

    access: int
    value: int
    kept: bool


class Encoding(NamedTuple):
    """How a `PackedMatMul` stores its right operand, and the buffers of that operand's scales and zero points."""

    dtype: str
    bits: int
    transposed: bool
    zero_form: str
    scales: int
    zeros: int


class Attending(NamedTuple):
    """The rest of an `Attention`, whose left operand is its queries and whose right its keys. See the op's meaning."""

    values: int
    mask: int
    """A buffer, or `NO_BUFFER`."""
    mask_dtype: str
    capped: bool
    causal: bool
    zeroed: str
    logsumexp: bool
    backward: tuple[int, ...] = ()
    """For an `AttentionGrad`, the buffers of its last three operands. The last two are dense."""

    @property
    def buffers(self) -> tuple[int, ...]:
        return self.values, *self.backward, *(() if self.mask == NO_BUFFER else (self.mask,))


class Product(NamedTuple):
    """A matrix product or convolution of two buffers. Its columns are the nest's last axis, and its rows the others."""

    op: str
    left: int
    right: int
    dtype: str
    encoding: Encoding | None = None
    attending: Attending | None = None
    zero: int = NO_BUFFER
    """The zero points of a product in integers, or the limits of a `Suppression`."""

    @property
    def buffers(self) -> tuple[int, ...]:
        if self.attending:
            return self.left, self.right, *self.attending.buffers
        if self.zero != NO_BUFFER:
            return self.left, self.right, self.zero
        return self.left, self.right, *(self.encoding[-2:] if self.encoding else ())


class Nest(NamedTuple):
    """One perfect loop nest. All its reductions run over the same axes."""

    axes: str
    """A letter for each axis, outermost first: `k` for kept, `r` for reduced, `s` for sequential.

    A nest has no `r` if it has an `s`, and then its last axis is kept.
    """
    accesses: tuple[Access, ...]
    values: tuple[Value, ...]
    stores: tuple[Store, ...]
    product: Product | None


@dataclass(frozen=True)
class Kernel:
    """What a backend compiles: loop nests over numbered buffers.

    The nests are independent of each other, unless one reads a buffer that another writes, which takes a barrier.
    Values are also numbered through the whole kernel, nest after nest; that is how a backend names parts of it.
    """

    nests: tuple[Nest, ...]
    variant: str = ""
    """The backend's choice among schedules, where the best one depends on the sizes."""
    basic: bool = False
    """Asks for the plainest code: the last resort for a single op that did not compile."""

    @cached_property
    def ops(self) -> tuple[str, ...]:
        """The primitives that it computes."""
        return tuple(
            nest.product.op if nest.product and value.op == "product" else value.op
            for nest in self.nests
            for value in nest.values
            if value.op in PRIMITIVES or value.op == "product"
        )

    @cached_property
    def name(self) -> str:
        """The leading ops, and a hash of the canonical JSON."""
        canonical = json.dumps([self.nests, self.variant, self.basic], separators=(",", ":"))
        return "_".join([*(self.ops[:_LEADING_OPS] or ["Copy"]), xxhash.xxh3_128_hexdigest(canonical.encode())])

    @property
    def value_count(self) -> int:
        return sum(len(nest.values) for nest in self.nests)

    def barriers(self) -> list[int]:
        """One barrier value for each buffer that passes between nests, in the order of their writing."""
        if len(self.nests) < 2:
            return []
        writer = {
            nest.accesses[store.access].buffer: place for place, nest in enumerate(self.nests) for store in nest.stores
        }
        readers: dict[int, int] = {}
        for number, value in enumerate(value for nest in self.nests for value in nest.values):
            if value.op == "barrier":
                readers.setdefault(value.source, number)
        return [readers[buffer] for buffer in sorted(readers, key=writer.__getitem__)]


class Geometry(NamedTuple):
    """A product: `batch` matrices of `rows` by `columns`, each summed over `depth`. Strides in elements."""

    batch: Size
    rows: Size
    columns: Size
    depth: Size
    left_strides: tuple[Size, Size, Size]
    """Along batch, rows and depth."""
    right_strides: tuple[Size, Size, Size]
    """Along batch, depth and columns. In a convolution, the depth's is along the channels: 1, or if the window's taps
    come last in memory, their number."""
    panel: int
    """If not 0, the right operand is stored as row-major panels of this many columns. If negative, it has been
    packed, in a layout that the backend knows by this number."""
    placing: tuple[Size, Size, Size, Size, Size]
    """The batch strides hold within runs of so many matrices; then each operand's stride between runs; then each
    operand's offset."""
    window: tuple[Size, ...] = ()
    """For a convolution, whose batch is its groups: the image's height, width and channels, then the output's size, the
    window's, the stride, the dilation and the leading padding, each as height and width."""
    packing: tuple[Size, ...] = ()
    """For a quantised right operand, whose strides count codes: the depth of a block, then the strides of the scales
    and of the zero points, each along blocks and columns. For an `IntegerConv` or a `BlockMatMul`, whose `panel` is a
    panel's bytes: the attributes that describe its weights. For an `IntegerMatMul`: the bit that makes its right
    operand signed, and whether each column has a zero point. For the `PLACES`, which have no depth: the length of a
    row, the classes of an image, and the op's bool attribute."""


class AttentionGeometry(NamedTuple):
    """An attention, whose nest has a row for each query of each head of the batch."""

    batch: Size
    heads: Size
    key_heads: Size
    queries: Size
    keys: Size
    features: Size
    value_features: Size
    query: tuple[Size, ...]
    """In elements: the offset, and the strides along batch, heads, positions and features. Any may be 0."""
    key: tuple[Size, ...]
    value: tuple[Size, ...]
    mask: tuple[Size, ...]
    """Its last two axes are the queries and the keys."""
    scale: int
    """This and the next two are a float32's bits. Here, -1 stands for 1/√features, when that is dynamic."""
    softcap: int
    fill: int
    upstream: tuple[Size, ...] = ()
    """For an `AttentionGrad`, where the result's gradient lies."""


class NestBinding(NamedTuple):
    """The numbers that one nest is called with."""

    sizes: tuple[Size, ...]
    placements: tuple[tuple[Size, ...], ...]
    """For each access, in elements: its offset, then its stride along each axis."""
    scalars: tuple[Size, ...]
    """Each as its bits, read as a signed 64-bit integer."""
    geometry: Geometry | None
    attention: AttentionGeometry | None = None
    """Which an attention has in place of a `geometry`."""

    def numbers(self, dimensions: Mapping[str, int]) -> list[int]:
        """All of the above in order, flattened, with dynamic sizes resolved."""
        flat = list(self.sizes)
        for part in (*self.placements, self.scalars, *(self.geometry or self.attention or ())):
            flat += part if isinstance(part, tuple) else (part,)
        return [size if isinstance(size, int) else resolve(size, dimensions) for size in flat]


@dataclass(frozen=True)
class Binding:
    """What ties a kernel to one fused node."""

    buffers: tuple[Tensor, ...]
    nests: tuple[NestBinding, ...]
    origins: tuple[Op | None, ...]
    """For each value of the kernel, the op that it came from."""

    def can_overwrite(self, kernel: Kernel, output: Tensor, old: Tensor) -> bool:
        """Whether `output` may go to the memory of `old`: each element is read only where it is also written."""
        reads: set[object] = set()
        writes: set[object] = set()
        for place, (nest, bound) in enumerate(zip(kernel.nests, self.nests, strict=True)):
            if nest.product and old in [self.buffers[number] for number in nest.product.buffers]:
                return False
            for value in nest.values:
                if value.op in ("load", "gather") and self._tensor(nest, value.source) is old:
                    reads.add((place, value.op == "gather" or bound.placements[value.source]))
            for access, number, _ in nest.stores:
                base = copied_by(nest.values[number])
                if base is not None and self._tensor(nest, base) is old and self._tensor(nest, access) is not output:
                    return False
            if "s" in nest.axes and any(value.op in SCATTERING for value in nest.values):
                writes.add((place, False))
            writes |= {
                (place, bound.placements[s.access]) for s in nest.stores if self._tensor(nest, s.access) is output
            }
        return not reads or (len(reads) == 1 and reads == writes)

    def _tensor(self, nest: Nest, access: int) -> Tensor:
        return self.buffers[nest.accesses[access].buffer]


def copied_by(value: Value) -> int | None:
    """The access whose rows a `put` starts from, if there is one."""
    return value.source if value.op == "put" and len(value.operands) == 4 else None


def combiner(op: str) -> str | None:
    """The op that a reduction repeats; None for any other value."""
    return PRIMITIVES[op].combiner if op in PRIMITIVES else None


def running(op: str) -> str:
    """The op that a scan repeats; empty for any other value."""
    return (PRIMITIVES[op].running or "") if op in PRIMITIVES else ""
