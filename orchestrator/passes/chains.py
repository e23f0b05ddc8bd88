"""Splits chains of convolutions over devices, or into strips on one, and records what became of each."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace

from kernelyard.backends.costs import Machine
from kernelyard.backends.ir.graph import Graph, Node, Op, Tensor
from kernelyard.lazy import NamedTuple, dataclass
from kernelyard.orchestrator.passes.epilogues import Chain, find_chains
from kernelyard.orchestrator.passes.parts import Indivisible, Part, PartWriter, by_channels, by_rows
from kernelyard.orchestrator.passes.split import Placed, placed_nodes
from kernelyard.orchestrator.passes.strips import Strips


class ChainDecision(NamedTuple):
    """A chain's parts, which are strips unless they are `on_devices`; or why it has none."""

    chain: Chain
    parts: Sequence[Part] = ()
    on_devices: bool = False
    reason: str = ""


@dataclass
class ChainSplitter:
    """Divides one graph, and keeps a decision for each of its chains. Several `shares` rule out `strips`."""

    shares: tuple[int, ...] = (1,)
    strips: Strips | None = None
    decisions: list[ChainDecision] = field(default_factory=list)

    def divide(self, graph: Graph, machine: Machine) -> tuple[Graph, set[Node]]:
        """The graph, and those of its nodes that are parts. Each is yet to be cut into kernels."""
        chains = [] if graph.shares else find_chains(graph.ops, graph.results)
        if not chains:
            return graph, set()
        views = _views(graph, chains)
        written: dict[Chain, list[list[Op]]] = {}
        joins: dict[Chain, Op] = {}
        for chain in chains:
            try:
                parts = self._parts(chain, machine)
                written[chain] = [PartWriter(chain, part, views).ops for part in parts]
            except Indivisible as error:
                self.decisions.append(ChainDecision(chain, reason=str(error)))
                continue
            self.decisions.append(ChainDecision(chain, parts, len(self.shares) > 1))
            results = tuple(ops[-1].output for ops in written[chain])
            joins[chain] = Op("Concat", results, {"axis": parts[0].axis}, chain[-1][-1].output)
        if not written:
            return graph, set()
        spread = len(self.shares) > 1
        nodes = placed_nodes(list(_groups(graph, written, joins, spread)), graph.results)
        ends = {ops[-1] for its in written.values() for ops in its}
        graph = replace(graph, nodes=tuple(nodes), shares=self.shares if spread else ())
        return graph, {node for node in nodes if node.ops[-1] in ends}

    def _parts(self, chain: Chain, machine: Machine) -> list[Part]:
        if len(self.shares) == 1:
            if not self.strips:
                raise Indivisible("there is one device")
            return self.strips.divide(chain, machine)
        if len(chain) > 1:
            return by_rows(chain, self.shares)
        try:
            return by_channels(chain[0][0], self.shares)
        except Indivisible as error:
            with suppress(Indivisible):
                return by_rows(chain, self.shares)
            raise Indivisible(f"{error}, and its rows cannot be split either") from None


def _views(graph: Graph, chains: Sequence[Chain]) -> dict[Tensor, Op]:
    """Those that parts may look through: not a chain's own, nor a transposed image that others need in memory."""
    linked = {op for chain in chains for link in chain for op in link}
    weights = {link[0].inputs[1] for chain in chains for link in chain}
    uses = Counter(x for op in graph.ops for x in op.inputs)
    return {
        op.output: op
        for op in graph.ops
        if (op.name == "Reshape" and op not in linked)
        or (op.name == "Transpose" and (uses[op.output] == 1 or op.output in weights))
    }


def _groups(
    graph: Graph, written: Mapping[Chain, list[list[Op]]], joins: Mapping[Chain, Op], spread: bool
) -> Iterator[Placed]:
    """A chain's parts and join stand in the node that ended it, after just those of its ops that they need."""
    gone = {op for chain in written for link in chain for op in link}
    ends = {chain[-1][-1]: chain for chain in written}
    for node in graph.nodes:
        left = {op.output: op for op in node.ops if op not in gone}
        ranks = {op: rank for rank, op in enumerate(node.ops)}
        for chain in (ends[op] for op in node.ops if op in ends):
            needed, stack = [], [x for ops in written[chain] for op in ops for x in op.inputs]
            while stack:
                if op := left.pop(stack.pop(), None):
                    needed.append(op)
                    stack += op.inputs
            name = joins[chain].output.name
            yield node.name, sorted(needed, key=ranks.__getitem__), None
            for place, ops in enumerate(written[chain]):
                yield f"{name}_part{place}", ops, place if spread else None
            yield f"{name}_join", [joins[chain]], None
        yield node.name, list(left.values()), None
