"""Looks up a transposed table where it lies, as models with tied embeddings need. Folding would hold it twice."""

from collections.abc import Iterator
from dataclasses import replace

from kernelyard.backends.ir.graph import Graph, Op, apply, fused_nodes
from kernelyard.backends.ir.ops import Kind


def keep_tables(graph: Graph) -> Graph:
    """The graph in which a lookup reads a product's constant weights themselves, and not their transpose."""
    ops = graph.ops
    transposes = [op for op in ops if op.name == "Transpose" and op.inputs[0].value is not None]
    if graph.fused or not transposes:
        return graph
    factors = {x for op in ops if op.kind is Kind.PRODUCT for x in op.inputs}
    tables = {op.output: op for op in transposes if op.attributes["perm"] == (1, 0) and op.inputs[0] in factors}
    lookups = {op: tables[op.inputs[0]] for op in ops if op.name == "Gather" and op.inputs[0] in tables}
    if not lookups:
        return graph
    ops = [new for op in ops for new in (_before(op, lookups[op]) if op in lookups else [op])]
    return replace(graph, nodes=tuple(fused_nodes([("graph", ops)], graph.results)))


def _before(lookup: Op, transpose: Op) -> Iterator[Op]:
    """The lookup along the other axis, and then the transpose of what it finds."""
    axis, indices = lookup.attributes["axis"], lookup.inputs[1]
    yield (found := apply("Gather", [transpose.inputs[0], indices], lookup.output.name, lookup.origin, axis=1 - axis))
    axes = tuple(range(len(found.output.shape)))
    perm = (axes[-1], *axes[:-1]) if axis else (*axes[1:], 0)
    yield Op("Transpose", (found.output,), {"perm": perm}, lookup.output, lookup.origin)
