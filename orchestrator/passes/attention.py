"""Keeps each attention whole, as the primitive `Attention`, for the targets that have a kernel for it."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.costs import Machine
from kernelyard.backends.ir.graph import Composite, Graph, Op, Tensor, fused_nodes
from kernelyard.backends.ir.shapes import broadcast
from kernelyard.orchestrator.ops.attention import attention_in_parts
from kernelyard.orchestrator.ops.call import Call
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.slicing import Cut, cut


def keep_attention(graph: Graph, machine: Machine) -> Graph:
    """The same results, with the primitive for each `nn.Attention` that the target takes, and for nothing else."""
    if not any(op.name in ("nn.Attention", "Attention") for op in graph.ops):
        return graph
    read = {*graph.results, *(x for op in graph.ops for x in op.inputs)}

    def taken(op: Op) -> list[Op]:
        if op.name == "Attention" and not takes(machine, op.inputs[0], op.inputs[2]):
            return attention_in_parts(op)
        if isinstance(op, Composite) and op.name == "nn.Attention" and takes(machine, op.inputs[0], op.inputs[2]):
            with suppress(InputError):  # the primitive's own rules say which shapes and dtypes it can take
                return _whole(op, op.more_outputs[0] in read)
        return [op]

    groups = [(node.name, [it for op in node.ops for it in taken(op)]) for node in graph.nodes]
    return replace(graph, nodes=tuple(fused_nodes(groups, graph.results)))


def takes(machine: Machine, query: Tensor, value: Tensor) -> bool:
    """Whether the target has a kernel for heads of these sizes."""
    widths = (size if isinstance(size, int) else math.inf for size in (query.shape[-1], value.shape[-1]))
    return all(0 < width <= machine.widest_attention for width in widths)


def attend(g: Writer, query: Value, key: Value, value: Value, mask: Value | None, **attributes: Any) -> Value:
    """The primitive, with a mask of any rank or none. Queries are broadcast to a mask that may have more rows."""
    mask = g.constant(True) if mask is None else mask
    mask = g.reshape(mask, [*[1] * (4 - len(mask.shape)), *mask.shape])
    query = g.expand(query, [*broadcast(query.shape[2:3], mask.shape[2:3]), 1])
    plain = {"scale": None, "fill": None, "causal": False, "logsumexp": False, "softcap": 0.0, "zeroed": "none"}
    if not all(math.isfinite(it) for it in attributes.values() if isinstance(it, float)):
        raise InputError("a plan holds only finite attributes")
    return g.primitive("Attention", query, key, value, mask, **plain | attributes)


def _whole(op: Composite, logsumexp: bool) -> list[Op]:
    call = Call([], {}, op.output.name, op.origin)
    g = Writer(call)
    query, key, value, *mask = (Value(g, x) for x in op.inputs)
    y = attend(g, query, key, value, next(iter(mask), None), **op.attributes, zeroed="hidden", logsumexp=logsumexp)
    width = value.shape[3]
    results = [cut(g, y, {3: Cut(0, width)}), cut(g, y, {3: Cut(width, 1)})] if logsumexp else [y]
    results[0] = g.cast(results[0], op.output.dtype)
    pairs = zip(results, op.outputs, strict=False)
    return [*call.ops, *(Op("Reshape", (x.tensor,), {"shape": y.shape}, y, op.origin) for x, y in pairs)]
