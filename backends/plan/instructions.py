"""A plan and its instructions: all that a program does, at any sizes, with no graph left to interpret."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias, TypeVar

import numpy as np

from kernelyard.backends.base.errors import InputError, UsageError
from kernelyard.backends.ir.dimensions import bind_dimensions
from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.ir.graph import Graph, Op, Tensor
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.ir.sizes import Size, resolve
from kernelyard.backends.loops.kernel import Nest, NestBinding
from kernelyard.lazy import NamedTuple

_FLAG = Tensor("flag", "int32", ())


class CheckShapes(NamedTuple):
    """The dynamic sizes must pass this op's shape rule."""

    op: Op


class CheckSize(NamedTuple):
    """The size must not be positive."""

    size: Size
    message: str


class Launch(NamedTuple):
    """Calls a kernel on some slots, with a binding for each of its nests or, in a flat plan, with their numbers."""

    kernel: str
    slots: tuple[int, ...]
    nests: tuple[NestBinding, ...] = ()
    numbers: tuple[Size, ...] = ()
    device: int | None = None
    """In a run of launches that each have one, those of different devices are independent, and run at the same time."""
    note: int | None = None
    """Its place among the plan's `notes`."""

    def numbers_at(self, dimensions: Mapping[str, int]) -> list[int]:
        """Every number that the kernel is called with, in order."""
        flat = [size if isinstance(size, int) else resolve(size, dimensions) for size in self.numbers]
        return flat + [number for nest in self.nests for number in nest.numbers(dimensions)]


class Copy(NamedTuple):
    """Copies so many bytes from one slot to another."""

    to: int
    source: int
    size: Size


class CheckFlag(NamedTuple):
    """The launches leave 0 in the slot, or else the number of the message to raise as a `FlagError`, from 1."""

    slot: int
    messages: tuple[str, ...]


class ReadSizes(NamedTuple):
    """Gives these late sizes the values of the int64s in a slot."""

    slot: int
    names: tuple[str, ...]


class SetSizes(NamedTuple):
    """Gives these late sizes new values, all at once."""

    names: tuple[str, ...]
    sizes: tuple[Size, ...]


class Require(NamedTuple):
    """If the size is positive, the call ends here with a `FlagError`."""

    excess: Size
    message: str


class Jump(NamedTuple):
    """Goes on at the instruction with this number, unless the size is positive."""

    target: int
    unless: Size


class Reserve(NamedTuple):
    """From here on the slot is needed, with room for so many bytes. It keeps what it holds."""

    slot: int
    size: Size


class CopyRow(NamedTuple):
    """Copies so many bytes from one slot to a row of another."""

    to: int
    source: int
    size: Size
    row: Size


class FlagError(UsageError):
    """A kernel met a value that it must refuse, such as an index that is out of range."""


ControlInstruction: TypeAlias = ReadSizes | SetSizes | Require | Jump | Reserve | CopyRow
Instruction: TypeAlias = CheckShapes | CheckSize | Launch | Copy | CheckFlag | ControlInstruction

ORDER = (CheckShapes, CheckSize, Launch, Copy, CheckFlag)
"""Instructions come in this order. The first two kinds need only sizes, so they run once for each set of those.

In a plan with control, its instructions, the launches and the copies come in any order."""

Kind = TypeVar("Kind", bound=Instruction)


def nbytes(tensor: Tensor) -> Size:
    return tensor.size * ITEMSIZE[tensor.dtype]


class Plan(NamedTuple):
    """Instructions over slots, which are numbered through the inputs, the `results`, constants and temporaries."""

    instructions: tuple[Instruction, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    constants: tuple[Tensor, ...]
    temporaries: tuple[Size, ...]
    """In bytes."""
    assigned: frozenset[int]
    """The slots of the inputs that are written in place."""
    placeholders: frozenset[int]
    """The positions of the outputs that mean nothing."""
    kernels: Mapping[str, tuple[Nest, ...]]
    """Each kernel's nests, by its name; empty in a flat plan."""
    shares: tuple[int, ...]
    """Each device's share of the machine."""
    notes: str = ""
    """For the profiler; see notes.py."""

    def only(self, kind: type[Kind]) -> list[Kind]:
        """The instructions of one kind."""
        return [it for it in self.instructions if isinstance(it, kind)]

    @property
    def has_control(self) -> bool:
        """Whether anything but the inputs' sizes decides what runs."""
        return any(type(it) not in ORDER for it in self.instructions)

    @property
    def first_temporary(self) -> int:
        return len(self.inputs) + len(self.results) + len(self.constants)

    @property
    def results(self) -> tuple[Tensor, ...]:
        """The outputs, and then a flag for each check of one."""
        return (*self.outputs, *[_FLAG for _ in self.only(CheckFlag)])

    def returning_flags(self) -> Plan:
        """The plan whose flags are outputs like any other."""
        unchecked = tuple(it for it in self.instructions if not isinstance(it, CheckFlag))
        return self._replace(instructions=unchecked, outputs=self.results)

    def with_weights(self, arrays: Mapping[str, Array]) -> Plan:
        """The plan in which the inputs with these names are constants."""
        taken = {slot: _weight(x, arrays[x.name]) for slot, x in enumerate(self.inputs) if x.name in arrays}
        if written := self.assigned & taken.keys():
            raise InputError(f"input {taken[min(written)].name!r} is assigned, so it cannot become a weight")
        free = [slot for slot in range(len(self.inputs)) if slot not in taken]
        order = [*free, *range(len(self.inputs), self.first_temporary), *taken]
        moved = {old: new for new, old in enumerate(order)}
        return self._replace(
            instructions=tuple(renumbered(it, moved) for it in self.instructions),
            inputs=tuple(self.inputs[slot] for slot in free),
            constants=(*self.constants, *taken.values()),
            assigned=frozenset(moved[slot] for slot in self.assigned),
        )


def _weight(tensor: Tensor, array: Array) -> Tensor:
    if array.dtype.name != tensor.dtype or not array.dtype.isnative:
        raise InputError(f"input {tensor.name!r} has dtype {array.dtype}, not {tensor.dtype}")
    bind_dimensions(Graph((tensor,), (), (), {}), [array.shape])
    return Tensor(tensor.name, tensor.dtype, tensor.shape, np.require(array, requirements="C"))


def renumbered(instruction: Instruction, moved: Mapping[int, int]) -> Instruction:
    """The instruction, after some slots have been given other numbers."""
    match instruction:
        case Launch(slots=slots):
            return instruction._replace(slots=tuple(moved.get(slot, slot) for slot in slots))
        case Copy(to, source) | CopyRow(to, source):
            return instruction._replace(to=moved.get(to, to), source=moved.get(source, source))
        case CheckFlag(slot) | ReadSizes(slot) | Reserve(slot):
            return instruction._replace(slot=moved.get(slot, slot))
    return instruction
