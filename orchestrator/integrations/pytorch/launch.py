"""Calls a piece's program on PyTorch's tensors, where they lie."""

import ctypes
import math
import mmap
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch

from kernelyard.backends.api import DeviceExecutable
from kernelyard.backends.base.errors import KernelyardError
from kernelyard.backends.ir.dtypes import numpy_dtype
from kernelyard.backends.ir.sizes import resolve
from kernelyard.orchestrator.frontends.pytorch.lowerings.table import DTYPES
from kernelyard.orchestrator.frontends.pytorch.lowerings.writer import Check
from kernelyard.orchestrator.frontends.pytorch.metadata import Layout
from kernelyard.orchestrator.runtime.program import STAND_INS, Program

MOST_SHAPES = 256
_FLAG = Layout(torch.int32, (), (), ())

# `Tensor.numpy` would keep a tensor alive, forbid resizing it for good, and refuse bfloat16. An array over this buffer
# does none of that. It starts at address 1, since NumPy takes a null buffer for none.
_MEMORY = memoryview((ctypes.c_char * (sys.maxsize - 1)).from_address(1))
_address = torch.Tensor.data_ptr

_HUGE_PAGE = 2**21
_madvise = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.pythonapi)
)


class _Place(NamedTuple):
    """A layout, for one set of sizes."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    stored: tuple[int, ...]
    element: np.dtype[Any]

    def array(self, address: int) -> Any:
        return np.ndarray(self.stored, self.element, _MEMORY, max(address - 1, 0))


class _Sized:
    """What calls with the same dynamic sizes share."""

    def __init__(self, program: Program, layouts: Sequence[Layout], reads: int, dimensions: dict[str, int]) -> None:
        def at(sizes: Sequence[Any]) -> tuple[int, ...]:
            return tuple([resolve(size, dimensions) for size in sizes])

        self.sizes = [np.empty((0, size), np.uint8) for size in dimensions.values()]
        self.places = [
            _Place(it.dtype, at(it.shape), at(it.strides), at(it.stored), numpy_dtype(DTYPES[it.dtype]))
            for it in layouts
        ]
        shapes = (*(it.shape for it in self.sizes), *(it.stored for it in self.places))
        sizes = (math.prod(it.stored) * it.element.itemsize for it in self.places)
        self.large = [(number, size) for number, size in enumerate(sizes) if number >= reads and size >= 2 * _HUGE_PAGE]
        """The results that span a huge page, by place, with their bytes."""
        self.program = program
        self.execute: Any = program.executable(shapes)
        self.latest: tuple[list[int], list[Any]] = ([-1] * len(layouts), [None] * len(layouts))
        """The last call's addresses, and the arrays at them. Each serves only a tensor at the same address."""


class Launcher:
    """Takes the dynamic sizes and the tensors that a piece reads, and returns those that it writes.

    Dynamo's guards vouch for the layouts of a forward graph's inputs. The places of all others are in `unguarded`.
    """

    __name__ = "program"

    def __init__(
        self,
        program: Program,
        device: torch.device,
        symbols: Sequence[str],
        reads: Sequence[Layout],
        unguarded: Sequence[int],
        writes: Sequence[Layout],
        checks: Sequence[Check],
    ) -> None:
        self._program, self._device, self._unguarded = program, device, unguarded
        self._errors = [(check.error, check.message) for check in checks]
        layouts = [*reads, *writes, *[_FLAG] * bool(checks)]
        self._sized = lru_cache(MOST_SHAPES)(
            lambda its, *sizes: _Sized(its, layouts, len(reads), dict(zip(symbols, sizes, strict=True)))
        )
        self._run = self._on_host if device.type == "cpu" else self._on_device

    def accepts(self, sizes: Sequence[int]) -> bool:
        """False for sizes past a program's limits, which an integer argument can reach."""
        try:
            self._sized(self._program, *sizes)
        except (KernelyardError, ValueError, OverflowError):
            return False
        return True

    def __call__(self, sizes: Sequence[int], given: Sequence[Any]) -> list[torch.Tensor]:
        sized, device = self._sized(STAND_INS[-1](self._program) if STAND_INS else self._program, *sizes), self._device
        tensors, places = list(given), sized.places
        for number in self._unguarded:
            tensors[number] = _conformed(tensors[number], places[number], device)
        results = [
            torch.empty_strided(it.shape, it.strides, dtype=it.dtype, device=device) for it in places[len(tensors) :]
        ]
        self._run(sized, tensors + results)
        return results

    def _on_host(self, sized: _Sized, tensors: list[torch.Tensor]) -> None:
        addresses, (known, arrays) = list(map(_address, tensors)), sized.latest
        if addresses != known:
            arrays = [
                array if new == old else place.array(new)
                for new, old, array, place in zip(addresses, known, arrays, sized.places, strict=True)
            ]
            sized.latest = addresses, arrays
        for number, size in sized.large:
            _prefer_huge_pages(addresses[number], size)
        if sized.execute((*sized.sizes, *arrays)) is None:  # they overlap
            sized.program(*sized.sizes, *arrays)
        if self._errors and (failed := int(arrays[-1])):
            error, message = self._errors[failed - 1]
            raise error(message)

    def _on_device(self, sized: _Sized, tensors: list[torch.Tensor]) -> None:
        """A failed check is an assertion on the device, as in eager: reading the flag would wait for the GPU."""
        addresses = [0] * len(sized.sizes) + list(map(_address, tensors))
        executable: DeviceExecutable = sized.execute
        executable.submit_for_torch(addresses, self._device.index)
        if self._errors:
            torch._assert_async(tensors[-1] == 0, " or ".join(dict.fromkeys(text for _, text in self._errors)))


def _prefer_huge_pages(address: int, size: int) -> None:
    """As NumPy does. A large tensor is often fresh memory, whose small pages take longer to fault in than to fill."""
    skipped = -address % _HUGE_PAGE
    _madvise(address + skipped, (size - skipped) // _HUGE_PAGE * _HUGE_PAGE, mmap.MADV_HUGEPAGE)


def _conformed(x: Any, place: _Place, device: torch.device) -> torch.Tensor:
    """A number or tensor in the layout that tracing foretold, which an op of PyTorch's does not always keep to."""
    if not isinstance(x, torch.Tensor):
        return torch.tensor(x, dtype=place.dtype, device=device)
    if x.shape != place.shape or x.device != device:
        raise RuntimeError(
            f"an op gave {list(x.shape)} on {x.device}, but was traced as {list(place.shape)} on {device}"
        )
    strides = x.stride()
    fits = strides == place.strides or all(
        n == 1 or a == b for n, a, b in zip(x.shape, strides, place.strides, strict=True)
    )
    if fits and x.dtype is place.dtype and not (x.is_neg() or x._is_zerotensor()):
        return x
    copy = torch.empty_strided(place.shape, place.strides, dtype=place.dtype, device=device)
    once = tuple(slice(None if stride else 1) for stride in place.strides)
    copy[once] = x[once]
    return copy
