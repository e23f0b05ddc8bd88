"""The half of the C backend that a miss needs: it writes kernels' source, and compiles it."""

import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelyard.backends.api import Artifact, Crashed, Exhausted, Interrupted, Labels, Library, Outcome, Rejected, Unit
from kernelyard.backends.base.process import Limits
from kernelyard.backends.c import narrow, prebuilt, render, specialise
from kernelyard.backends.c.isa import BASELINE, Isa
from kernelyard.backends.c.toolchain import Toolchain, error_line
from kernelyard.backends.loops.kernel import Binding, Kernel
from kernelyard.lazy import dataclass

_LEAST_LIBRARY_LIMIT = 120.0
_TRIVIAL = Kernel(())
_PROBES = 4


@dataclass(frozen=True)
class Generator:
    """Builds many kernels in one compiler run, and narrows a failed run to its culprits."""

    isa: Isa
    toolchain: Toolchain
    specialises: bool
    flags: Callable[[Isa], Sequence[str]]

    def variant(self, kernel: Kernel, binding: Binding) -> str:
        """Usually none: the runtime chooses tiles and threads, call by call."""
        return specialise.variant(binding) if self.specialises else narrow.variant(kernel, binding, self.isa.lanes)

    def source(self, kernel: Kernel) -> str:
        return "" if render.objection(kernel) else render.source_file([render.render(kernel, self._isa_for(kernel))])

    def _isa_for(self, kernel: Kernel) -> Isa:
        """A decoder of quantised weights shares whole vectors with the products' library, so it has the same width."""
        decodes = any(nest.product and nest.product.encoding for nest in kernel.nests)
        return BASELINE if kernel.basic and not decodes else self.isa

    def prebuilt(self, library: Library, labels: Labels) -> Artifact | None:
        code = prebuilt.find(library, self.isa, self.toolchain, dict(labels)["compiler"])
        return Artifact(library.name, 0.0, code) if code else None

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
            outcomes |= self._kernels(batch, self.flags(chosen), limits, trusted=False)
        return [outcomes[unit.name] for unit in units]

    def _library(self, library: Library, limits: Limits) -> Outcome:
        # The user's limit is for kernels, which can be split. This cannot, so a compiler that works gets longer.
        if limits.seconds < _LEAST_LIBRARY_LIMIT:
            self._probe(self.flags(self.isa), limits)
            limits = replace(limits, seconds=_LEAST_LIBRARY_LIMIT)
        start, source = time.perf_counter(), prebuilt.LibrarySource.of(library, self.isa)
        result = self.toolchain.compile(source.text, source.flags, [library.name], limits)
        if isinstance(result, bytes):
            return Artifact(library.name, time.perf_counter() - start, result)
        if isinstance(result, Interrupted):
            return result
        self._probe(self.flags(self.isa), limits)
        raise self.toolchain.broken(result.message)

    def _kernels(
        self, batch: list[render.Source], flags: Sequence[str], limits: Limits, trusted: bool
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
