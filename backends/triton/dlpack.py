"""Other libraries' device arrays: their memory through DLPack, the caller's stream, and new arrays of their kind."""

import ctypes
import sys
from contextlib import nullcontext
from typing import Any, NamedTuple

from kernelyard.backends.base import Slot

_CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged
KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_LEGACY_STREAM, _NO_WAIT = 1, -1


class DLTensor(ctypes.Structure):
    """DLTensor, with which a DLManagedTensor starts."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class View(NamedTuple):
    """An array's memory. The capsule is never marked as used, so dropping it hands the array back."""

    address: int
    slot: Slot
    dense: bool
    capsule: object
    foreign: bool
    """Whether its library may use or free it on a stream other than the caller's."""


def ordinal_of(array: Any) -> int | None:
    """The NVIDIA GPU that holds an array; None for anything else."""
    if not hasattr(array, "__dlpack_device__"):
        return None
    kind, ordinal = array.__dlpack_device__()
    return int(ordinal) if kind in _CUDA_DEVICES else None


def _library(array: Any) -> str | None:
    """PyTorch and CuPy have a current stream, which DLPack gives no way to ask for."""
    packages = (kind.__module__.partition(".")[0] for kind in type(array).__mro__)
    return next((package for package in packages if package in ("torch", "cupy")), None)


class Caller:
    """The library that a device array came from. `stream` is its current one, or else the default stream."""

    def __init__(self, array: Any) -> None:
        self._example, self._name = array, _library(array)
        self.stream = 0
        if self._name == "torch":
            self.stream = sys.modules["torch"].cuda.current_stream(array.device).cuda_stream
        elif self._name == "cupy":
            with array.device:
                self.stream = sys.modules["cupy"].cuda.get_current_stream().ptr

    def view(self, array: Any) -> View:
        """The array's memory, which work on `stream` may use from now on."""
        library = _library(array)
        own = library is not None and library == self._name
        # PyTorch exports only from its current GPU.
        with sys.modules["torch"].cuda.device(array.device) if library == "torch" else nullcontext():
            capsule = array.__dlpack__(stream=_NO_WAIT if own else self.stream or _LEGACY_STREAM)
        tensor = DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
        shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
        kind = KINDS.get(tensor.code, "unknown")
        dtype = kind if kind == "bool" else f"{kind}{tensor.bits}" + f"x{tensor.lanes}" * (tensor.lanes != 1)
        dense, expected = True, 1
        for axis in reversed(range(tensor.rank if tensor.strides and 0 not in shape else 0)):
            dense &= shape[axis] == 1 or tensor.strides[axis] == expected
            expected *= shape[axis]
        return View((tensor.data or 0) + tensor.byte_offset, Slot(dtype, shape), dense, capsule, not own)

    def empty(self, slot: Slot) -> Any:
        """A new array from the library's own allocator, which knows when a stream has finished with it."""
        if self._name == "cupy":
            with self._example.device:
                return sys.modules["cupy"].empty(slot.shape, slot.dtype)
        space = sys.modules["torch"] if self._name else self._example.__array_namespace__()
        return space.empty(slot.shape, dtype=getattr(space, slot.dtype), device=self._example.device)

    @property
    def can_allocate(self) -> bool:
        return self._name is not None or hasattr(self._example, "__array_namespace__")
