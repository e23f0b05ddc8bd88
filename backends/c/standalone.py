"""Writes a program as a library that needs only the C library, and its header. native/standalone.h has the records."""

import platform
import re
from collections.abc import Iterable, Sequence
from typing import BinaryIO

import numpy as np

from kernelyard.backends.api import Library, TargetBuild
from kernelyard.backends.base.errors import UsageError
from kernelyard.backends.c import isa
from kernelyard.backends.c.any_sizes import Linked, dimensions_of, link_sizes, link_work
from kernelyard.backends.c.elf import Address
from kernelyard.backends.c.libraries import EMBEDDED, RUNTIME, STANDALONE
from kernelyard.backends.c.merge import MergedLibrary
from kernelyard.backends.c.toolchain import NATIVE
from kernelyard.backends.ir.dtypes import ITEMSIZE, SUB_BYTE
from kernelyard.backends.ir.graph import Tensor
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.ir.randomness import stated_inputs
from kernelyard.backends.ir.sizes import is_late
from kernelyard.backends.plan.instructions import Plan

_FUNCTIONS = ("run", "error", "input", "output", "target", "set_threads", "threads", "seed")
_DLPACK_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}
_COMPUTED, _LATE, _PLACEHOLDER = range(3)

# For each feature: its bits in CPUID 1's ECX and in CPUID 7's EBX, and the registers that the system must save.
_YMM, _ZMM = 0x06, 0xE6
_NEEDS = {
    "fma": (1 << 12, 0, _YMM),
    "f16c": (1 << 29, 0, _YMM),
    "avx2": (1 << 28, 1 << 5, _YMM),
    "bmi2": (0, 1 << 8, 0),
    "avx512f": (0, 1 << 16, _ZMM),
    "avx512dq": (0, 1 << 17, _ZMM),
    "avx512bw": (0, 1 << 30, _ZMM),
    "avx512vl": (0, 1 << 31, _ZMM),
}


def targets(stated: str) -> list[str]:
    """Plain `cpu` is for any CPU of this family. Baseline code is left out if better code needs no more."""
    if stated != "cpu":
        return [stated]
    family = [it for it in isa.ISAS if it.machine == platform.machine()]
    last = next(place for place, it in enumerate(family) if not it.features)
    return [f"cpu:{it.name}" for it in sorted(family[: last + 1], key=lambda it: bool(it.missing()))]


def libraries(first: bool) -> list[Library]:
    return [EMBEDDED, STANDALONE] if first else [EMBEDDED]


def header(name: str, plan: Plan) -> str:
    """It holds no text of the model's."""
    text = (NATIVE / "interface.h").read_text()
    text = text.replace("_INPUTS = 0", f"_INPUTS = {len(stated_inputs(plan.inputs))}")
    return text.replace("_OUTPUTS = 0", f"_OUTPUTS = {len(plan.outputs)}").replace("NAME", name)


def _isa(build: TargetBuild) -> isa.Isa:
    return isa.choose(build.target.partition(":")[2])


def write(file: BinaryIO, name: str, builds: Sequence[TargetBuild]) -> None:
    machine, *others = dict.fromkeys(_isa(it).machine for it in builds)
    if others:
        raise UsageError(f"one library cannot be for both {machine} and {others[0]}; write one for each")
    front, plan = builds[0].artifacts[STANDALONE.name], builds[0].plan
    codes = [it.code for build in builds for unit, it in build.artifacts.items() if unit != RUNTIME.name]
    library = MergedLibrary(file, machine, codes)
    model = _Records(library, plan).model(sorted(builds, key=lambda it: isa.ISAS.index(_isa(it))))
    functions = {f"{name}_{it}": library.address(front.code, f"NAME_{it}") for it in _FUNCTIONS}
    library.finish(functions, {"ky_this_model": model}, library.address(front.code, front.symbol))


class _Records:
    """Each method gives the words of a record, or the address of what it has stored."""

    def __init__(self, library: MergedLibrary, plan: Plan) -> None:
        self._library, self._plan = library, plan
        self._dimensions = {size: number for number, size in enumerate(dimensions_of(plan))}

    def model(self, builds: Sequence[TargetBuild]) -> Address:
        plan, words = self._plan, self._library.words
        inputs = stated_inputs(plan.inputs)
        counts = [len(inputs), len(plan.outputs), len(self._dimensions), len(plan.inputs) - len(inputs), len(builds)]
        tables: list[list[int]] = [
            [word for slot, x in enumerate(inputs) for word in self._tensor(x, assigned=slot in plan.assigned)],
            [word for k, x in enumerate(plan.outputs) for word in self._tensor(x, placeholder=k in plan.placeholders)],
            [self._text(f"{str(it)!r:.80}") for it in self._dimensions],
            [word for it in builds for word in self._target(it)],
        ]
        return words([*counts, *map(words, tables)])

    def _text(self, text: str) -> Address:
        return self._library.constant(text.encode(errors="backslashreplace") + b"\0")

    def _array(self, array: Array) -> Address:
        return self._library.constant(array.reshape(-1).view(np.uint8).data)

    def _tensor(self, x: Tensor, *, assigned: bool = False, placeholder: bool = False) -> list[int]:
        words = self._library.words
        code = _DLPACK_CODES["uint" if x.dtype in SUB_BYTE else re.sub(r"\d", "", x.dtype)]
        dtype_and_rank = code | 8 * ITEMSIZE[x.dtype] << 8 | 1 << 16 | len(x.shape) << 32
        shape = words([it if isinstance(it, int) else -1 for it in x.shape])
        names = words([0 if isinstance(it, int) or is_late(it) else self._text(str(it)) for it in x.shape])
        numbers = words([-1 if isinstance(it, int) else self._dimensions.get(it, -1) for it in x.shape])
        kind = _LATE if is_late(x.shape) else _PLACEHOLDER if placeholder else _COMPUTED
        info = [self._text(x.name), dtype_and_rank, shape, names, int(assigned)]
        return [*info, self._text(f"{x.name!r:.80}"), numbers, kind]

    def _plans(self, plans: Iterable[Linked]) -> list[int]:
        words = self._library.words
        return [words(table) for it in plans for table in (it.words, list(map(self._text, it.messages)))]

    def _target(self, build: TargetBuild) -> list[int]:
        library = self._library
        units = {name: it for name, it in build.artifacts.items() if name not in (RUNTIME.name, STANDALONE.name)}
        addresses = {name: library.address(it.code, it.symbol) for name, it in units.items()}
        constructors = [
            at for code in dict.fromkeys(it.code for it in units.values()) for at in library.constructors(code)
        ]
        needs = [0, 0, 0]
        for feature in _isa(build).features:
            needs = [ours | its for ours, its in zip(needs, _NEEDS[feature], strict=True)]
        plans = self._plans([link_sizes(build.plan), link_work(build.plan, addresses, self._array)])
        return [self._text(build.target), *needs, library.words([*constructors, 0]), addresses[EMBEDDED.name], *plans]
