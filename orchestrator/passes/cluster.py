"""Gathers the ops that may be fused into clusters, and leaves each of the others as a node of its own."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from kernelyard.backends.base.errors import UsageError
from kernelyard.backends.ir.graph import Graph, Node, Op, Origin, Tensor
from kernelyard.lazy import dataclass
from kernelyard.orchestrator.ops.table import OPS, PRODUCT
from kernelyard.orchestrator.passes.split import Placed, placed_nodes


@dataclass(frozen=True)
class OpFilter:
    """Which stated ops are expanded into their neighbours and clustered with them."""

    level: int = PRODUCT
    only: Collection[str] = ()
    enabled: Collection[str] = ()
    disabled: Collection[str] = ()

    def __post_init__(self) -> None:
        if unknown := {*self.only, *self.enabled, *self.disabled} - OPS.keys():
            raise UsageError(f"there is no op {min(unknown)!r} to enable or disable")

    def admits(self, origin: Origin | None) -> bool:
        """`only` overrules the rest, and `disabled` overrules `enabled`. Ops that nobody stated always pass."""
        if origin is None or self.only:
            return origin is None or origin.name in self.only
        wanted = OPS[origin.name].level <= self.level or origin.name in self.enabled
        return wanted and origin.name not in self.disabled


def cluster(graph: Graph, ops: OpFilter) -> Graph:
    """A cluster is the admitted ops that follow equally many others, so no path leaves one and comes back."""
    if len(graph.nodes) == 1 and all(map(ops.admits, {op.origin for op in graph.ops})):
        return replace(graph, nodes=(replace(graph.nodes[0], name=f"{_name(graph.nodes[0])}_0"),))
    groups = [group for node in graph.nodes for group in _clusters(node, ops)]
    return replace(graph, nodes=tuple(placed_nodes(groups, graph.results)))


def _clusters(node: Node, ops: OpFilter) -> list[Placed]:
    alone: dict[Origin | None, list[Op]] = defaultdict(list)
    for op in node.ops:
        if not ops.admits(op.origin):
            alone[op.origin].append(op)
    # Clusters take the even stages, and lone ops the odd ones between.
    stages: dict[Tensor, int] = {}
    groups: dict[tuple[int, Origin | None], list[Op]] = defaultdict(list)
    for op in _whole_statements(node.ops, alone):
        members = alone.get(op.origin, [op])
        stage = max((stages.get(x, 0) for member in members for x in member.inputs), default=0)
        stage = stage | 1 if op.origin in alone else stage
        groups[stage, op.origin if op.origin in alone else None] += members
        stages.update((member.output, stage + (op.origin in alone)) for member in members)
    ordered = sorted(groups.items(), key=lambda item: item[0][0])
    name = _name(node)
    return [(origin.name if origin else f"{name}_{stage // 2}", its, node.device) for (stage, origin), its in ordered]


def _name(node: Node) -> str:
    return "cluster" if node.name == "graph" else node.name


def _whole_statements(ops: Sequence[Op], alone: dict[Origin | None, list[Op]]) -> list[Op]:
    """The ops, with each lone statement standing once, for all its primitives."""
    return [op for op in ops if op.origin not in alone or op is alone[op.origin][0]]
