"""Writes out the composite ops that no earlier pass has taken."""

from dataclasses import replace

from kernelyard.backends.ir.graph import Composite, Graph, fused_nodes, primitives
from kernelyard.orchestrator.passes.quantised import keep_quantised
from kernelyard.orchestrator.passes.tables import keep_tables


def expand(graph: Graph) -> Graph:
    """The same nodes in primitives, without those that make only an unused output of a composite."""
    graph = keep_tables(graph)
    if not any(isinstance(op, Composite) for op in graph.ops):
        return graph
    graph = keep_quantised(graph)
    groups = [(node.name, list(primitives(node.ops))) for node in graph.nodes]
    return replace(graph, nodes=tuple(fused_nodes(groups, graph.results)))
