"""Keeps the search for a row's least or greatest elements whole, for the targets that have a routine for it."""

from dataclasses import replace

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.costs import Machine
from kernelyard.backends.ir.graph import Graph, Op, fused_nodes
from kernelyard.backends.ir.ops import PLACES


def keep_top_places(graph: Graph, machine: Machine) -> Graph:
    """The same results, with the primitive for each `math.TopPlaces` of float32."""
    names = {op.name for op in graph.ops}
    if not machine.places and (stated := names & PLACES):
        raise InputError(f"math.{min(stated)} is for CPUs only")
    if graph.fused or not machine.places or "math.TopPlaces" not in names:
        return graph
    groups = [(node.name, list(map(_whole, node.ops))) for node in graph.nodes]
    return replace(graph, nodes=tuple(fused_nodes(groups, graph.results)))


def _whole(op: Op) -> Op:
    if op.name != "math.TopPlaces" or op.inputs[0].dtype != "float32":
        return op
    return Op("TopPlaces", op.inputs, op.attributes, op.output, op.origin)
