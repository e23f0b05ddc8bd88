"""Gives every tensor of a plan its memory, for one set of sizes."""

from collections.abc import Sequence

import numpy as np

from kernelyard.backends.base import Launch, Script, Slot
from kernelyard.backends.ir.dimensions import shape_at
from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.ir.graph import Graph, Tensor
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.ir.sizes import resolve
from kernelyard.orchestrator.build.plan import Step
from kernelyard.orchestrator.runtime.arena import pack


def write_script(graph: Graph, steps: Sequence[Step], dimensions: dict[str, int]) -> Script:
    """An update goes straight to its input if nothing still needs the old value, and is otherwise copied there last."""

    def size_of(tensor: Tensor) -> int:
        return resolve(tensor.size, dimensions) * ITEMSIZE[tensor.dtype]

    def output(tensor: Tensor) -> Slot | Array:
        shape = shape_at(tensor, dimensions)
        return (
            np.broadcast_to(np.zeros((), tensor.dtype), shape)
            if tensor in graph.placeholders
            else Slot(tensor.dtype, shape)
        )

    last_use = {tensor: number for number, step in enumerate(steps) for tensor in step.binding.buffers}
    constants = {tensor: tensor.value for tensor in last_use if tensor.value is not None}
    slots = {tensor: slot for slot, tensor in enumerate((*graph.inputs, *graph.outputs, *constants))}
    first_temporary = len(slots)
    copied = {}
    for old, new in graph.updates.items():
        if (made := last_use.get(new)) is None:
            continue  # it is empty
        if last_use.get(old, 0) <= made and steps[made].binding.can_overwrite(steps[made].kernel, new, old):
            slots[new] = slots[old]
        else:
            copied[old], last_use[new] = new, len(steps)
    temporaries = {tensor: size_of(tensor) for tensor in last_use if tensor not in slots}
    slots |= {tensor: slot for slot, tensor in enumerate(temporaries, first_temporary)}
    offsets, arena = pack([(step.binding.buffers, step.node.device) for step in steps], temporaries, last_use)
    return Script(
        dimensions=dimensions,
        inputs=tuple([Slot(tensor.dtype, shape_at(tensor, dimensions)) for tensor in graph.inputs]),
        assigned=frozenset(slots[old] for old in graph.updates),
        outputs=tuple(map(output, graph.outputs)),
        constants=tuple(
            np.require(np.broadcast_to(value, shape_at(x, dimensions)), requirements="C")
            for x, value in constants.items()
        ),
        temporaries=tuple(offsets[tensor] for tensor in temporaries),
        arena=arena,
        launches=tuple(
            Launch(step.kernel, tuple([slots[x] for x in step.binding.buffers]), step.binding.nests, step.node.device)
            for step in steps
        ),
        copies=tuple((slots[old], slots[new], size_of(new)) for old, new in copied.items()),
        shares=graph.shares,
    )
