"""The C backend."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from kernelyard.backends.api import (
    Artifact,
    Executable,
    Labels,
    Library,
    Linker,
    Outcome,
    Unit,
)
from kernelyard.backends.base.errors import SetupError
from kernelyard.backends.base.process import Limits
from kernelyard.backends.c.isa import Isa, choose
from kernelyard.backends.c.libraries import RECIPES, RUNTIME, routine_for
from kernelyard.backends.c.load import NativeLinker
from kernelyard.backends.c.toolchain import COMMON_FLAGS, Recorded, Toolchain, is_plain_gcc
from kernelyard.backends.costs import COSTS
from kernelyard.backends.generators import source_digest
from kernelyard.backends.loops.kernel import Binding, Kernel, combiner
from kernelyard.backends.plan.frame import Frame
from kernelyard.lazy import dataclass

if TYPE_CHECKING:
    from kernelyard.backends.c.generator import Generator

# The vectors are explicit and the invariants hoisted, so -O1 would take twice as long for code that is no faster.
# KY_OPTIMISED marks the exceptions.
_KERNEL_FLAGS = ("-Og", "-fexpensive-optimizations", "-fno-asynchronous-unwind-tables", "-lm")


def for_target(variant: str | None, specialises: bool = False) -> "CBackend":
    """The backend for `cpu` or `cpu:VARIANT`, with the compiler that the environment names for it."""
    isa = choose(variant)
    return CBackend(isa, Toolchain.from_environment(isa.machine if isa.name == variant else None), specialises)


@dataclass(frozen=True)
class CBackend:
    """An instruction set and a compiler: the labels of their kernels, and how those are made and loaded."""

    isa: Isa
    toolchain: Toolchain
    specialises: bool = False
    """Whether each kernel is compiled for its own sizes."""

    overhead = 0.04
    runtime = RUNTIME

    def _generator(self) -> "Generator":
        """A warm build generates nothing, and so does not import it."""
        from kernelyard.backends.c.generator import Generator

        return Generator(self.isa, self.toolchain, self.specialises, self._flags)

    def variant(self, kernel: Kernel, binding: Binding) -> str:
        return self._generator().variant(kernel, binding)

    def source(self, kernel: Kernel) -> str:
        return self._generator().source(kernel)

    def compile(self, units: Sequence[Unit], limits: Limits) -> list[Outcome]:
        return self._generator().compile(units, limits)

    def prebuilt(self, library: Library, labels: Labels) -> Artifact | None:
        return self._generator().prebuilt(library, labels)

    def _flags(self, isa: Isa) -> tuple[str, ...]:
        return (*COMMON_FLAGS, *_KERNEL_FLAGS, *(("-O3",) if self.specialises else ()), *isa.flags, *isa.kernel_flags)

    def fingerprint(self) -> Labels:
        return (
            ("target", f"cpu:{self.isa.name}"),
            ("compiler", self.toolchain.identity()),
            ("flags", " ".join(self._flags(self.isa))),
            ("generator", f"c {source_digest('costs.py', 'c/*.py', 'c/native/*.[ch]')}"),
        )

    def compiler_program(self) -> tuple[str, str] | None:
        program, *arguments = self.toolchain.command or ("",)
        path = None if arguments else shutil.which(program)
        return (path, source_digest("c/toolchain.py")) if path else None

    def decides_identity(self, program: bytes, identity: str) -> bool:
        """A script, ccache or a clang whose version is in a library answers for other files."""
        return is_plain_gcc(program, identity.rpartition(", ")[0])

    def with_identity(self, identity: str) -> "CBackend":
        return replace(self, toolchain=Recorded((), identity))

    def libraries(self, kernel: Kernel) -> tuple[Library, ...]:
        return (RUNTIME, *dict.fromkeys(filter(None, map(routine_for, kernel.nests))))

    def estimate(self, unit: Unit) -> float:
        if isinstance(unit, Library):
            return RECIPES[unit].seconds
        values = [value for nest in unit.nests for value in nest.values]
        plain = 0.002 + sum(0.0001 + 0.0002 * min(COSTS.get(it.op, 0), 60) for it in values)
        plain += 0.0003 * sum(len(nest.accesses) for nest in unit.nests)
        # A reduction takes two functions, and a vector of 64-bit elements goes through memory.
        return plain + sum(0.004 * bool(combiner(it.op)) + 0.0006 * it.dtype.endswith("64") for it in values)

    def load(self, artifacts: Mapping[str, Artifact], threads: int) -> Linker:
        missing = self.isa.missing()
        if not missing:
            return NativeLinker(artifacts, threads)

        def refuse(frame: Frame) -> Executable:
            def execute(arguments: object) -> None:
                raise SetupError(f"this CPU cannot run cpu:{self.isa.name}: it lacks {', '.join(missing)}")

            return execute

        return refuse
