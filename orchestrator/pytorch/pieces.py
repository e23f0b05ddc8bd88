"""Cuts a translation into one graph for each of our stages."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from torch.fx import Node

from kernelyard.backends.ir.graph import Graph, Op, Origin, Tensor, apply, fused_nodes
from kernelyard.backends.ir.sizes import symbol
from kernelyard.orchestrator.pytorch.metadata import Layout
from kernelyard.orchestrator.pytorch.translation import Role, Translation
from kernelyard.orchestrator.pytorch.writer import Check
from kernelyard.orchestrator.vocabulary.expression import Value


@dataclass(frozen=True)
class Piece:
    """The graph's inputs are an empty array for each dynamic size, the memory of `reads`, then that of `writes`.

    It assigns to the last of those, so results are PyTorch's own tensors. If there are `checks`, it also assigns to one
    more input the number, from 1, of one that failed, or else 0.
    """

    stage: int
    graph: Graph
    reads: list[Node]
    writes: list[Node]
    checks: list[Check]


def cut(translation: Translation) -> list[Piece]:
    """The pieces, in order."""
    roles, stages = translation.roles, translation.stages
    checks: defaultdict[int, list[Check]] = defaultdict(list)
    for node, its in translation.checks.items():
        checks[stages[node]] += its
    theirs = [node for node in translation.graph.nodes if roles.get(node, Role.PYTORCH) is Role.PYTORCH]
    wanted = set(_bases(translation, (x for node in theirs for x in node.all_input_nodes)))
    pieces = []
    for stage in sorted({stages[node] for node in roles if roles[node] is Role.OURS}, reverse=True):
        writes = [node for node in roles if node in wanted and stages[node] == stage and roles[node] is Role.OURS]
        if writes or checks[stage]:
            pieces.append(_piece(translation, stage, writes, checks[stage]))
            wanted.update(pieces[-1].reads)
    return pieces[::-1]


def _bases(translation: Translation, nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        if translation.roles[node] is Role.VIEW:
            yield from _bases(translation, node.all_input_nodes)
        else:
            yield node


def _piece(translation: Translation, stage: int, writes: list[Node], checks: list[Check]) -> Piece:
    g, homes = translation.writer, translation.homes
    g.begin("result")
    results = [g.permute(translation.values[node], translation.layout(node).order or ()) for node in writes]
    if checks:
        failed: Value = g.cast(0, "int32")
        for number, check in reversed(list(enumerate(checks, 1))):
            failed = g.select(check.fault, number, failed)
        results.append(failed)
    made = [g.primitive("Reshape", x, shape=x.shape)._tensor for x in results]

    def is_given(tensor: Tensor) -> bool:
        return tensor in homes and translation.stages[homes[tensor]] != stage

    [body] = fused_nodes([("graph", [op for op in g.ops if not is_given(op.output)])], made)
    given = list(dict.fromkeys(x for op in body.ops for x in op.inputs if is_given(x)))
    sizes = [Tensor(name, "uint8", (0, symbol(name))) for name in translation.symbols.sources]
    readings = [_reading(x, translation.layout(homes[x])) for x in given]
    inputs = [op.inputs[0] if op else x for x, op in zip(given, readings, strict=True)]
    updates = {Tensor(f"result_{number}", x.dtype, x.shape): x for number, x in enumerate(made)}
    node = replace(body, ops=(*filter(None, readings), *body.ops))
    graph = Graph((*sizes, *inputs, *updates), (node,), (), updates, fused=False)
    return Piece(stage, graph, [homes[x] for x in given], writes, checks)


def _reading(tensor: Tensor, layout: Layout) -> Op | None:
    """The op that reads a tensor from the memory that it lies in, unless it is row-major."""
    if layout.order == tuple(range(len(layout.shape))):
        return None
    memory = [Tensor(tensor.name, tensor.dtype, layout.stored)]
    if layout.order is None:
        op = apply("Window", memory, "", Origin("Window"), shape=layout.shape, strides=layout.strides, offset=0)
    else:
        op = apply(
            "Transpose", memory, "", Origin("Transpose"), perm=tuple(map(layout.order.index, sorted(layout.order)))
        )
    return replace(op, output=tensor)
