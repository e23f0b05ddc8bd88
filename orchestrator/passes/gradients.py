"""Keeps the gradient of a convolution's filters whole, for the targets that have a kernel for it."""

from dataclasses import replace

from kernelyard.backends.costs import Machine
from kernelyard.backends.ir.graph import Graph, Op, apply, fused_nodes


def keep_filter_gradients(graph: Graph, machine: Machine) -> Graph:
    """The same results, with the primitive for each `nn.FilterGradient` of float32 and of fixed channels."""
    if graph.fused or not machine.filter_gradients or not any(map(_is_taken, graph.ops)):
        return graph
    groups = [(node.name, [it for op in node.ops for it in _whole(op)]) for node in graph.nodes]
    return replace(graph, nodes=tuple(fused_nodes(groups, graph.results)))


def _is_taken(op: Op) -> bool:
    if op.name != "nn.FilterGradient" or any(x.dtype != "float32" for x in op.inputs):
        return False
    return all(isinstance(size, int) and size > 0 for size in op.output.shape)


def _whole(op: Op) -> list[Op]:
    if not _is_taken(op):
        return [op]
    sums = apply("FilterGradient", op.inputs, op.output.name, op.origin, **op.attributes)
    return [sums, Op("Transpose", (sums.output,), {"perm": (3, 1, 2, 0)}, op.output, op.origin)]
