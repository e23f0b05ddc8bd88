"""Cuts a fused node that could not be built into smaller ones."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from kernelyard.backends.api import Failure, Rejected, Split
from kernelyard.backends.ir.graph import Node, Op, Tensor, fused_nodes
from kernelyard.backends.ir.ops import ATTENTIONS, Kind
from kernelyard.orchestrator.ops.attention import attention_in_parts
from kernelyard.orchestrator.ops.call import Call
from kernelyard.orchestrator.ops.expression import Writer

Placed = tuple[str, Sequence[Op], int | None]
"""A name, some ops and their device."""


def can_split(node: Node) -> bool:
    return len(node.ops) > 1 or node.ops[0].name in ATTENTIONS


def split(node: Node, origins: Sequence[Op | None], failure: Failure) -> list[Node]:
    """As the backend asked, or around the op at fault, or else in halves. A lone attention becomes its parts.

    The pieces are in topological order. `origins` maps the kernel's values to ops.
    """
    if len(node.ops) == 1:
        return _in_parts(node)
    seeds: list[list[Op]] = []
    if isinstance(failure, Split):
        seeds = [[op for value in piece if (op := origins[value])] for piece in failure.pieces]
    elif isinstance(failure, Rejected) and failure.culprit is not None and (culprit := origins[failure.culprit]):
        seeds = [[op for op in node.ops if op.output in culprit.inputs], [culprit]]
    pieces = partition(node, seeds)
    return pieces if len(pieces) > 1 else partition(node, [node.ops[: len(node.ops) // 2]])


def _in_parts(node: Node) -> list[Node]:
    [op], y = node.ops, node.ops[0].output
    call = Call([], {}, y.name, op.origin)
    made = attention_in_parts(Writer(call), op).tensor
    ops = (*call.ops, Op("Reshape", (made,), {"shape": y.shape}, y, op.origin))
    return partition(replace(node, ops=ops), [[it] for it in ops if it.kind is Kind.PRODUCT])


def partition(node: Node, seeds: Iterable[Sequence[Op]]) -> list[Node]:
    """A piece for each group of ops, with whatever they need that no earlier piece has; then one for the rest."""
    producers = {op.output: op for op in node.ops}
    places: dict[Op, int] = {}
    groups: list[list[Op]] = []
    for seed in (*seeds, node.ops):
        stack = list(seed)
        while stack:
            if (op := stack.pop()) not in places:
                places[op] = len(groups)
                stack += [producers[x] for x in op.inputs if x in producers]
        groups.append([])
    for op in node.ops:
        groups[places[op]].append(op)
    return placed_nodes([(node.name, ops, node.device) for ops in groups], node.outputs)


def placed_nodes(groups: Sequence[Placed], results: Iterable[Tensor]) -> list[Node]:
    """As `fused_nodes`, with each node on its group's device."""
    devices = {op: device for _, ops, device in groups if device is not None for op in ops}
    nodes = fused_nodes([(name, ops) for name, ops, _ in groups], results)
    return [replace(node, device=devices.get(node.ops[0])) for node in nodes] if devices else nodes
