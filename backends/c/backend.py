"""The C backend."""

import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from kernelyard.backends.api import (
    Artifact,
    Crashed,
    Executable,
    Exhausted,
    Interrupted,
    Labels,
    Library,
    Linker,
    Outcome,
    Rejected,
    Unit,
)
from kernelyard.backends.base import lazy
from kernelyard.backends.base.errors import SetupError
from kernelyard.backends.base.lazy import dataclass
from kernelyard.backends.base.process import Limits
from kernelyard.backends.c.isa import BASELINE, Isa, choose
from kernelyard.backends.c.libraries import RECIPES, RUNTIME, routine_for
from kernelyard.backends.c.load import NativeLinker
from kernelyard.backends.c.toolchain import COMMON_FLAGS, Recorded, Toolchain, error_line, is_plain_gcc
from kernelyard.backends.costs import COSTS
from kernelyard.backends.generators import source_digest
from kernelyard.backends.loops.kernel import Binding, Kernel, combiner
from kernelyard.backends.plan.frame import Frame

if TYPE_CHECKING:
    import traceback

    from kernelyard.backends.c import narrow, prebuilt, render, specialise
else:
    traceback = lazy.module("traceback")
    narrow, prebuilt, render, specialise = (
        lazy.module(f"{__package__}.{it}") for it in ("narrow", "prebuilt", "render", "specialise")
    )

# The vectors are explicit and the invariants hoisted, so -O1 would take twice as long for code that is no faster.
# KY_OPTIMISED marks the exceptions.
_KERNEL_FLAGS = ("-Og", "-fexpensive-optimizations", "-fno-asynchronous-unwind-tables", "-lm")

_LEAST_LIBRARY_LIMIT = 120.0
_TRIVIAL = Kernel(())
_PROBES = 4


def for_target(variant: str | None, specialises: bool = False) -> "CBackend":
    """The backend for `cpu` or `cpu:VARIANT`, with the compiler that the environment names for it."""
    isa = choose(variant)
    return CBackend(isa, Toolchain.from_environment(isa.machine if isa.name == variant else None), specialises)


@dataclass(frozen=True)
class CBackend:
    """Builds many kernels in one compiler run, and narrows a failed run to its culprits."""

    isa: Isa
    toolchain: Toolchain
    specialises: bool = False
    """Whether each kernel is compiled for its own sizes."""

    overhead = 0.04
    runtime = RUNTIME

    def variant(self, kernel: Kernel, binding: Binding) -> str:
        """Usually none: the runtime chooses tiles and threads, call by call."""
        return specialise.variant(binding) if self.specialises else narrow.variant(kernel, binding, self.isa.lanes)

    def source(self, kernel: Kernel) -> str:
        return "" if render.objection(kernel) else render.source_file([render.render(kernel, self._isa_for(kernel))])

    def _flags(self, isa: Isa) -> tuple[str, ...]:
        return (*COMMON_FLAGS, *_KERNEL_FLAGS, *(("-O3",) if self.specialises else ()), *isa.flags, *isa.kernel_flags)

    def _isa_for(self, kernel: Kernel) -> Isa:
        """A decoder of quantised weights shares whole vectors with the products' library, so it has the same width."""
        decodes = any(nest.product and nest.product.encoding for nest in kernel.nests)
        return BASELINE if kernel.basic and not decodes else self.isa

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

    def prebuilt(self, library: Library, labels: Labels) -> Artifact | None:
        code = prebuilt.find(library, self.isa, self.toolchain, dict(labels)["compiler"])
        return Artifact(library.name, 0.0, code) if code else None

    def estimate(self, unit: Unit) -> float:
        if isinstance(unit, Library):
            return RECIPES[unit].seconds
        values = [value for nest in unit.nests for value in nest.values]
        plain = 0.001 * len(unit.nests) + sum(0.0002 + 0.00015 * min(COSTS.get(it.op, 0), 60) for it in values)
        # A reduction takes two functions, and a vector of 64-bit elements goes through memory.
        return plain + sum(0.008 * bool(combiner(it.op)) + 0.001 * it.dtype.endswith("64") for it in values)

    def compile(self, units: Sequence[Unit], limits: Limits) -> list[Outcome]:
        outcomes: dict[str, Outcome] = {}
        sources: dict[Isa, list[render.Source]] = {}
        for unit in units:
            if isinstance(unit, Library):
                outcomes[unit.name] = self._library(unit, limits)
                continue
            chosen = self._isa_for(unit)
            try:
                if split := render.objection(unit):
                    outcomes[unit.name] = split
                else:
                    source = render.render(unit, chosen)
                    sources.setdefault(chosen, []).append(source)
            except MemoryError:
                raise
            except Exception:
                outcomes[unit.name] = Crashed(traceback.format_exc())
        for chosen, batch in sources.items():
            outcomes |= self._kernels(batch, self._flags(chosen), limits, trusted=False)
        return [outcomes[unit.name] for unit in units]

    def _library(self, library: Library, limits: Limits) -> Outcome:
        # The user's limit is for kernels, which can be split. This cannot, so a compiler that works gets longer.
        if limits.seconds < _LEAST_LIBRARY_LIMIT:
            self._probe(self._flags(self.isa), limits)
            limits = replace(limits, seconds=_LEAST_LIBRARY_LIMIT)
        start, source = time.perf_counter(), prebuilt.LibrarySource.of(library, self.isa)
        result = self.toolchain.compile(source.text, source.flags, [library.name], limits)
        if isinstance(result, bytes):
            return Artifact(library.name, time.perf_counter() - start, result)
        if isinstance(result, Interrupted):
            return result
        self._probe(self._flags(self.isa), limits)
        raise self.toolchain.broken(result.message)

    def _kernels(
        self, batch: list["render.Source"], flags: Sequence[str], limits: Limits, trusted: bool
    ) -> dict[str, Outcome]:
        """A failure counts against a kernel only once a trivial one has been seen to compile."""
        start, text, names = time.perf_counter(), render.source_file(batch), [source.name for source in batch]
        result = self.toolchain.compile(text, flags, names, limits)
        if isinstance(result, bytes):
            seconds = (time.perf_counter() - start) / len(batch)
            return {name: Artifact(name, seconds, result) for name in names}
        if len(batch) == 1 or not (trusted or isinstance(result, Interrupted)):
            steady = self._probe(flags, limits)
            if not steady and not isinstance(result, Interrupted):
                result = Interrupted(f"the compiler is unsteady: {result.message}")
        if isinstance(result, Interrupted):
            return dict.fromkeys(names, result)
        if len(batch) > 1:
            halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
            return {name: it for half in halves for name, it in self._kernels(half, flags, limits, True).items()}
        if isinstance(result, Rejected) and (line := error_line(result.message)):
            result = replace(result, culprit=batch[0].culprit(text, line))
        return {names[0]: result}

    def _probe(self, flags: Sequence[str], limits: Limits) -> bool:
        """Whether a trivial kernel compiles at the first try. Raises `SetupError` if it does not at all."""
        text = render.source_file([render.render(_TRIVIAL, self.isa)])
        for attempt in range(_PROBES):
            result = self.toolchain.compile(text, flags, [_TRIVIAL.name], limits)
            if isinstance(result, bytes):
                return attempt == 0
            evidence = f"even a trivial kernel fails: {result.message}"
            if isinstance(result, Exhausted):
                raise self.toolchain.broken(evidence, "raise --timeout or compiler_memory, or set CC to another")
            if isinstance(result, Rejected):
                self.toolchain.identity()  # which has a clearer error for a compiler of another family
                raise self.toolchain.broken(evidence)
        raise self.toolchain.broken(evidence, "check that TMPDIR has room, or set CC to a compiler that works")

    def load(self, artifacts: Mapping[str, Artifact], threads: int) -> Linker:
        missing = self.isa.missing()
        if not missing:
            return NativeLinker(artifacts, threads)

        def refuse(frame: Frame) -> Executable:
            def execute(arguments: object) -> None:
                raise SetupError(f"this CPU cannot run cpu:{self.isa.name}: it lacks {', '.join(missing)}")

            return execute

        return refuse
