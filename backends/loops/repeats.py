"""Recognises a fused node that is like an earlier one, as a model's layers are, so that it is lowered only once."""

from collections.abc import Callable, Hashable
from itertools import count
from typing import Any

from kernelyard.backends.ir.graph import Node, Op, Tensor
from kernelyard.backends.loops.kernel import Binding, Kernel

Lowering = Callable[[Node], tuple[Kernel, Binding]]


class LoweringCache:
    """Of a constant with axes, the lowering must see only that it is one."""

    def __init__(self, lower: Lowering) -> None:
        self._lower = lower
        self._known: dict[Hashable, tuple[Kernel, Binding, list[Any]]] = {}

    def __call__(self, node: Node) -> tuple[Kernel, Binding]:
        tensors = [x for op in node.ops for x in (*op.inputs, op.output)]
        first: dict[Tensor, int] = {}
        places = tuple(map(first.setdefault, [*tensors, *node.outputs], count()))
        key = tuple(map(_op_form, node.ops)), tuple(map(_tensor_form, first)), places
        parts: list[Any] = [None, *first, *node.ops]
        if known := self._known.get(key):
            kernel, binding, earlier = known
            own = dict(zip(earlier, parts, strict=True)).__getitem__
            return kernel, Binding(tuple(map(own, binding.buffers)), binding.nests, tuple(map(own, binding.origins)))
        kernel, binding = self._lower(node)
        # A buffer of the kernel's own would have to be made anew.
        if set(parts).issuperset([*binding.buffers, *binding.origins]):
            self._known[key] = kernel, binding, parts
        return kernel, binding


def _op_form(op: Op) -> Hashable:
    """A float goes by its text, because 0.0 == -0.0."""
    attributes = [(name, repr(it) if isinstance(it, float) else it) for name, it in op.attributes.items()]
    return op.name, len(op.inputs), *attributes


def _tensor_form(x: Tensor) -> Hashable:
    return x.dtype, x.shape, x.value is not None and (x.value.ndim or x.value.tobytes())
