"""What a kernel costs on a target: from the bytes that it moves, its work, and its launch."""

import math
from collections import defaultdict
from collections.abc import Hashable
from itertools import chain, compress, count

from kernelyard.backends.costs import COSTS, Demand, Machine
from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.ir.graph import Node, Op, Tensor
from kernelyard.backends.ir.ops import PRIMITIVES
from kernelyard.backends.ir.sizes import Size, memoised, resolve
from kernelyard.backends.loops.kernel import NO_BUFFER, Binding, Kernel, Nest, NestBinding, combiner
from kernelyard.backends.loops.lower import lower
from kernelyard.lazy import NamedTuple

TYPICAL_DIMENSION = 128
"""What a dynamic dimension is taken to be."""

_FREE = ("scalar", "barrier", "product")
_REDUCTIONS = frozenset(filter(combiner, PRIMITIVES))


class Estimate(NamedTuple):
    seconds: float
    nests: int
    barriers: int


def estimate(node: Node, machine: Machine) -> Estimate:
    """The cost of a node as it would really be lowered, with the splits that its barriers would bring."""
    kernel, binding = lower(node)
    return Estimate(machine.seconds(demand(kernel, binding, machine)), len(kernel.nests), len(kernel.barriers()))


@memoised
def typical(size: Size) -> int:
    return size if isinstance(size, int) else max(resolve(size, defaultdict(lambda: TYPICAL_DIMENSION)), 0)


def demand(kernel: Kernel, binding: Binding, machine: Machine) -> Demand:
    parts = [_nest_demand(nest, bound, machine) for nest, bound in zip(kernel.nests, binding.nests, strict=True)]
    return Demand(*map(sum, zip(Demand(launches=1 + len(kernel.barriers())), *parts, strict=True)))


def _nest_demand(nest: Nest, bound: NestBinding, machine: Machine) -> Demand:
    sizes = [typical(size) for size in bound.sizes]
    points = math.prod(sizes)
    kept = math.prod(compress(sizes, map("k".__eq__, nest.axes)))
    moved = 0
    for buffer, dtype, steps in nest.accesses:
        if buffer != NO_BUFFER:
            moved += ITEMSIZE[dtype] * math.prod(compress(sizes, map("0".__ne__, steps)))
    # A value is computed at every point, unless it is the same along the last axis or follows only from reductions.
    everywhere: list[bool] = []
    after_reduction: list[bool] = []
    work, stitched = 0, False
    for op, _, operands, source in nest.values:
        own = op == "product" or (op in ("load", "gather", "position") and nest.accesses[source].steps[-1] != "0")
        varies, follows, reduces = own, False, op in _REDUCTIONS
        for operand in operands:
            varies |= everywhere[operand]
            follows |= after_reduction[operand]
        stitched |= varies and follows and nest.axes[-1] == "r"
        everywhere.append(varies and not reduces)
        after_reduction.append(follows or reduces)
        if op not in _FREE:
            work += COSTS.get(op, 1) * (points if varies else kept if follows else points // max(sizes[-1], 1))
    multiplications = 0
    if nest.product and bound.geometry:
        batch, rows, columns, depth = map(typical, bound.geometry[:4])
        multiplications = batch * rows * columns * depth
        moved += batch * (rows + columns) * depth * ITEMSIZE[nest.product.dtype]
    if nest.product and bound.attention:
        batch, heads, key_heads, queries, keys, features, value_features = map(typical, bound.attention[:7])
        multiplications = batch * heads * queries * keys * (features + value_features)
        elements = heads * queries * features + key_heads * keys * (features + value_features)
        moved += batch * elements * ITEMSIZE[nest.product.dtype]
    idle = max(machine.stitched_rows / max(kept, 1), 1) if stitched else 1
    unfilled = max(machine.scan_lanes / max(sizes[-1], 1), 1) if "s" in nest.axes else 1
    return Demand(0, 1, moved * idle, work * idle * unfilled, multiplications)


class Estimates:
    """Remembers costs by structure, for one pass over one graph, so that identical layers are lowered once."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._known: dict[Hashable, Estimate] = {}
        self._rows = _Rows()

    def of(self, node: Node) -> Estimate:
        if not node.outputs:
            return Estimate(0, 0, 0)
        if (known := self._known.get(key := self.structure(node))) is None:
            known = self._known[key] = estimate(node, self.machine)
        return known

    def structure(self, node: Node) -> Hashable:
        """Each op's signature, and each tensor as the place where it first comes up."""
        signatures, tensors = zip(*map(self._rows.__getitem__, node.ops), strict=True)
        first: dict[Tensor, int] = {}
        return signatures, tuple(map(first.setdefault, chain(*tensors, node.outputs), count()))


class _Rows(dict[Op, tuple[int, tuple[Tensor, ...]]]):
    """For each op, a number for all of it that bears on a cost, and its tensors. Of values, only an exponent does."""

    def __init__(self) -> None:
        self._signatures: dict[Hashable, int] = {}

    def __missing__(self, op: Op) -> tuple[int, tuple[Tensor, ...]]:
        tensors = (*op.inputs, op.output)
        power = op.inputs[1].value if op.name == "Pow" else None
        signature = (
            op.name,
            power.tobytes() if power is not None and not power.ndim else None,
            *op.attributes.items(),
            *[(x.dtype, x.shape, x.value is not None and x.value.ndim == 0) for x in tensors],
        )
        row = self[op] = self._signatures.setdefault(signature, len(self._signatures)), tensors
        return row
