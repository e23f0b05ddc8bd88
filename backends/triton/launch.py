"""Runs a script on an NVIDIA GPU: device arrays where they are, NumPy arrays by copy."""

import threading
from itertools import accumulate
from typing import Any

import numpy as np

from kernelyard.backends.base import Slot
from kernelyard.backends.errors import SetupError, UsageError
from kernelyard.backends.triton.calls import Calls, accepts_host_arrays, padded, size_of
from kernelyard.backends.triton.dlpack import Caller, View, ordinal_of
from kernelyard.backends.triton.driver import Device, Driver, open_device
from kernelyard.backends.triton.parameters import ALIGNMENT
from kernelyard.backends.triton.replay import Replay
from kernelyard.backends.triton.spread import Spread
from kernelyard.backends.triton.targets import Target


class Launcher:
    """An `Executable`. Given any device array, it returns arrays of the same kind.

    It waits for the GPU unless every array is of one library whose stream it knows.
    """

    def __init__(self, calls: Calls, target: Target) -> None:
        self._calls, self._script, self._target = calls, calls.script, target
        self._sizes = [
            size_of(it) if isinstance(it, Slot) else 0 for it in (*self._script.inputs, *self._script.outputs)
        ]
        self._ready: dict[int, tuple[Device, Replay | Spread]] = {}
        self._lock = threading.Lock()
        try:
            self._driver = Driver()
        except SetupError as error:
            raise SetupError(f"the program was built for {target}, but {error}") from None

    def __call__(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        script = self._script
        if len(arguments) != len(script.inputs):
            return None
        ordinals = {slot: it for slot, array in enumerate(arguments) if (it := ordinal_of(array)) is not None}
        if not accepts_host_arrays(script, {slot: it for slot, it in enumerate(arguments) if slot not in ordinals}):
            return None
        if len(gpus := set(ordinals.values())) > 1:
            raise UsageError(f"the inputs are on different GPUs: {sorted(gpus)}")
        caller = Caller(arguments[min(ordinals)]) if ordinals else None
        views = {slot: self._view(caller, slot, arguments[slot]) for slot in ordinals} if caller else {}
        if any(view.slot.shape != script.inputs[slot].shape for slot, view in views.items()):
            return None
        device, replay = self._prepared(gpus.pop() if gpus else self._driver.current_ordinal())
        outputs = [self._output(caller, it) if isinstance(it, Slot) else it for it in script.outputs]
        for slot, output in enumerate(outputs, len(arguments)):
            if caller and self._sizes[slot]:
                views[slot] = caller.view(output)
        with device.current():
            self._run(device, replay, [*arguments, *outputs], views, caller.stream if caller else 0)
        return tuple(outputs)

    def _view(self, caller: Caller, slot: int, array: Any) -> View:
        try:
            view = caller.view(array)
        except (BufferError, RuntimeError) as error:
            raise UsageError(f"input {slot} cannot be passed through DLPack: {error}") from None
        if view.slot.dtype != self._script.inputs[slot].dtype:
            raise UsageError(f"input {slot} has dtype {view.slot.dtype}, not {self._script.inputs[slot].dtype}")
        if not view.dense:
            raise UsageError(f"input {slot} is a strided device array; make it contiguous")
        return view

    def _output(self, caller: Caller | None, slot: Slot) -> Any:
        if caller and not caller.can_allocate:
            raise UsageError("device arrays must come from PyTorch, CuPy or a library with __array_namespace__")
        return caller.empty(slot) if caller else np.empty(slot.shape, slot.dtype)

    def _prepared(self, ordinal: int) -> tuple[Device, Replay | Spread]:
        with self._lock:
            if ordinal not in self._ready:
                device = open_device(self._driver, ordinal)
                if not self._target.runs_on(device.capability):
                    own = f"cuda:{device.capability}"
                    raise SetupError(f"the program was built for {self._target}, but GPU {ordinal} needs {own}")
                gpus = [device, *self._others(ordinal)]
                with device.current():
                    self._ready[ordinal] = (
                        device,
                        Spread(self._calls, gpus) if gpus[1:] else Replay(self._calls, device),
                    )
            return self._ready[ordinal]

    def _others(self, ordinal: int) -> list[Device]:
        """The next GPUs that can run the program, up to one for each further device."""
        wanted = len(self._script.shares[1:])
        count = self._driver("cuDeviceGetCount") if wanted else 0
        following = ((ordinal + step) % count for step in range(1, count))
        fit = [other for other in following if self._target.runs_on(self._driver.capability(other))]
        return [open_device(self._driver, other) for other in fit[:wanted]]

    def _staged(self, views: dict[int, View]) -> list[int]:
        """The slots that need a copy: NumPy arrays, misaligned ones, and those that an assigned input overlaps."""
        sizes, assigned = self._sizes, self._script.assigned
        staged = {slot for slot in range(len(sizes)) if slot not in views or views[slot].address % ALIGNMENT}
        for written in assigned & views.keys():
            for slot, view in views.items():
                if (
                    slot != written
                    and sizes[written]
                    and -sizes[slot] < view.address - views[written].address < sizes[written]
                ):
                    if slot in assigned and sizes[slot]:
                        raise UsageError(f"inputs {written} and {slot} share memory, and both are assigned")
                    staged.add(slot)
        return sorted(slot for slot in staged if sizes[slot])

    def _run(
        self, device: Device, replay: Replay | Spread, arrays: list[Any], views: dict[int, View], handle: int
    ) -> None:
        driver, sizes, inputs = self._driver, self._sizes, len(self._script.inputs)
        stream, staged = driver.api.CUstream(handle), self._staged(views)
        *offsets, end = accumulate((padded(sizes[slot]) for slot in staged), initial=0)
        with device.memory(end + self._calls.workspace, stream) as block:
            places = [views[slot].address if slot in views else 0 for slot in range(len(arrays))]
            for slot, offset in zip(staged, offsets, strict=True):
                places[slot] = block + offset
                if slot < inputs and slot in views:
                    driver("cuMemcpyDtoDAsync", places[slot], views[slot].address, sizes[slot], stream)
                elif slot < inputs:
                    driver("cuMemcpyHtoDAsync", places[slot], arrays[slot].ctypes.data, sizes[slot], stream)
            replay.run(self._calls.addresses([*places, *replay.constants], block + end), stream)
            for slot in (slot for slot in staged if slot >= inputs or slot in self._script.assigned):
                if slot in views:
                    driver("cuMemcpyDtoDAsync", views[slot].address, places[slot], sizes[slot], stream)
                else:
                    driver("cuMemcpyDtoHAsync", arrays[slot].ctypes.data, places[slot], sizes[slot], stream)
        if any(slot not in views for slot in staged) or any(view.foreign for view in views.values()):
            driver("cuStreamSynchronize", stream)
