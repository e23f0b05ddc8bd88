"""Moves transposes through the ops that work in any order of axes, until they cancel.

Such ops form regions, and a region is computed in one order. Each tries the few orders that the transposes round it
suggest, and keeps one only if it leaves no more transposes, and no more elements transposed. So the time is linear.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from kernelyard.backends.ir.graph import Graph, Op, Tensor, apply, fused_nodes
from kernelyard.backends.ir.ops import Kind
from kernelyard.backends.ir.sizes import dense_strides, quotient
from kernelyard.orchestrator.passes.cost import typical
from kernelyard.orchestrator.passes.simplify import simplify

Order = tuple[int, ...]
"""Axes of a tensor, as a transpose lists them."""

_MOST_TRIALS = 4
_FREE_KINDS = (Kind.ELEMENTWISE, Kind.JOIN, Kind.REDUCTION, Kind.SCAN)
_FREE_VIEWS = ("BroadcastTo", "UnPad")
_ATTRIBUTES: dict[str, Callable[[Any, Order], Any]] = {
    **dict.fromkeys(("shape", "head", "tail"), lambda values, order: tuple(values[axis] for axis in order)),
    "axis": lambda axis, order: order.index(axis),
    "axes": lambda axes, order: tuple(sorted(map(order.index, axes))),
}


def lay_out(graph: Graph) -> Graph:
    """A simplified graph with fewer transposes, and with each convolution next to its epilogue."""
    ops = graph.ops
    if not any(op.name in ("Transpose", "Conv2D") for op in ops):
        return graph
    costs = _TransposeCosts(ops)
    orders = {op: order for region in _regions(ops) if (order := costs.choose(region)) for op in region}
    if orders:
        graph = simplify(
            _with(graph, [new for op in ops for new in (_moved(op, orders[op]) if op in orders else [op])])
        )
    return _with(graph, list(_without_zero_pads(_without_idle_transposes(graph.ops))))


def _with(graph: Graph, ops: Sequence[Op]) -> Graph:
    return replace(graph, nodes=tuple(fused_nodes([("graph", ops)], graph.results)))


def _rank(op: Op) -> int:
    return len((op.inputs[0] if op.kind is Kind.REDUCTION else op.output).shape)


def _as_slice(op: Op) -> list[tuple[int, int]]:
    """Each axis's start and step, if the op is a window that keeps to its operand's axes."""
    x = op.inputs[0]
    if op.name != "Window" or len(x.shape) != len(op.output.shape) or x.size in (0, 1):
        return []
    offset = op.attributes["offset"]
    slices: list[tuple[int, int]] = []
    for size, dense, length, stride in zip(
        x.shape, dense_strides(x.shape), op.output.shape, op.attributes["strides"], strict=True
    ):
        if not isinstance(step := quotient(stride, dense) if stride != 0 else 0, int):
            return []
        if isinstance(offset, int) and isinstance(dense, int):
            start, offset = divmod(offset, dense)
        else:
            start, offset = (whole, 0) if isinstance(whole := quotient(offset, dense), int) else (0, offset)
        # What runs past the first axis is outside the tensor; past any other, it would carry into the one before.
        inside = isinstance(length, int) and isinstance(size, int) and 0 <= start + (length - 1) * step < size > start
        if slices and not (inside or (start, step, length) == (0, 1, size)):
            return []
        slices.append((start, step))
    return slices if offset == 0 else []


def _picks_along_axis(op: Op) -> bool:
    """Whether it is a lookup that keeps its table's axes, as in resizing."""
    return op.name == "Gather" and len(op.inputs[1].shape) == 1 and op.inputs[0].value is None


def _regions(ops: Sequence[Op]) -> list[list[Op]]:
    """Ops of one rank that work in any order, joined by the computed tensors of that rank."""
    free = [
        op for op in ops if op.kind in _FREE_KINDS or op.name in _FREE_VIEWS or _as_slice(op) or _picks_along_axis(op)
    ]
    made = {op.output for op in ops if op.output.size != 1}
    links = {op: [x for x in (*op.inputs, op.output) if x in made and len(x.shape) == _rank(op)] for op in free}
    touching = defaultdict(list)
    for op in free:
        for x in links[op]:
            touching[x].append(op)
    regions = []
    for op in free:
        region, stack = [], [op]
        while stack:
            if (op := stack.pop()) in links:
                region.append(op)
                stack += [other for x in links.pop(op) for other in touching.pop(x, ())]
        regions += [region] if region else []
    return regions


def _inverse(order: Sequence[int]) -> Order:
    """Also of some axes only, which are then numbered from 0."""
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def _of_operand(x: Tensor, order: Order) -> Order:
    """An op's order, in the axes of an operand that may have fewer."""
    missing = len(order) - len(x.shape)
    return tuple(axis - missing for axis in order if axis >= missing)


def _of_result(op: Op, order: Order) -> Order:
    dropped = () if op.attributes.get("keep_dims", True) else op.attributes["axes"]
    return _inverse(_inverse([axis for axis in order if axis not in dropped]))


def _in_memory(x: Tensor, order: Sequence[int]) -> Order:
    """Orders that differ only in axes of size 1 are the same in memory."""
    return tuple(axis for axis in order if x.shape[axis] != 1)


class _TransposeCosts:
    """The order in which each tensor is made, and those in which it is read. Each other one costs a transpose."""

    def __init__(self, ops: Sequence[Op]) -> None:
        self._convolved = {op.output for op in ops if op.name in ("Conv2D", "IntegerConv")}
        self._views: dict[Tensor, tuple[Tensor, Order]] = {}
        self._perms: defaultdict[Tensor, list[Order]] = defaultdict(list)
        self._made: dict[Tensor, Order] = {}
        self._read: defaultdict[Tensor, Counter[Order]] = defaultdict(Counter)
        for op in ops:
            if op.name == "Transpose":
                self._views[op.output] = op.inputs[0], op.attributes["perm"]
                self._perms[op.inputs[0]].append(op.attributes["perm"])
                continue
            for source, perm in map(self._view, op.inputs):
                self._read[source][_in_memory(source, perm)] += 1

    def choose(self, region: Sequence[Op]) -> Order | None:
        """Enter the region in its best order, and return that unless it is the stated one."""
        stated = tuple(range(_rank(region[0])))
        votes = Counter(order for order in self._suggestions(region) if len(order) == len(stated) and order != stated)
        if not votes:
            return None
        costs = {stated: self._cost(region, stated)}
        for order, _ in votes.most_common(_MOST_TRIALS):
            self._enter(region, stated, order)
            costs[order] = self._cost(region, order)
            self._enter(region, order, stated)
        best = min((order for order in costs if costs[order][1] <= costs[stated][1]), key=costs.__getitem__)
        self._enter(region, stated, best)
        return None if best == stated else best

    def _view(self, x: Tensor) -> tuple[Tensor, Order]:
        return self._views.get(x) or (x, tuple(range(len(x.shape))))

    def _order(self, source: Tensor) -> Order:
        return self._made.get(source) or tuple(range(len(source.shape)))

    def _suggestions(self, region: Sequence[Op]) -> Iterator[Order]:
        for op in region:
            yield from self._perms.get(op.output, ())
            for source, perm in map(self._view, op.inputs):
                yield tuple(map(perm.index, self._order(source)))

    def _reads(self, region: Sequence[Op], order: Order) -> Iterator[tuple[Tensor, Order]]:
        for op in region:
            for x in op.inputs:
                source, perm = self._view(x)
                yield source, tuple(perm[axis] for axis in _of_operand(x, order))

    def _enter(self, region: Sequence[Op], old: Order, new: Order) -> None:
        for order, change in ((old, -1), (new, 1)):
            for source, perm in self._reads(region, order):
                read, key = self._read[source], _in_memory(source, perm)
                read[key] += change
                if not read[key]:
                    del read[key]
        self._made.update((op.output, _of_result(op, new)) for op in region)

    def _cost(self, region: Sequence[Op], order: Order) -> tuple[int, int, int]:
        """Elements transposed, transposes, and convolutions parted from their epilogues. Constants are folded."""
        reads = list(self._reads(region, order))
        sources = {*(op.output for op in region), *(source for source, _ in reads if source.value is None)}
        counts = {x: len(self._read[x]) - (_in_memory(x, self._order(x)) in self._read[x]) for x in sources}
        parted = sum(source in self._convolved and perm != self._order(source) for source, perm in reads)
        return sum(typical(x.size) * count for x, count in counts.items()), sum(counts.values()), parted


def _moved(op: Op, order: Order) -> list[Op]:
    """The op in another order, between the transposes that keep its meaning."""
    ops: list[Op] = []

    def emit(name: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        ops.append(apply(name, inputs, op.output.name, op.origin, **attributes))
        return ops[-1].output

    def operand(x: Tensor) -> Tensor:
        if x.size == 1:
            return x
        shape = _ATTRIBUTES["shape"]((1,) * (len(order) - len(x.shape)) + x.shape, order)
        if x.is_scalar:
            return replace(x, shape=shape)
        return emit("Reshape", emit("Transpose", x, perm=_of_operand(x, order)), shape=shape)

    attributes = {key: _ATTRIBUTES[key](it, order) if key in _ATTRIBUTES else it for key, it in op.attributes.items()}
    operands = [operand(op.inputs[0]), op.inputs[1]] if op.name == "Gather" else [operand(x) for x in op.inputs]
    if slices := _as_slice(op):
        axes = list(zip((slices[axis] for axis in order), dense_strides(operands[0].shape), strict=True))
        attributes["strides"] = tuple(step * stride for (_, step), stride in axes)
        attributes["offset"] = sum(start * stride for (start, _), stride in axes)
    result = emit(op.name, *operands, **attributes)
    return [*ops, Op("Transpose", (result,), {"perm": _inverse(_of_result(op, order))}, op.output, op.origin)]


def _without_idle_transposes(ops: Sequence[Op]) -> Iterator[Op]:
    """A transpose that gives an order which is in memory already becomes a reshape, which a product reads in place."""
    present: dict[tuple[Tensor, Order], Tensor] = {}
    for op in ops:
        if op.name == "Transpose":
            x = op.inputs[0]
            order = _in_memory(x, op.attributes["perm"])
            same = x if list(order) == sorted(order) else present.setdefault((x, order), op.output)
            if same is not op.output:
                op = Op("Reshape", (same,), {"shape": op.output.shape}, op.output, op.origin)
        yield op


def _without_zero_pads(ops: Iterable[Op]) -> Iterator[Op]:
    """A convolution pads its own image with zeros, without a copy."""
    pads: dict[Tensor, Op] = {}
    for op in ops:
        if op.name == "Pad" and (fill := op.inputs[1].value) is not None and not any(fill.tobytes()):
            pads[op.output] = op
        elif op.name == "Conv2D" and (pad := pads.get(op.inputs[0])):
            batch, rows, columns, channels = zip(pad.attributes["head"], pad.attributes["tail"], strict=True)
            if not any(batch + channels):
                both = tuple(a + b for a, b in zip(op.attributes["pads"], rows + columns, strict=True))
                op = replace(op, inputs=(pad.inputs[0], *op.inputs[1:]), attributes={**op.attributes, "pads": both})
        yield op
