"""Queues a plan on arrays that are in a GPU's memory, given their addresses."""

import math
import threading
from collections.abc import Callable, Sequence
from itertools import accumulate

from kernelyard.backends.base.errors import SetupError, UsageError
from kernelyard.backends.base.forks import cached_property
from kernelyard.backends.plan.frame import ArrayType
from kernelyard.backends.triton.callers import Caller
from kernelyard.backends.triton.calls import Calls, padded
from kernelyard.backends.triton.driver import Device, Driver, open_device
from kernelyard.backends.triton.parameters import ALIGNMENT
from kernelyard.backends.triton.replay import Replay
from kernelyard.backends.triton.spread import Spread
from kernelyard.backends.triton.targets import Target

MakeReplay = Callable[[Calls, Device], Replay]


class Submitter:
    """It touches the driver only when it is first used, so that a build needs no GPU.

    `sizes` has the bytes of each input and output. `alone` is for the profiler: it runs the plan on one GPU.
    """

    def __init__(self, calls: Calls, target: Target, alone: MakeReplay | None = None) -> None:
        self._calls, self._frame, self._target, self._alone = calls, calls.frame, target, alone
        slots = (*self._frame.inputs, *self._frame.results)
        self.sizes = [it.nbytes if isinstance(it, ArrayType) else 0 for it in slots]
        self._filled = [slot for slot, size in enumerate(self.sizes) if size]
        self._ready: dict[int, tuple[Device, Replay | Spread]] = {}
        self._fitting: Sequence[int] | None = None
        self._lock = threading.Lock()

    @cached_property
    def driver(self) -> Driver:
        try:
            return Driver()
        except SetupError as error:
            raise SetupError(f"the program was built for {self._target}, but {error}") from None

    def device(self, ordinal: int) -> Device:
        """The GPU, with the plan's kernels loaded."""
        return (self._ready.get(ordinal) or self._prepare(ordinal))[0]

    def submit(self, addresses: Sequence[int], caller: Caller) -> None:
        """Queue the plan on the caller's stream. The addresses are those of dense inputs and outputs."""
        device, replay = self._ready.get(caller.ordinal) or self._prepare(caller.ordinal)
        with device:
            if addresses != self._fitting and (misfits := self._misfits(addresses)):
                self._by_copy(misfits, addresses, caller)
            elif self._calls.workspace:
                with caller.workspace(device, self._calls.workspace) as workspace:
                    replay.run(addresses, workspace, caller.stream)
            else:
                replay.run(addresses, 0, caller.stream)

    def _misfits(self, addresses: Sequence[int]) -> list[int]:
        """The slots that are misaligned, or that an assigned input overlaps."""
        sizes, assigned = self.sizes, self._frame.plan.assigned
        misfits = set()
        if math.gcd(ALIGNMENT, *addresses) != ALIGNMENT:
            misfits = {slot for slot in self._filled if addresses[slot] % ALIGNMENT}
        if assigned:
            reaching: list[int] = []
            end = 0
            for slot in sorted(self._filled, key=addresses.__getitem__):
                start = addresses[slot]
                reaching = [it for it in reaching if addresses[it] + sizes[it] > start] if start < end else []
                for other in reaching:
                    if other in assigned and slot in assigned:
                        first, second = sorted((other, slot))
                        raise UsageError(f"inputs {first} and {second} share memory, and both are assigned")
                    if other in assigned or slot in assigned:
                        misfits.add(slot if other in assigned else other)
                reaching.append(slot)
                end = max(end, start + sizes[slot])
        if not misfits:
            self._fitting = addresses
        return sorted(misfits)

    def _by_copy(self, misfits: list[int], addresses: Sequence[int], caller: Caller) -> None:
        (device, replay), sizes, inputs = self._ready[caller.ordinal], self.sizes, len(self._frame.inputs)
        *offsets, end = accumulate((padded(sizes[slot]) for slot in misfits), initial=0)
        with caller.workspace(device, end + self._calls.workspace) as block:
            places = list(addresses)
            for slot, offset in zip(misfits, offsets, strict=True):
                places[slot] = block + offset
                if slot < inputs:
                    self.driver("cuMemcpyDtoDAsync", places[slot], addresses[slot], sizes[slot], caller.stream)
            replay.run(places, block + end, caller.stream)
            for slot in misfits:
                if slot >= inputs or slot in self._frame.plan.assigned:
                    self.driver("cuMemcpyDtoDAsync", addresses[slot], places[slot], sizes[slot], caller.stream)

    def _prepare(self, ordinal: int) -> tuple[Device, Replay | Spread]:
        with self._lock:
            if ordinal not in self._ready:
                device = open_device(self.driver, ordinal)
                if not self._target.runs_on(device.capability):
                    own = f"cuda:{device.capability}"
                    raise SetupError(f"the program was built for {self._target}, but GPU {ordinal} needs {own}")
                gpus = [device] if self._alone else [device, *self._others(ordinal)]
                with device:
                    replay = Spread(self._calls, gpus) if gpus[1:] else (self._alone or Replay)(self._calls, device)
                self._ready[ordinal] = device, replay
            return self._ready[ordinal]

    def _others(self, ordinal: int) -> list[Device]:
        """The next GPUs that can run the program, up to one for each further device."""
        wanted = len(self._frame.plan.shares[1:])
        count = self.driver("cuDeviceGetCount") if wanted else 0
        following = ((ordinal + step) % count for step in range(1, count))
        fit = [other for other in following if self._target.runs_on(self.driver.capability(other))]
        return [open_device(self.driver, other) for other in fit[:wanted]]
