"""Gathers the ops that may be fused into clusters, and leaves each of the others as a node of its own."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from kernelyard.backends.errors import UsageError
from kernelyard.backends.ir.graph import Graph, Op, Origin, Tensor, fused_nodes
from kernelyard.orchestrator.vocabulary.table import PRODUCT, VOCABULARY


@dataclass(frozen=True)
class OpFilter:
    """Which stated ops are expanded into their neighbours and clustered with them."""

    level: int = PRODUCT
    only: Collection[str] = ()
    enabled: Collection[str] = ()
    disabled: Collection[str] = ()

    def __post_init__(self) -> None:
        if unknown := {*self.only, *self.enabled, *self.disabled} - VOCABULARY.keys():
            raise UsageError(f"there is no op {min(unknown)!r} to enable or disable")

    def admits(self, origin: Origin | None) -> bool:
        """`only` overrules the rest, and `disabled` overrules `enabled`. Ops that nobody stated always pass."""
        if origin is None or self.only:
            return origin is None or origin.name in self.only
        wanted = VOCABULARY[origin.name].level <= self.level or origin.name in self.enabled
        return wanted and origin.name not in self.disabled


def cluster(graph: Graph, ops: OpFilter) -> Graph:
    """A cluster is the admitted ops that follow equally many others, so no path leaves one and comes back."""
    alone: dict[Origin | None, list[Op]] = defaultdict(list)
    for op in graph.ops:
        if not ops.admits(op.origin):
            alone[op.origin].append(op)
    # Clusters take the even stages, and lone ops the odd ones between.
    stages: dict[Tensor, int] = {}
    groups: dict[tuple[int, Origin | None], list[Op]] = defaultdict(list)
    for op in _whole_statements(graph.ops, alone):
        members = alone.get(op.origin, [op])
        stage = max((stages.get(x, 0) for member in members for x in member.inputs), default=0)
        stage = stage | 1 if op.origin in alone else stage
        groups[stage, op.origin if op.origin in alone else None] += members
        stages.update((member.output, stage + (op.origin in alone)) for member in members)
    ordered = sorted(groups.items(), key=lambda item: item[0][0])
    named = [(origin.name if origin else f"cluster_{stage // 2}", members) for (stage, origin), members in ordered]
    return replace(graph, nodes=tuple(fused_nodes(named, graph.results)))


def _whole_statements(ops: list[Op], alone: dict[Origin | None, list[Op]]) -> list[Op]:
    """The ops, with each lone statement standing once, for all its primitives."""
    return [op for op in ops if op.origin not in alone or op is alone[op.origin][0]]
