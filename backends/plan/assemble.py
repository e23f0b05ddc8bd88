"""Makes a plan from a graph and its lowered nodes."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from kernelyard.backends.ir.control import has_control
from kernelyard.backends.ir.dimensions import dimension_names, early_ops
from kernelyard.backends.ir.graph import Graph, Node, Tensor
from kernelyard.backends.ir.sizes import Size
from kernelyard.backends.loops.kernel import Binding, Kernel
from kernelyard.backends.plan.checks import ops_to_check
from kernelyard.backends.plan.control import ControlWriter
from kernelyard.backends.plan.instructions import (
    CheckFlag,
    CheckShapes,
    CheckSize,
    Copy,
    Instruction,
    Launch,
    Plan,
    nbytes,
    renumbered,
)
from kernelyard.backends.plan.notes import note_for, pack
from kernelyard.lazy import dataclass


@dataclass(frozen=True)
class Step:
    """A fused node, and the kernel that is to compute it."""

    node: Node
    kernel: Kernel
    binding: Binding


def assemble(graph: Graph, steps: Sequence[Step], flat: bool) -> Plan:
    """An update goes straight to its input if nothing still needs the old value, and is otherwise copied there last.

    If `flat`, a launch keeps only its kernel's name and one list of numbers.
    """
    if has_control(graph):
        return _with_control(graph, steps, flat)
    guards = graph.guards
    last_use = {tensor: number for number, step in enumerate(steps) for tensor in step.binding.buffers}
    constants = [tensor for tensor in last_use if tensor.value is not None]
    named = (*graph.inputs, *graph.outputs, *guards.flags, *constants)
    slots = {tensor: slot for slot, tensor in enumerate(named)}
    makers = {tensor: number for number, step in enumerate(steps) for tensor in step.node.outputs if tensor in last_use}
    copied = {}
    for old, new in graph.updates.items():
        if (made := makers.get(new)) is None:
            continue  # it is empty
        if last_use.get(old, 0) <= made and steps[made].binding.can_overwrite(steps[made].kernel, new, old):
            slots[new] = slots[old]
        else:
            copied[old], last_use[new] = new, len(steps)
    temporaries = [tensor for tensor in last_use if tensor not in slots]
    slots |= {tensor: slot for slot, tensor in enumerate(temporaries, len(named))}
    instructions: list[Instruction] = [
        *map(CheckShapes, ops_to_check(graph.ops) if dimension_names(graph) else ()),
        *(CheckSize(size, message) for size, message in guards.limits),
        *(_launch(step, slots, flat, note) for note, step in enumerate(steps)),
        *(Copy(slots[old], slots[new], nbytes(new)) for old, new in copied.items()),
        *(CheckFlag(slots[flag], guards.messages) for flag in guards.flags),
    ]
    return _plan(graph, steps, flat, instructions, constants, temporaries)


def _with_control(graph: Graph, steps: Sequence[Step], flat: bool) -> Plan:
    guards, early = graph.guards, early_ops(graph)
    checks: list[Instruction] = [*map(CheckShapes, ops_to_check(early)), *(CheckSize(*it) for it in guards.limits)]
    named = (*graph.inputs, *graph.outputs, *guards.flags)
    pieces = [(it.node, it.binding.buffers, partial(_launch, it, flat=flat, note=n)) for n, it in enumerate(steps)]
    writer = ControlWriter(checks, named, pieces)
    writer.graph(graph)
    for old, new in graph.updates.items():
        writer.copy(old, new)
    writer.instructions += [CheckFlag(writer.slots[flag], guards.messages) for flag in guards.flags]
    constants = [x for x in writer.tensors[len(named) :] if x.value is not None]
    temporaries = [x for x in writer.tensors[len(named) :] if x.value is None]
    moved = {writer.slots[x]: slot for slot, x in enumerate(constants + temporaries, len(named))}
    instructions = [renumbered(it, moved) for it in writer.instructions]
    return _plan(graph, steps, flat, instructions, constants, temporaries)


def _plan(
    graph: Graph,
    steps: Sequence[Step],
    flat: bool,
    instructions: Sequence[Instruction],
    constants: Sequence[Tensor],
    temporaries: Sequence[Tensor],
) -> Plan:
    return Plan(
        instructions=tuple(instructions),
        inputs=graph.inputs,
        outputs=graph.outputs,
        constants=tuple(constants),
        temporaries=tuple(map(nbytes, temporaries)),
        assigned=frozenset(slot for slot, x in enumerate(graph.inputs) if x in graph.updates),
        placeholders=frozenset(place for place, x in enumerate(graph.outputs) if x in graph.placeholders),
        kernels={} if flat else {step.kernel.name: step.kernel.nests for step in steps},
        shares=graph.shares,
        notes=pack([note_for(step.node, step.kernel, step.binding) for step in steps]),
    )


def _launch(step: Step, slots: Mapping[Tensor, int], flat: bool, note: int) -> Launch:
    nests, numbers = ((), tuple(_flattened(step.binding.nests))) if flat else (step.binding.nests, ())
    used = tuple([slots[x] for x in step.binding.buffers])
    return Launch(step.kernel.name, used, nests, numbers, step.node.device, note)


def _flattened(parts: tuple[Any, ...]) -> Iterator[Size]:
    for part in parts:
        if isinstance(part, tuple):
            yield from _flattened(part)
        elif part is not None:
            yield part
