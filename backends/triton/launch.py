"""Calls a plan on an NVIDIA GPU: with device arrays where they are, and NumPy arrays by copy."""

import sys
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from kernelyard.backends.base.errors import UsageError
from kernelyard.backends.base.forks import cached_property
from kernelyard.backends.plan.frame import ArrayType
from kernelyard.backends.triton.callers import Caller, TorchCaller, caller_of, library_of
from kernelyard.backends.triton.calls import Calls, accepts_host_arrays, padded
from kernelyard.backends.triton.dlpack import View, ordinal_of
from kernelyard.backends.triton.flags import checked
from kernelyard.backends.triton.submit import MakeReplay, Submitter
from kernelyard.backends.triton.targets import Target


class Launcher:
    """An `Executable` and a `DeviceExecutable`. Given any device array, it returns arrays of the same kind.

    It waits for the GPU unless every array is of one library whose stream it knows.
    """

    def __init__(self, calls: Calls, target: Target, alone: MakeReplay | None = None) -> None:
        self.submitter, self._frame, self._checks = Submitter(calls, target, alone), calls.frame, calls.checks

    def __call__(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if len(arguments) != len(self._frame.inputs):
            return None
        ordinal = self._gpu_of_plain_tensors(arguments)
        results = self._on_any_arrays(arguments) if ordinal < 0 else self._on_tensors(arguments, TorchCaller(ordinal))
        return checked(results, self._checks) if self._checks and results else results

    def submit_for_torch(self, addresses: Sequence[int], device: int) -> None:
        self.submitter.submit(addresses, TorchCaller(device))

    @cached_property
    def _as_tensors(self) -> list[tuple[Any, tuple[int, ...]]]:
        return [(getattr(sys.modules["torch"], it.dtype), it.shape) for it in self._frame.inputs]

    def _gpu_of_plain_tensors(self, arguments: tuple[Any, ...]) -> int:
        """-1 unless all are PyTorch's, and fit as they are. DLPack would take longer than the launch."""
        tensor = getattr(sys.modules.get("torch"), "Tensor", None)
        if not arguments or type(first := arguments[0]) is not tensor or not first.is_cuda:
            return -1
        device = first.device
        for x, (dtype, shape) in zip(arguments, self._as_tensors, strict=True):
            if type(x) is not tensor or x.dtype is not dtype or x.device != device or x.is_nested or x.shape != shape:
                return -1
            if x.layout is not sys.modules["torch"].strided or not x.is_contiguous():
                return -1
            if x.requires_grad or x.is_neg() or x.is_conj():
                return -1
        return int(device.index)

    def _on_tensors(self, arguments: tuple[Any, ...], caller: TorchCaller) -> tuple[Any, ...]:
        addresses, outputs = [x.data_ptr() for x in arguments], []
        for it in self._frame.results:
            y: Any = caller.empty(it) if isinstance(it, ArrayType) else it
            outputs.append(y)
            addresses.append(0 if y is it else y.data_ptr())
        self.submitter.submit(addresses, caller)
        return tuple(outputs)

    def _on_any_arrays(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        frame = self._frame
        ordinals = {slot: it for slot, array in enumerate(arguments) if (it := ordinal_of(array)) is not None}
        if not accepts_host_arrays(frame, {slot: it for slot, it in enumerate(arguments) if slot not in ordinals}):
            return None
        if len(gpus := set(ordinals.values())) > 1:
            raise UsageError(f"the inputs are on different GPUs: {sorted(gpus)}")
        if gpus:
            caller = caller_of(arguments[min(ordinals)], gpus.pop())
        else:
            caller = Caller(self.submitter.driver.current_ordinal())
        views = {slot: self._input(caller, slot, arguments[slot]) for slot in ordinals}
        if any(view.type.shape != frame.inputs[slot].shape for slot, view in views.items()):
            return None
        outputs = [caller.empty(it) if isinstance(it, ArrayType) else it for it in frame.results]
        for place, wanted in enumerate(frame.results if ordinals else ()):
            if isinstance(wanted, ArrayType):
                views[len(arguments) + place] = _output(caller, wanted, outputs[place])
        self._run([*arguments, *outputs], views, caller)
        return tuple(outputs)

    def _input(self, caller: Caller, slot: int, array: Any) -> View:
        try:
            view = caller.view(array)
        except (BufferError, RuntimeError) as error:
            raise UsageError(f"input {slot} cannot be passed through DLPack: {error}") from None
        if view.type.dtype != self._frame.inputs[slot].dtype:
            raise UsageError(f"input {slot} has dtype {view.type.dtype}, not {self._frame.inputs[slot].dtype}")
        if not view.dense:
            raise UsageError(f"input {slot} is a strided device array; make it contiguous")
        if slot in self._frame.plan.assigned and library_of(array) == "jax":
            raise UsageError(f"input {slot} is assigned, and a JAX array cannot be changed")
        return view

    def _run(self, arrays: list[Any], views: dict[int, View], caller: Caller) -> None:
        device, driver, sizes = self.submitter.device(caller.ordinal), self.submitter.driver, self.submitter.sizes
        inputs, stream = len(self._frame.inputs), caller.stream
        on_host = [slot for slot, size in enumerate(sizes) if size and slot not in views]
        *offsets, end = accumulate((padded(sizes[slot]) for slot in on_host), initial=0)
        places = [views[slot].address if slot in views else 0 for slot in range(len(arrays))]
        with device, caller.workspace(device, end) as block:
            for slot, offset in zip(on_host, offsets, strict=True):
                places[slot] = block + offset
                if slot < inputs:
                    driver("cuMemcpyHtoDAsync", places[slot], arrays[slot].ctypes.data, sizes[slot], stream)
            self.submitter.submit(places, caller)
            for slot in on_host:
                if slot >= inputs or slot in self._frame.plan.assigned:
                    driver("cuMemcpyDtoHAsync", arrays[slot].ctypes.data, places[slot], sizes[slot], stream)
            if on_host or not all(caller.orders(arrays[slot]) for slot in views):
                driver("cuStreamSynchronize", stream)


def _output(caller: Caller, wanted: ArrayType, array: Any) -> View:
    """A library may not give what it was asked for, and a kernel would then write outside the array."""
    view = caller.view(array) if ordinal_of(array) == caller.ordinal else None
    if view and view.type == wanted and view.dense:
        return view
    given = f"{'' if view.dense else 'a strided '}{_spelled(view.type)}" if view else "an array on another device"
    advice = "; JAX has 64-bit types only with jax_enable_x64" if library_of(array) == "jax" else ""
    raise UsageError(f"a result is {_spelled(wanted)}, but the arguments' library allocated {given}{advice}")


def _spelled(it: ArrayType) -> str:
    return f"{it.dtype}{list(it.shape)}"
