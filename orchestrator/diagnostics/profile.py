"""`kernelyard.profile`: where a call's time goes, and how near each kernel comes to the machine's peak."""

import statistics
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain
from pkgutil import resolve_name
from typing import Any, NamedTuple

from kernelyard.backends.api import find_family
from kernelyard.backends.base.errors import InputError, UsageError
from kernelyard.backends.ir.sizes import Size, is_late, resolve
from kernelyard.backends.plan import notes, stored
from kernelyard.backends.plan.frame import Frame
from kernelyard.backends.plan.instructions import Copy, CopyRow, Launch, Plan
from kernelyard.backends.plan.notes import Note
from kernelyard.backends.plan.timing import Profiler, Stopwatch, Tally
from kernelyard.orchestrator.runtime.program import Program
from kernelyard.orchestrator.telemetry.profiles import KernelProfile, KernelRun, Profile


def profile(program: Program, inputs: Sequence[Any] | Mapping[str, Any] = (), *, repeat: int = 10) -> Profile:
    """Call a program once, and then `repeat` times with each kernel timed. `inputs` go by position or by name.

    Each call assigns to copies of the inputs, and draws random numbers of its own, so nothing is changed.
    """
    if type(repeat) is not int or repeat < 1:
        raise UsageError(f"`repeat` is the number of timed calls, 1 or more, not {repeat!r:.40}")
    if not isinstance(inputs, Mapping | list | tuple):
        raise UsageError(f"the inputs are a list, or a dict by name, not a {type(inputs).__name__}")
    timed = TimedProgram(program)
    assigned = {it for slot in program.plan.assigned for it in (slot, program.plan.inputs[slot].name)}
    seconds = []
    for _ in range(1 + repeat):
        given = inputs.items() if isinstance(inputs, Mapping) else enumerate(inputs)
        fresh: dict[Any, Any] = {key: _copy(it) if key in assigned else it for key, it in given}
        start = time.perf_counter()
        timed.program(**fresh) if isinstance(inputs, Mapping) else timed.program(*fresh.values())
        seconds.append(time.perf_counter() - start)
        timed.record()
    return timed.profile(statistics.median(seconds[1:]))


def _copy(array: Any) -> Any:
    """What is no array is left for the program to refuse."""
    return next((getattr(array, name)() for name in ("clone", "copy") if hasattr(array, name)), array)


class _Timed(NamedTuple):
    """A launch or a copy."""

    name: str
    note: Note
    slots: Sequence[int]
    device: int | None

    @property
    def late(self) -> list[Size]:
        return list(dict.fromkeys(filter(is_late, chain(self.note.flops, *self.note.buffers))))


class _Work(NamedTuple):
    """What an instruction did in one call."""

    runs: int
    flops: int
    bytes: int
    lasting: int
    """Those of the bytes that are inputs' or constants', which were last used a whole call ago."""


class TimedProgram:
    """A twin of a program, whose calls are timed."""

    def __init__(self, program: Program) -> None:
        module, self._plan = program.module, program.plan
        self._target = module.labels["target"]
        try:
            if not (maker := find_family(self._target).profiler):
                raise UsageError(f"the target {self._target} has no profiler")
            self._profiler: Profiler = resolve_name(maker)(module.link, module.artifacts, self._target)
        except UsageError as error:
            raise UsageError(f"{program.path} cannot be profiled: {error}") from None
        try:
            self._timed = _timed(self._plan)
        except (zlib.error, *stored.MALFORMED) as error:
            raise InputError(f"{program.path}: the notes on its kernels are damaged ({error!r:.100})") from None
        self._calls: list[Mapping[int, Tally]] = []
        self.program = Program(program.path, self._plan, module._replace(link=self._link))

    def record(self) -> None:
        """Keep what the latest call measured."""
        self._calls.append(self._watch.tallies())

    def profile(self, seconds: float) -> Profile:
        """Of the calls but the first."""
        calls, last = self._calls[1:], self._calls[-1]
        works = {number: self._work(self._timed[number], tally) for number, tally in last.items() if tally.runs}
        groups: defaultdict[object, list[int]] = defaultdict(list)
        for number in works:
            name, note, *_ = self._timed[number]
            groups[name, *map(tuple, (note.ops, self._types(note.inputs), self._types(note.outputs)))].append(number)
        footprint = self._frame.arena + sum(it.lasting // it.runs for it in works.values())
        flops_per_second = cache(self._profiler.flops_per_second)
        kernels = []
        for numbers in groups.values():
            name, note, *_ = self._timed[numbers[0]]
            times, own = [sum(call[it].seconds for it in numbers) for call in calls], [works[it] for it in numbers]
            flops, median = sum(it.flops for it in own), statistics.median(times)
            peak = flops_per_second(note.arithmetic) if flops else None
            least = {"bytes": sum(self._moving(it, footprint) for it in own), "flops": flops / peak if peak else 0.0}
            limit = max(least, key=least.__getitem__) if median and any(least.values()) else None
            found = KernelProfile(
                name=name,
                seconds=median,
                best_seconds=min(times),
                calls=sum(it.runs for it in own),
                ops=list(note.ops),
                nodes=list(dict.fromkeys(node for it in numbers for node in self._timed[it].note.nodes if node)),
                inputs=self._types(note.inputs),
                outputs=self._types(note.outputs),
                flops=flops,
                bytes=sum(it.bytes for it in own),
                limit=limit,
                peak_share=least[limit] / median if limit else None,
            )
            kernels.append((found, numbers))
        kernels.sort(key=lambda it: -it[0].seconds)
        places = {number: place for place, (_, numbers) in enumerate(kernels) for number in numbers}
        runs = [
            KernelRun(places[n], self._timed[n].device, start, end - start) for n, start, end in self._watch.spans()
        ]
        dtypes = sorted({self._timed[number].note.arithmetic for number, it in works.items() if it.flops})
        peaks = {dtype: peak for dtype in dtypes if (peak := flops_per_second(dtype))}
        profiler, listed = self._profiler, [it for it, _ in kernels]
        return Profile(
            self._target, profiler.threads, seconds, listed, peaks, profiler.bytes_per_second(footprint), runs
        )

    def _link(self, frame: Frame) -> Stopwatch:
        self._frame = frame
        self._watch = self._profiler.link(frame, {number: it.late for number, it in self._timed.items()})
        return self._watch

    def _types(self, tensors: Iterable[tuple[str, Sequence[Size]]]) -> list[str]:
        """A size that data decides is a question mark."""
        return [
            f"{dtype}[{','.join('?' if is_late(it) else str(resolve(it, self._frame.dimensions)) for it in shape)}]"
            for dtype, shape in tensors
        ]

    def _work(self, it: _Timed, tally: Tally) -> _Work:
        plan, sums = self._plan, dict(zip(it.late, tally.sums, strict=True))

        def total(sizes: Iterable[Size]) -> int:
            return sum(
                sums[size] if size in sums else resolve(size, self._frame.dimensions) * tally.runs for size in sizes
            )

        moved = [min(total([whole]), total(parts or [whole])) for whole, *parts in it.note.buffers]
        results = range(len(plan.inputs), plan.first_temporary - len(plan.constants))
        lasting = (
            size
            for slot, size in zip(it.slots, moved, strict=False)
            if slot < plan.first_temporary and slot not in results
        )
        return _Work(tally.runs, total(it.note.flops), sum(moved), sum(lasting))

    def _moving(self, work: _Work, footprint: int) -> float:
        """The least time for its bytes. In a loop, only the first trip fetches the lasting ones from afar."""
        near, far = (self._profiler.bytes_per_second(it) for it in (work.bytes // work.runs, footprint))
        fetched = work.lasting // work.runs
        return fetched / far + (work.bytes - fetched) / near if near and far else 0.0


def _timed(plan: Plan) -> dict[int, _Timed]:
    """By their numbers among the instructions. Without notes, a kernel's name still gives its first ops."""
    kept, found = notes.unpack(plan.notes) if plan.notes else [], {}
    for number, it in enumerate(plan.instructions):
        if isinstance(it, Launch):
            bare = Note(it.kernel.split("_")[:-1], (), (), (), "float32", (), ())
            found[number] = _Timed(it.kernel, bare if it.note is None else kept[it.note], it.slots, it.device)
        elif isinstance(it, Copy | CopyRow):
            copied = [("uint8", [it.size])]
            note = Note(["Copy"], (), copied, copied, "float32", (), [[it.size], [it.size]])
            found[number] = _Timed("copy", note, (it.source, it.to), None)
    return found
