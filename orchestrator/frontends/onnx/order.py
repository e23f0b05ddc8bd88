"""Puts nodes after those whose results they use. Tools that insert casts or quantisers often just append them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from heapq import heappop, heappush

from kernelyard.orchestrator.frontends.onnx.package import GraphProto, NodeProto


def ordered(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Nodes that are in order stay so. Those on a cycle come last, where reading them fails."""
    listed = list(nodes)
    made = {name for node in listed for name in node.output if name}
    lacking = [_used(node) & made for node in listed]
    users = defaultdict(list)
    for place, names in enumerate(lacking):
        for name in names:
            users[name].append(place)
    ready, result = [place for place, names in enumerate(lacking) if not names], []
    while ready:
        result.append(listed[heappop(ready)])
        for name in result[-1].output:
            for place in users.pop(name, ()):
                lacking[place].remove(name)
                if not lacking[place]:
                    heappush(ready, place)
    return result + [node for node, names in zip(listed, lacking, strict=True) if names]


def initialized(graph: GraphProto) -> set[str]:
    return {it.name for it in graph.initializer} | {it.values.name for it in graph.sparse_initializer}


def _used(node: NodeProto) -> set[str]:
    return set(node.input).union(*(_captured(it.g) for it in node.attribute if it.type == it.GRAPH))


def _captured(graph: GraphProto) -> Iterable[str]:
    used = {it.name for it in graph.output}.union(*map(_used, graph.node))
    return used.difference(initialized(graph), (it.name for it in graph.input), *(it.output for it in graph.node))
