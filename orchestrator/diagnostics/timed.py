"""Twins of programs, which time each launch and copy, and work out its flops and bytes."""

import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import chain
from pkgutil import resolve_name
from typing import Any, NamedTuple

from kernelyard.backends.api import Executable, find_family
from kernelyard.backends.base.errors import InputError, UsageError
from kernelyard.backends.ir.sizes import Size, is_late, resolve
from kernelyard.backends.plan import notes, stored
from kernelyard.backends.plan.frame import Frame
from kernelyard.backends.plan.instructions import Copy, CopyRow, Launch, Plan
from kernelyard.backends.plan.notes import Note
from kernelyard.backends.plan.timing import Profiler, Span, Stopwatch, Tally
from kernelyard.orchestrator.runtime.program import Program


class Work(NamedTuple):
    """What an instruction did in one call of its plan."""

    runs: int
    seconds: float
    flops: int
    bytes: int
    lasting: Mapping[int, int]
    """By slot, what each run used of inputs and constants. Those were last touched a whole call ago."""


class Site:
    """A launch or a copy, at one set of sizes."""

    def __init__(self, frame: Frame, name: str, note: Note, slots: Sequence[int], device: int | None) -> None:
        self.name, self.note, self.device, self._slots, self._frame = name, note, device, slots, frame
        self.late = list(dict.fromkeys(filter(is_late, chain(note.flops, *note.buffers))))
        self.inputs, self.outputs = self._types(note.inputs), self._types(note.outputs)
        self.kind = name, tuple(note.ops), self.inputs, self.outputs
        """What the layers of a model have in common."""

    def work(self, tally: Tally, results: range) -> Work:
        """`results` are the slots between the inputs and the constants."""
        sums, dimensions = dict(zip(self.late, tally.sums, strict=True)), self._frame.dimensions

        def total(sizes: Iterable[Size]) -> int:
            return sum(sums[size] if size in sums else resolve(size, dimensions) * tally.runs for size in sizes)

        moved = [min(total([whole]), total(parts or [whole])) for whole, *parts in self.note.buffers]
        end = results.stop + len(self._frame.constants)
        used = zip(self._slots, moved, strict=False)
        lasting = {slot: size // tally.runs for slot, size in used if slot < end and slot not in results}
        return Work(tally.runs, tally.seconds, total(self.note.flops), sum(moved), lasting)

    def _types(self, tensors: Iterable[tuple[str, Sequence[Size]]]) -> tuple[str, ...]:
        """A size that data decides is a question mark."""
        return tuple(
            f"{dtype}[{','.join('?' if is_late(it) else str(resolve(it, self._frame.dimensions)) for it in shape)}]"
            for dtype, shape in tensors
        )


class Execution(NamedTuple):
    """One call of a plan. `start` is on the host's clock."""

    frame: Frame
    profiler: Profiler
    sites: Mapping[int, Site]
    tallies: Mapping[int, Tally]
    start: float
    spans: Sequence[Span]

    def works(self) -> dict[Site, Work]:
        """Of the instructions that ran."""
        first, sites = len(self.frame.inputs), self.sites
        results = range(first, first + len(self.frame.results))
        return {sites[n]: sites[n].work(tally, results) for n, tally in self.tallies.items() if tally.runs}


class Twins:
    """Gives each program a twin, whose calls are added to `executions`."""

    def __init__(self) -> None:
        self.executions: list[Execution] = []
        self.keeps_spans = False
        self.own_seconds = 0.0
        """What has been spent on keeping these records."""
        self.targets: dict[Profiler, str] = {}
        self._twins: dict[Program, Program] = {}
        self._profilers: dict[tuple[int, str], Profiler] = {}

    def of(self, program: Program) -> Program:
        """`UsageError` if its code cannot be timed."""
        if program not in self._twins:
            link = partial(self._link, program, self._profiler(program))
            self._twins[program] = Program(program.path, program.plan, program.module._replace(link=link))
        return self._twins[program]

    def _profiler(self, program: Program) -> Profiler:
        module, target = program.module, program.module.labels["target"]
        if (key := (id(module), target)) not in self._profilers:
            try:
                if not (maker := find_family(target).profiler):
                    raise UsageError(f"the target {target} has no profiler")
                self._profilers[key] = resolve_name(maker)(module.link, module.artifacts, target)
            except UsageError as error:
                raise UsageError(f"{program.path} cannot be profiled: {error}") from None
            self.targets[self._profilers[key]] = target
        return self._profilers[key]

    def _link(self, program: Program, profiler: Profiler, frame: Frame) -> Executable:
        try:
            sites = _sites(frame, frame.plan)
        except (zlib.error, *stored.MALFORMED) as error:
            reason = f"its notes for the profiler are damaged ({error!r:.100}); build it again"
            raise InputError(f"{program.path}: {reason}") from None
        watch = profiler.link(frame, {number: it.late for number, it in sites.items()})
        return _Recorded(self, watch, Execution(frame, profiler, sites, {}, 0.0, ()))


class _Recorded:
    """An `Executable` and, if its stopwatch is one, a `DeviceExecutable`."""

    def __init__(self, twins: Twins, watch: Stopwatch, blank: Execution) -> None:
        self._twins, self._watch, self._blank = twins, watch, blank

    def __call__(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        start = time.perf_counter()
        if (results := self._watch(arguments)) is not None:
            self._record(start)
        return results

    def submit_for_torch(self, addresses: Sequence[int], device: int) -> None:
        start, watch = time.perf_counter(), self._watch
        watch.submit_for_torch(addresses, device)  # type: ignore[attr-defined]
        self._record(start)

    def _record(self, start: float) -> None:
        end, twins = time.perf_counter(), self._twins
        spans = self._watch.spans() if twins.keeps_spans else ()
        twins.executions.append(self._blank._replace(tallies=self._watch.tallies(), start=start, spans=spans))
        twins.own_seconds += time.perf_counter() - end


def _sites(frame: Frame, plan: Plan) -> dict[int, Site]:
    """By their numbers among the instructions. Without notes, a kernel's name still gives its first ops."""
    kept, found = notes.unpack(plan.notes) if plan.notes else [], {}
    for number, it in enumerate(plan.instructions):
        if isinstance(it, Launch):
            bare = Note(it.kernel.split("_")[:-1], (), (), (), "float32", (), ())
            found[number] = Site(frame, it.kernel, bare if it.note is None else kept[it.note], it.slots, it.device)
        elif isinstance(it, Copy | CopyRow):
            copied = [("uint8", [it.size])]
            note = Note(["Copy"], (), copied, copied, "float32", (), [[it.size], [it.size]])
            found[number] = Site(frame, "copy", note, (it.source, it.to), None)
    return found
