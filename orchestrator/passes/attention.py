"""Keeps each attention whole, as the primitive `Attention`, for the targets that have a kernel for it."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.costs import Machine
from kernelyard.backends.ir.graph import Graph, Op, Tensor, fused_nodes
from kernelyard.backends.ir.shapes import broadcast
from kernelyard.backends.ir.sizes import Shape, derive, product
from kernelyard.backends.loops.roots import behind_reshapes
from kernelyard.orchestrator.ops.attention import alignments, attention_in_parts
from kernelyard.orchestrator.ops.call import Call
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.slicing import Cut, cut
from kernelyard.orchestrator.passes.attention_patterns import Patterns


def keep_attention(graph: Graph, machine: Machine) -> Graph:
    """The same results, with the primitive for each attention that the target takes, and for no other."""
    names = {op.name for op in graph.ops}
    if machine.widest_attention and not graph.fused and {"Softmax", "MatMul"} <= names:
        patterns = Patterns(graph.ops, graph.results)
        graph = _rewritten(graph, "MatMul", lambda g, op: _spelled(g, op, patterns, machine))
    if "nn.Attention" in names:
        read = {*graph.results, *(x for op in graph.ops for x in op.inputs)}
        graph = _rewritten(graph, "nn.Attention", lambda g, op: _whole(g, op, op.outputs[1] in read, machine))
    if "nn.AttentionGrad" in names and machine.attention_gradients:
        graph = _rewritten(graph, "nn.AttentionGrad", lambda g, op: _whole_gradients(g, op, machine))
    if "AttentionGrad" in names and not machine.attention_gradients:
        graph = _rewritten(graph, "AttentionGrad", lambda g, op: [attention_in_parts(g, op)])
    if not any(op.name == "Attention" for op in graph.ops):
        return graph
    makers = {op.output: op for op in graph.ops}
    return _rewritten(graph, "Attention", lambda g, op: _settled(g, op, makers, machine))


def _rewritten(graph: Graph, name: str, rewrite: Callable[[Writer, Op], Sequence[Value]]) -> Graph:
    """`rewrite` gives the first results of each op of this name anew, or none of them."""

    def replacement(op: Op) -> list[Op]:
        origin = op.origin and (replace(op.origin, name="nn.Attention") if name == "MatMul" else op.origin)
        call = Call([], {}, op.output.name, origin)
        with suppress(InputError):  # the primitive's own rules say which shapes and dtypes it can take
            pairs = zip(rewrite(Writer(call), op), op.outputs, strict=False)
            copies = [Op("Reshape", (call.cast(x.tensor, y.dtype),), {"shape": y.shape}, y, origin) for x, y in pairs]
            if copies:
                return call.ops + copies
        return [op]

    groups = [
        (node.name, [it for op in node.ops for it in (replacement(op) if op.name == name else (op,))])
        for node in graph.nodes
    ]
    return replace(graph, nodes=tuple(fused_nodes(groups, graph.results)))


def _takes(machine: Machine, query: Tensor, value: Tensor) -> bool:
    """Whether the target has a kernel for heads of these sizes."""
    widths = (size if isinstance(size, int) else math.inf for size in (query.shape[-1], value.shape[-1]))
    return all(0 < width <= machine.widest_attention for width in widths)


def _with_four_axes(g: Writer, mask: Value | None) -> Any:
    mask = g.constant(True) if mask is None else mask
    return g.reshape(mask, [*[1] * (4 - len(mask.shape)), *mask.shape])


def _finite(attributes: Mapping[str, Any]) -> dict[str, Any]:
    if not all(math.isfinite(it) for it in attributes.values() if isinstance(it, float)):
        raise InputError("a plan holds only finite attributes")
    return dict(attributes)


def _attend(g: Writer, query: Value, key: Value, value: Value, mask: Value | None, **attributes: Any) -> Value:
    """The primitive, with a mask of any rank or none. Queries are broadcast to a mask that may have more rows."""
    mask = _with_four_axes(g, mask)
    query = g.expand(query, [*broadcast(query.shape[2:3], mask.shape[2:3]), 1])
    plain = {"scale": None, "fill": None, "causal": False, "logsumexp": False, "softcap": 0.0, "zeroed": "none"}
    return g.primitive("Attention", query, key, value, mask, **plain | _finite(attributes))


def _spelled(g: Writer, last: Op, patterns: Patterns, machine: Machine) -> list[Value]:
    found = patterns.ending_in(last, g)
    if not found or not _takes(machine, found.query.tensor, found.value.tensor):
        return []
    return [g.reshape(_attend(g, *found[:4], **found.attributes), last.output.shape)]


def _whole(g: Writer, op: Op, logsumexp: bool, machine: Machine) -> list[Value]:
    query, key, value, *mask = (Value(g, x) for x in op.inputs)
    if not _takes(machine, query.tensor, value.tensor):
        return []
    y = _attend(g, query, key, value, next(iter(mask), None), **op.attributes, zeroed="hidden", logsumexp=logsumexp)
    width = value.shape[3]
    return [cut(g, y, {3: Cut(0, width)}), cut(g, y, {3: Cut(width, 1)})] if logsumexp else [y]


def _whole_gradients(g: Writer, op: Op, machine: Machine) -> list[Value]:
    dy, query, key, value, y, logsumexp, *given = (Value(g, x) for x in op.inputs)
    if query.shape[3] != value.shape[3] or not _takes(machine, query.tensor, value.tensor):
        return []
    mask, of_rows = _with_four_axes(g, next(iter(given), None)), (g.widened(logsumexp), alignments(g, dy, y))
    stacked = g.primitive("AttentionGrad", query, key, value, mask, dy, *of_rows, **_finite(op.attributes))
    rows, keys = derive("div", query.shape[1], key.shape[1]) * query.shape[2], key.shape[2]
    return [cut(g, stacked, {2: it}) for it in (Cut(0, rows), Cut(rows, keys), Cut(rows + keys, keys))]


def _settled(g: Writer, op: Op, makers: Mapping[Tensor, Op], machine: Machine) -> list[Value]:
    """In parts, if a file states one that the target cannot take. Otherwise it reads each shared head only once."""
    query, key, value, mask = (Value(g, x) for x in op.inputs)
    if not _takes(machine, query.tensor, value.tensor):
        return [attention_in_parts(g, op)]
    (keys, key_shape), (values, value_shape) = (_unrepeated(x, makers) for x in op.inputs[1:3])
    if key_shape[1] != value_shape[1] or key_shape == key.shape:
        return []
    key, value = g.reshape(Value(g, keys), key_shape), g.reshape(Value(g, values), value_shape)
    return [g.primitive("Attention", query, key, value, mask, **op.attributes)]


def _unrepeated(x: Tensor, makers: Mapping[Tensor, Op]) -> tuple[Tensor, Shape]:
    """Keys or values before each of their heads was repeated, and the shape that they then have."""
    if (op := makers.get(behind_reshapes(x, makers))) and op.name == "BroadcastTo":
        (batch, _, *rest), few, many = x.shape, op.inputs[0].shape, op.output.shape
        axis = len(many) - 3
        if axis > 0 and many[0] == batch and list(many[-2:]) == rest and few == (*many[:axis], 1, *rest):
            return op.inputs[0], (batch, product(many[1:axis]), *rest)
    return x, x.shape
