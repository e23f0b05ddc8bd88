"""Times a plan's instructions, by launching native/profile.c's probe round each, and measures the CPU's peaks."""

import ctypes
import statistics
from collections.abc import Mapping, Sequence
from enum import IntEnum
from itertools import accumulate
from typing import Any

import numpy as np

from kernelyard.backends.api import Artifact, Linker
from kernelyard.backends.base.errors import LoadError, UsageError
from kernelyard.backends.c import isa, objects
from kernelyard.backends.c.libraries import RUNTIME
from kernelyard.backends.c.load import NativeLinker
from kernelyard.backends.ir.sizes import Size
from kernelyard.backends.plan.frame import Frame, frame_for
from kernelyard.backends.plan.instructions import Instruction, Jump, Launch, Plan
from kernelyard.backends.plan.timing import Span, Tally

_PROBE = "probe"
_MOST_SPANS = 100_000
_TALLY_WORDS = 3
_TRIAL_NANOSECONDS, _TRIALS = 500_000, 8
_LARGEST_FOOTPRINT = 2**28
_SUMS = 12


class _Trial(IntEnum):
    """As in native/profile.c."""

    FLOATS = 0
    BYTES = 1
    BYTES_AVX512_VNNI = 2
    BYTES_AVX_VNNI = 3
    PAIRS_AVX512_BF16 = 4
    READING = 5
    COPYING = 6


# By dtype: the trials, the CPU feature that each needs, and the products that it sums in each lane.
_BYTES = [
    (_Trial.BYTES, "avx2", 4),
    (_Trial.BYTES_AVX512_VNNI, "avx512_vnni", 4),
    (_Trial.BYTES_AVX_VNNI, "avx_vnni", 4),
]
_NARROW = {"int8": _BYTES, "uint8": _BYTES, "bfloat16": [(_Trial.PAIRS_AVX512_BF16, "avx512_bf16", 2)]}


class Stopwatch:
    """The plan with probes. It has the frame's memory, so it runs as the plan itself does."""

    def __init__(self, link: Linker, frame: Frame, watched: Mapping[int, Sequence[Size]], overhead: float) -> None:
        self._overhead = overhead
        # Each tally has a cache line to itself, since devices write them at the same time.
        *starts, end = accumulate((-(-(_TALLY_WORDS + len(it)) // 8) * 8 for it in watched.values()), initial=0)
        self._places = {number: (at, len(watched[number])) for number, at in zip(watched, starts, strict=True)}
        self._tallies, self._log = np.zeros(end, np.int64), np.zeros(2 + 3 * _MOST_SPANS, np.int64)
        groups = [self._probed(number, it, watched.get(number)) for number, it in enumerate(frame.plan.instructions)]
        moved = list(accumulate(map(len, groups), initial=0))
        listed = [it._replace(target=moved[it.target]) if isinstance(it, Jump) else it for own in groups for it in own]
        self._run = link(frame._replace(plan=frame.plan._replace(instructions=tuple(listed))))

    def __call__(self, arguments: tuple[Any, ...], /) -> tuple[Any, ...] | None:
        self._tallies[:], self._log[:2] = 0, (0, _MOST_SPANS)
        return self._run(arguments)

    def tallies(self) -> Mapping[int, Tally]:
        words, found = self._tallies.tolist(), {}
        for number, (at, count) in self._places.items():
            _, runs, nanoseconds, *sums = words[at : at + _TALLY_WORDS + count]
            found[number] = Tally(runs, max(nanoseconds * 1e-9 - runs * self._overhead, nanoseconds * 1e-10), sums)
        return found

    def spans(self) -> Sequence[Span]:
        rows = self._log[2:].reshape(-1, 3)[: self._log[0]].tolist()
        return [Span(number, (start - rows[0][1]) * 1e-9, (end - rows[0][1]) * 1e-9) for number, start, end in rows]

    def _probed(self, number: int, it: Instruction, sizes: Sequence[Size] | None) -> list[Instruction]:
        if sizes is None:
            return [it]
        tally = self._tallies.ctypes.data + 8 * self._places[number][0]
        before = Launch(_PROBE, (), numbers=(1, tally, 0), device=it.device if isinstance(it, Launch) else None)
        return [before, it, before._replace(numbers=(1, tally, self._log.ctypes.data, number, len(sizes), *sizes))]


class CpuProfiler:
    """A `Profiler`. Its peaks are those of the target's vectors, on the threads that the programs use."""

    def __init__(self, link: Linker, artifacts: Mapping[str, Artifact], target: str) -> None:
        if not isinstance(link, NativeLinker) or RUNTIME.name not in artifacts:
            raise UsageError("it has no kernel that runs here")
        code = artifacts[RUNTIME.name].code
        runtime = objects.load({it.code for it in artifacts.values()}, code)[code]
        try:
            probe, trial = runtime.address("ky_probe"), runtime.address("ky_trial")
        except LoadError:
            raise UsageError("it was built by a release that had no profiler; build it again") from None
        self._link = NativeLinker(artifacts, link.threads)
        self._link.addresses = {**link.addresses, _PROBE: probe}
        self._trial = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)(trial)
        self._lanes = isa.choose(target.partition(":")[2]).lanes
        self._bandwidths: dict[int, float] = {}
        self.threads = link.threads
        self._overhead = self._probes_own_time()

    def link(self, frame: Frame, watched: Mapping[int, Sequence[Size]]) -> Stopwatch:
        return Stopwatch(self._link, frame, watched, self._overhead)

    def flops_per_second(self, arithmetic: str) -> float:
        """Any product can be done in floats, so that is the least."""
        narrow = [it for it in _NARROW.get(arithmetic, ()) if not isa.Isa("", 0, (it[1],)).missing()]
        trials = [(_Trial.FLOATS, 1), *((kind, products) for kind, _, products in narrow)]
        return max(self._rounds_per_second(kind) * _SUMS * self._lanes * 2 * products for kind, products in trials)

    def bytes_per_second(self, footprint: int) -> float:
        """Measured at the power of two below, for which a nearer cache may do."""
        each = 1 << (max(min(footprint, _LARGEST_FOOTPRINT) // self.threads, 2**13).bit_length() - 1)
        if each not in self._bandwidths:
            rounds = max(self._rounds_per_second(kind, each) for kind in (_Trial.READING, _Trial.COPYING))
            self._bandwidths[each] = rounds * each
        return self._bandwidths[each]

    def _rounds_per_second(self, kind: _Trial, size: int = 0) -> float:
        """Of all the threads together; 0 if the runtime has no such trial."""
        memory = np.full(size * self.threads + 128, 2, np.uint8)
        skipped = -memory.ctypes.data % 64
        job, rates = np.array([kind, 1, memory.ctypes.data + skipped, size], np.int64), list[float]()
        while len(rates) < (_TRIALS if size < 2**24 else _TRIALS // 2):
            nanoseconds = self._trial(job.ctypes.data, self.threads)
            if memory[skipped] == 1:
                return 0.0
            if nanoseconds < _TRIAL_NANOSECONDS:
                job[1] *= 2
            else:
                rates.append(int(job[1]) * self.threads * 1e9 / nanoseconds)
        return max(rates)

    def _probes_own_time(self) -> float:
        """What two probes measure with nothing between them: a jump to the next instruction."""
        jumps = tuple(Jump(place + 1, 1) for place in range(64))
        frame = frame_for(Plan(jumps, (), (), (), (), frozenset(), frozenset(), {}, ()), ())
        watch = Stopwatch(self._link, frame, dict.fromkeys(range(len(jumps)), ()), 0.0)
        watch(()), watch(())
        return statistics.median(it.seconds for it in watch.tallies().values())
