"""Links a plan for the runtime: writes the words of native/plan.h, and those that native/python.c needs beside them."""

import ctypes
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from kernelyard.backends.api import Artifact, Executable
from kernelyard.backends.c import objects
from kernelyard.backends.c.control import ControlLinker
from kernelyard.backends.c.libraries import RUNTIME, is_routine, routine_number
from kernelyard.backends.c.words import INSTRUCTION_WORDS, Opcode, Words
from kernelyard.backends.ir.sizes import Resolved
from kernelyard.backends.plan.devices import portions, stages
from kernelyard.backends.plan.frame import ArrayType, Frame, LateType
from kernelyard.backends.plan.instructions import CheckFlag, Copy, FlagError, Launch, Plan
from kernelyard.lazy import NamedTuple

MOST_THREADS = 256

_INPUT_WORDS, _OUTPUT_WORDS = 5, 3
_FLAG_BYTES = 64
_MAKER = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)


class Stage(NamedTuple):
    """Heads the launches that devices do at the same time: each device's threads, and the bounds of its launches."""

    threads: list[int]
    starts: list[int]


class Kept(list[Any]):
    """The objects whose addresses some words hold."""

    def address(self, value: object) -> int:
        self.append(value)
        return id(value)


class PlanEncoder:
    """Writes plans for `ky_run`, given the address of each unit. Addresses reach the words as they are, untouched."""

    def __init__(self, addresses: Mapping[str, int], threads: int) -> None:
        self.addresses, self.threads = addresses, min(threads, MOST_THREADS)
        self._routines = [
            word for it in sorted(filter(is_routine, addresses)) for word in (routine_number(it), addresses[it])
        ]

    def words(self, frame: Frame, constants: Iterable[int]) -> list[int]:
        """The `ky_plan` whose constants are at these addresses."""
        return self._words_and_messages(frame, constants)[0]

    def _words_and_messages(self, frame: Frame, constants: Iterable[int]) -> tuple[list[int], list[str]]:
        plan, checks = frame.plan, frame.plan.only(CheckFlag)
        if plan.has_control:
            linker = ControlLinker(frame, self.addresses)
            words, messages = linker.words(), linker.messages
        else:
            words, messages = self._straight(frame), [message for check in checks for message in check.messages]
        return self.headed(frame, words, constants), messages

    def headed(self, frame: Frame, words: Words, constants: Iterable[int]) -> list[int]:
        """The `ky_plan` that has these instructions."""
        plan, checks = frame.plan, frame.plan.only(CheckFlag)
        # No caller sees a flag, so it lies in the arena.
        *flags, arena = range(frame.arena, frame.arena + _FLAG_BYTES * len(checks) + 1, _FLAG_BYTES)
        places, count = words.offset([*flags, *constants, *frame.offsets]), len(words.records) // INSTRUCTION_WORDS
        slots = [len(plan.inputs) + len(plan.outputs), len(flags), len(frame.constants), len(frame.offsets)]
        return words.listed([words.offset(self._routines), self.threads, arena, *slots, places, count])

    def _straight(self, frame: Frame) -> Words:
        plan, dimensions = frame.plan, frame.dimensions
        work, checks = self.staged(plan), plan.only(CheckFlag)
        words = Words(INSTRUCTION_WORDS * (len(work) + len(checks)))
        resolved = Resolved(dimensions)
        for it in work:
            if isinstance(it, Stage):
                words.records += [Opcode.ON_DEVICES, len(it.threads), words.offset(it.threads), words.offset(it.starts)]
            elif isinstance(it, Copy):
                words.records += [Opcode.COPY, it.to, it.source, resolved[it.size]]
            else:
                numbers = it.numbers_at(dimensions) if it.nests else resolved.each(it.numbers)
                lists = words.offset(it.slots), words.offset(numbers)
                words.records += [Opcode.LAUNCH, self.addresses[it.kernel], *lists]
        for check, earlier in zip(checks, accumulate((len(it.messages) for it in checks), initial=0), strict=False):
            words.records += [Opcode.CHECK_FLAG, check.slot, earlier, 0]
        return words

    def staged(self, plan: Plan) -> list[Launch | Copy | Stage]:
        """The launches and copies, with those of one stage grouped by device."""
        groups = portions(max(self.threads, len(plan.shares)), plan.shares)
        work = [it for it in plan.instructions if isinstance(it, (Launch, Copy))]
        staged: list[Launch | Copy | Stage] = []
        for stage in stages([it.device if isinstance(it, Launch) else None for it in work]):
            if threads := [len(groups[device]) for device in stage if device is not None]:
                staged.append(Stage(threads, list(accumulate(map(len, stage.values()), initial=len(staged) + 1))))
            staged += [work[number] for numbers in stage.values() for number in numbers]
        return staged


class NativeLinker(PlanEncoder):
    """A `Linker` for some artifacts, which it loads."""

    def __init__(self, artifacts: Mapping[str, Artifact], threads: int) -> None:
        runtime = artifacts.get(RUNTIME.name)
        self._objects = objects.load({it.code for it in artifacts.values()}, runtime.code if runtime else None)
        super().__init__({name: self._objects[it.code].address(it.symbol) for name, it in artifacts.items()}, threads)

    def __call__(self, frame: Frame) -> Executable:
        executable: Executable = _MAKER(self.addresses[RUNTIME.name])(self.encode(frame, Kept([self._objects])))
        return executable

    def encode(self, frame: Frame, kept: Kept) -> tuple[Any, ...]:
        """What `ky_runtime` takes."""
        words, messages = self._words_and_messages(frame, [constant.ctypes.data for constant in frame.constants])
        return _signature(frame, messages, kept), array("q", words).tobytes(), kept, frame.constants


def _signature(frame: Frame, messages: Sequence[str], kept: Kept) -> bytes:
    inputs, outputs = len(frame.plan.inputs), len(frame.plan.outputs)
    words = Words(_INPUT_WORDS * inputs + _OUTPUT_WORDS * outputs)
    words.records += array_records(frame, words, kept)
    return words.after([*python_header(kept), id(FlagError), kept.address(tuple(messages)), inputs, outputs])


def python_header(kept: Kept) -> list[int]:
    """What the runtime would otherwise need Python's and NumPy's headers for."""
    return [id(None), id(np.ndarray), kept.address(np.empty), object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)]


def array_records(frame: Frame, words: Words, kept: Kept) -> Iterator[int]:
    """What each input must be, and then how each output is made."""
    for slot, it in enumerate(frame.inputs):
        dtype = kept.address(np.dtype(it.dtype))
        yield from (dtype, slot in frame.plan.assigned, it.nbytes, len(it.shape), words.offset(it.shape))
    for output in frame.results[: len(frame.plan.outputs)]:
        if isinstance(output, ArrayType):
            yield from (0, kept.address((output.shape, np.dtype(output.dtype))), output.nbytes)
        elif isinstance(output, LateType):
            yield from (0, kept.address(np.dtype(output.dtype)), -1 - len(output.shape))
        else:
            yield from (kept.address(output), 0, 0)
