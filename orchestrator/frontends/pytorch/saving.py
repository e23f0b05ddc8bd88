"""Decides what a forward graph saves for its backward graph, and in what layout."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._prims_common import is_contiguous_or_false
from torch._subclasses import FakeTensor
from torch.fx import Graph, GraphModule, Node

from kernelyard.orchestrator.frontends.pytorch.translation import name_of, viewed

_CLONE = torch.ops.aten.clone.default


def partition(joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any) -> tuple[GraphModule, ...]:
    """PyTorch's partition, but images are saved with their channels last, which is how both graphs compute them."""
    forward, backward = min_cut_rematerialization_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    output, readers = forward.graph.output_node(), {it.name: it for it in backward.graph.find_nodes(op="placeholder")}
    results: Any = output.args[0]
    seen = {it for result in results[:num_fwd_outputs] if isinstance(result, Node) for it in _bases(result)}
    for node in _images(forward.graph):
        if node in results and node not in seen and node.name in readers and not any(map(viewed, node.users)):
            _save_channels_last(node, output, readers[node.name])
    forward.recompile()
    backward.recompile()
    return forward, backward


def _bases(node: Node | None) -> Iterator[Node]:
    while node:
        yield node
        node = viewed(node)


def _images(graph: Graph) -> list[Node]:
    """The row-major results of convolutions, and of the ops that follow them and keep their four axes."""
    found: dict[Node, bool] = {}
    for node in graph.nodes:
        fake = node.meta.get("val")
        follows = name_of(node) == "convolution" or any(x in found for x in node.all_input_nodes)
        if follows and node.op == "call_function" and not viewed(node):
            if isinstance(fake, list | tuple):
                found[node] = False
            elif type(fake) is FakeTensor and fake.dim() == 4 and fake.layout == torch.strided:
                found[node] = is_contiguous_or_false(fake)
    return [node for node, row_major in found.items() if row_major]


def _save_channels_last(node: Node, output: Node, reader: Node) -> None:
    """The backward graph sees the layout that was traced. Between ops that are lowered, neither copy is made."""
    traced = reader.meta["val"]
    with traced.fake_mode:
        stored = traced.clone(memory_format=torch.channels_last)
    with node.graph.inserting_after(node):
        saved = node.graph.call_function(_CLONE, (node,), {"memory_format": torch.channels_last})
    output.replace_input_with(node, saved)
    with reader.graph.inserting_after(reader.graph.find_nodes(op="placeholder")[-1]):
        restored = reader.graph.call_function(_CLONE, (reader,), {"memory_format": torch.contiguous_format})
    reader.replace_all_uses_with(restored, lambda user: user is not restored)
    saved.meta["val"], reader.meta["val"], restored.meta["val"] = stored, stored, traced
