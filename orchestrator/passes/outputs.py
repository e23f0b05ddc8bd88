"""Has later ops read an output itself, such as a decoder's new cache, so that it is written once and not twice."""

from collections import Counter
from dataclasses import replace

from kernelyard.backends.ir.graph import Graph, Tensor, fused_nodes


def write_outputs_once(graph: Graph) -> Graph:
    """A simplified graph, without the copy that makes an output of a tensor which other ops read too."""
    ops, results = graph.ops, set(graph.results)
    made, reads = {op.output for op in ops} - results, Counter(x for op in ops for x in op.inputs)
    # An input that is only assigned to, as PyTorch's results are, serves as an output.
    outputs = {*graph.outputs, *(new for old, new in graph.updates.items() if not (reads[old] or old in results))}
    copies = [op for op in ops if op.output in outputs and op.name == "Reshape"]
    names: dict[Tensor, Tensor] = {}
    for op in copies:
        if (x := op.inputs[0]) in made and reads[x] > 1 and x.shape == op.output.shape:
            names.setdefault(x, op.output)
    if not names:
        return graph
    taken = set(names.values())
    renamed = [
        op
        if op.output not in names and names.keys().isdisjoint(op.inputs)
        else replace(op, inputs=tuple(map(names.get, op.inputs, op.inputs)), output=names.get(op.output, op.output))
        for op in ops
        if op.output not in taken
    ]
    return replace(graph, nodes=tuple(fused_nodes([("graph", renamed)], graph.results)))
