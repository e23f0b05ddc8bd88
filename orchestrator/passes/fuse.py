"""The passes between reading a graph and building it."""

from collections.abc import Callable, Collection

from kernelyard.backends.costs import Machine
from kernelyard.backends.ir.control import has_control
from kernelyard.backends.ir.graph import Graph, Node
from kernelyard.orchestrator.passes.attention import keep_attention
from kernelyard.orchestrator.passes.chains import ChainSplitter
from kernelyard.orchestrator.passes.cluster import OpFilter, cluster
from kernelyard.orchestrator.passes.cost_split import cost_split
from kernelyard.orchestrator.passes.expand import expand
from kernelyard.orchestrator.passes.gradients import keep_filter_gradients
from kernelyard.orchestrator.passes.integers import multiply_integers
from kernelyard.orchestrator.passes.layout import lay_out
from kernelyard.orchestrator.passes.outputs import write_outputs_once
from kernelyard.orchestrator.passes.places import keep_top_places
from kernelyard.orchestrator.passes.runs import by_runs
from kernelyard.orchestrator.passes.sections import in_sections
from kernelyard.orchestrator.passes.simplify import simplify

Observer = Callable[[str, Graph], None]
"""Is shown the graph after each pass, with the pass's name."""
LastPass = Callable[[Graph, Machine, Collection[Node]], Graph]
"""Does what `cost_split` does, or leaves that to be done elsewhere."""


def fuse(
    graph: Graph,
    machine: Machine,
    ops: OpFilter,
    resplit: bool = False,
    observe: Observer = lambda *_: None,
    splitter: ChainSplitter | None = None,
    last: LastPass = cost_split,
) -> Graph:
    """Decide the fused nodes of a graph that has none. One that has keeps them, unless `resplit` asks the model."""
    if has_control(graph):
        alone = splitter if splitter and len(splitter.shares) == 1 else None
        return by_runs(graph, lambda run: fuse(run, machine, ops, resplit, observe, alone))
    observe("read", graph)
    graph = keep_top_places(keep_filter_gradients(multiply_integers(graph, machine), machine), machine)
    observe("expand", graph := expand(keep_attention(graph, machine)))
    if not graph.fused:
        observe("simplify", graph := write_outputs_once(lay_out(simplify(graph))))
    graph, parts = splitter.divide(graph, machine) if splitter else (graph, set())
    if parts:
        observe("chains", graph)
    if not graph.fused:
        observe("cluster", graph := cluster(graph, ops))
        whole = {node for node in graph.nodes if not ops.admits(node.ops[0].origin)}
    elif resplit or parts:
        whole = set() if resplit else set(graph.nodes) - parts
    else:
        return graph
    observe("split", graph := last(in_sections(graph, whole), machine, whole))
    return graph
