"""Writes the Python function that calls a graph's programs, and PyTorch's ops between them."""

import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from torch.fx import Graph, GraphModule, Node, map_arg

from kernelyard.backends.ir.sizes import Size, resolve
from kernelyard.orchestrator.frontends.pytorch.pieces import Piece
from kernelyard.orchestrator.frontends.pytorch.translation import Role, Translation
from kernelyard.orchestrator.integrations.pytorch.launch import MOST_SHAPES, Launcher

Boxed = Callable[[list[Any]], Any]
"""Takes a list of the arguments and empties it, so that each can be freed after its last use."""


def stitch(module: GraphModule, translation: Translation, programs: Sequence[tuple[Piece, Any]]) -> Boxed:
    """A function that does what the module does. It leaves a call to the module if its sizes are past our limits."""
    stitcher = _Stitcher(translation)
    steps: defaultdict[int, list[Any]] = defaultdict(list)
    for node, role in translation.roles.items():
        if role is Role.PYTORCH and node.op != "placeholder":
            steps[translation.stages[node]].append(node)
    pieces = {piece.stage: (piece, program) for piece, program in programs}
    for stage in sorted({*steps, *pieces}):
        if stage in pieces:
            stitcher.launch(*pieces[stage])
        for node in steps[stage]:
            stitcher.fetch(node)
    stitcher.graph.output(map_arg(module.graph.output_node().args[0], stitcher.fetch))
    forward: Callable[..., Any] = GraphModule(module, stitcher.graph).forward
    if not translation.symbols.sources:
        return forward
    inputs = translation.graph.find_nodes(op="placeholder")
    sources = [(inputs.index(node), how, axis) for node, how, axis in translation.symbols.sources.values()]
    launchers = stitcher.launchers

    @lru_cache(MOST_SHAPES)
    def fits(*sizes: int) -> bool:
        return all(launcher.accepts(sizes) for launcher in launchers)

    def dynamic(arguments: list[Any]) -> Any:
        sizes = [getattr(arguments[at], how)(axis) if how else arguments[at] for at, how, axis in sources]
        return forward(arguments, sizes) if fits(*sizes) else module.forward(*arguments)

    return dynamic


def _formula(size: Size, symbols: Sequence[str]) -> Callable[[Sequence[int]], int]:
    def size_at(sizes: Sequence[int]) -> int:
        return resolve(size, dict(zip(symbols, sizes, strict=True)))

    return size_at


class _Stitcher:
    def __init__(self, translation: Translation) -> None:
        self.graph = graph = Graph()
        self._translation = translation
        self.launchers: list[Launcher] = []
        arguments, self._sizes = graph.placeholder("arguments"), graph.placeholder("sizes", default_value=())
        inputs = translation.graph.find_nodes(op="placeholder")
        self._copies = {node: self._item(arguments, number) for number, node in enumerate(inputs)}
        graph.call_method("clear", (arguments,))
        self._symbols = list(translation.symbols.sources)

    def fetch(self, node: Node) -> Node:
        """The node's value in the new graph. A view or a size is computed when it is first wanted."""
        if node not in self._copies:
            if self._translation.roles[node] is Role.SIZE:
                size = self._translation.symbols.size(node.meta["val"])
                self._copies[node] = self.graph.call_function(_formula(size, self._symbols), (self._sizes,))
            else:
                self._copies[node] = self.graph.node_copy(node, self.fetch)
        return self._copies[node]

    def launch(self, piece: Piece, program: Any) -> None:
        translation = self._translation
        reads, writes = ([translation.layout(node) for node in nodes] for nodes in (piece.reads, piece.writes))
        unguarded = [number for number, node in enumerate(piece.reads) if not self._is_sure(node)]
        launcher = Launcher(program, translation.device, self._symbols, reads, unguarded, writes, piece.checks)
        self.launchers.append(launcher)
        results = self.graph.call_function(launcher, (self._sizes, [self.fetch(node) for node in piece.reads]))
        self._copies |= {node: self._item(results, number) for number, node in enumerate(piece.writes)}
        self._copies |= {node: self._copies[node.all_input_nodes[0]] for node in piece.copies}

    def _is_sure(self, node: Node) -> bool:
        return self._translation.is_guarded(node) or self._translation.roles[node] is Role.OURS

    def _item(self, sequence: Node, number: int) -> Node:
        return self.graph.create_node("call_function", operator.getitem, (sequence, number), name=f"item_{number}")
