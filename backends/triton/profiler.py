"""Times a plan's launches: on a GPU with an event after each, and in the interpreter by the host's clock."""

import time
import weakref
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from kernelyard.backends.api import Artifact, Linker
from kernelyard.backends.ir.sizes import Size, resolve
from kernelyard.backends.plan.frame import Frame
from kernelyard.backends.plan.instructions import Copy, Launch
from kernelyard.backends.plan.timing import Span, Stopwatch, Tally
from kernelyard.backends.triton import targets
from kernelyard.backends.triton.binary import Binary
from kernelyard.backends.triton.calls import Call, Calls
from kernelyard.backends.triton.driver import Device
from kernelyard.backends.triton.graphs import EventWork
from kernelyard.backends.triton.interpreter import Interpreter, interpret
from kernelyard.backends.triton.launch import Launcher
from kernelyard.backends.triton.replay import Replay

# NVIDIA's rated flops for each multiprocessor and cycle, by architecture: in float32, and in dense 16-bit products.
_RATED = {80: (128, 2048), 86: (256, 1024), 89: (256, 1024), 90: (256, 4096), 100: (256, 8192), 120: (256, 1024)}
_LEAST_FOOTPRINT, _LARGEST_FOOTPRINT, _COPIES = 2**23, 2**28, 8


class _Timed:
    """`ends` has the seconds from the latest call's start to the end of each instruction in `numbers`."""

    def __init__(self, calls: Calls) -> None:
        plan, dimensions = calls.frame.plan, calls.frame.dimensions
        launches = [number for number, it in enumerate(plan.instructions) if isinstance(it, Launch)]
        copies = [n for n, it in enumerate(plan.instructions) if isinstance(it, Copy) and resolve(it.size, dimensions)]
        self.calls, self.numbers, self.ends = calls, launches + copies, list[float]()

    def tallies(self) -> Mapping[int, Tally]:
        return {it.instruction: Tally(1, it.end - it.start) for it in self.spans()}

    def spans(self) -> Sequence[Span]:
        return [Span(number, *pair) for number, pair in zip(self.numbers, pairwise([0.0, *self.ends]), strict=False)]


class _InInterpreter(_Timed):
    def __call__(self, arguments: tuple[Any, ...], /) -> tuple[Any, ...] | None:
        return interpret(self.calls, arguments, self._run)

    def _run(self, interpreter: Interpreter, calls: Calls, addresses: Sequence[int]) -> None:
        def seconds(own: list[Call]) -> float:
            start = time.perf_counter()
            interpreter.run([(call.binary, call.programs, call.words(addresses)) for call in own])
            return time.perf_counter() - start

        self.ends = list(accumulate(map(seconds, calls.by_launch)))


class _TimedReplay(Replay):
    """After the first call the events are nodes of the plan's graph, so the host's delays are not timed."""

    def __init__(self, timed: _Timed, calls: Calls, device: Device) -> None:
        super().__init__(calls, device)
        self._timed, self._events = timed, [_event(device, self) for _ in range(1 + len(timed.numbers))]
        kernels, self._works = iter(self._works), [EventWork(self._events[0])]
        for own, event in zip(calls.by_launch, self._events[1:], strict=False):
            self._works += [*(next(kernels) for _ in own), EventWork(event)]
        self._copies = []

    def run(self, arrays: Sequence[int], workspace: int, stream: int) -> None:
        calls, driver, events = self._calls, self._driver, self._events
        super().run(arrays, workspace, stream)
        addresses = calls.addresses([*arrays, *self.constants], workspace)
        for (to, source, size), event in zip(calls.copies, events[1 + len(calls.by_launch) :], strict=True):
            driver("cuMemcpyDtoDAsync", addresses[to], addresses[source], size, stream)
            driver("cuEventRecord", event, stream)
        driver("cuStreamSynchronize", stream)
        self._timed.ends = list(accumulate(driver("cuEventElapsedTime", *pair) / 1e3 for pair in pairwise(events)))


class _OnGpu(_Timed):
    """A program with several devices runs on one GPU."""

    def __init__(self, calls: Calls, target: targets.Target, used: list[Device]) -> None:
        super().__init__(calls)
        self._launcher, self._used = Launcher(calls, target, self._replay), used
        self.submit_for_torch = self._launcher.submit_for_torch

    def __call__(self, arguments: tuple[Any, ...], /) -> tuple[Any, ...] | None:
        return self._launcher(arguments)

    def _replay(self, calls: Calls, device: Device) -> Replay:
        self._used.append(device)
        return _TimedReplay(self, calls, device)


def _event(device: Device, owner: object) -> Any:
    event = device.driver("cuEventCreate", device.driver.api.CUevent_flags.CU_EVENT_DEFAULT)
    weakref.finalize(owner, device.resources.retire, "cuEventDestroy", event)
    return event


class GpuProfiler:
    """A `Profiler`. Its peaks are those of the GPU that it last ran on; the interpreter has none."""

    threads = None

    def __init__(self, link: Linker, artifacts: Mapping[str, Artifact], target: str) -> None:
        self._binaries = {name: Binary.from_bytes(artifact.code) for name, artifact in artifacts.items()}
        self._target = targets.named(*target.partition(":")[::2])
        self._used: list[Device] = []
        self._bandwidths: dict[int, float] = {}

    def link(self, frame: Frame, watched: Mapping[int, Sequence[Size]]) -> Stopwatch:
        calls = Calls(frame, self._binaries)
        return _InInterpreter(calls) if self._target.interpreted else _OnGpu(calls, self._target, self._used)

    def flops_per_second(self, arithmetic: str) -> float | None:
        """Rated, at the GPU's highest clock: only a tuned kernel for each architecture could measure it."""
        if not self._used or (rated := _RATED.get(self._used[-1].capability)) is None:
            return None
        device = self._used[-1]
        cycles = 1e3 * device.attribute("CLOCK_RATE") * device.attribute("MULTIPROCESSOR_COUNT")
        return cycles * rated[arithmetic in ("float16", "bfloat16")]

    def bytes_per_second(self, footprint: int) -> float | None:
        """By the driver's copy. A small one would measure only the time of a launch."""
        size = 1 << (min(max(footprint, _LEAST_FOOTPRINT), _LARGEST_FOOTPRINT).bit_length() - 1)
        if self._used and size not in self._bandwidths:
            device = self._used[-1]
            driver = device.driver
            with device, device.memory(size, 0) as block:
                events = [_event(device, self) for _ in range(_COPIES)]
                for event in events:
                    driver("cuMemcpyDtoDAsync", block, block + size // 2, size // 2, 0)
                    driver("cuEventRecord", event, 0)
                driver("cuStreamSynchronize", 0)
                self._bandwidths[size] = 1e3 * size / min(driver("cuEventElapsedTime", *it) for it in pairwise(events))
        return self._bandwidths.get(size)
