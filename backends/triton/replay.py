"""Queues a script's launches on one GPU: several as one CUDA graph, a single one as it is."""

import ctypes
import threading
import weakref
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kernelyard.backends.triton.calls import Calls
from kernelyard.backends.triton.driver import Device, DriverError

# A graph holds its addresses, and an allocator tends to go round a few sets of them.
_MOST_GRAPHS = 4


def packed(words: Sequence[int], hidden: int) -> tuple[Any, Any]:
    """A cell for each argument and hidden pointer, and the array of their addresses that the driver reads."""
    count = len(words) + hidden
    cells = (ctypes.c_uint64 * count)(*words)
    first = ctypes.addressof(cells)
    return cells, (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))


class Replay:
    """A script's functions, constants and graphs on one GPU, which must be current whenever this is used."""

    def __init__(self, calls: Calls, device: Device) -> None:
        self.constants: list[int] = []
        self._calls, self._driver = calls, device.driver
        self._functions = [device.function(call.binary) for call in calls.launches]
        self._graphs: OrderedDict[tuple[int, ...], Any] = OrderedDict()
        self._lock = threading.Lock()
        # The default stream cannot be captured, and the caller's may be in use by another thread.
        self._stream = self._driver("cuStreamCreate", int(self._driver.api.CUstream_flags.CU_STREAM_NON_BLOCKING))
        weakref.finalize(self, _release, device, self._stream, self._graphs, self.constants).atexit = False
        for constant in calls.script.constants:
            self.constants.append(int(self._driver("cuMemAlloc", max(constant.nbytes, 1))))
            if constant.nbytes:
                host = constant.ctypes.data
                self._driver("cuMemcpyHtoDAsync", self.constants[-1], host, constant.nbytes, self._stream)
        if self.constants:
            self._driver("cuStreamSynchronize", self._stream)

    def run(self, addresses: tuple[int, ...], stream: Any) -> None:
        """Queue the script. If the caller is capturing a graph of its own, the launches go into that."""
        single = len(self._calls.launches) + len(self._calls.script.copies) <= 1
        if single or int(self._driver("cuStreamIsCapturing", stream)):
            self._issue(addresses, stream)
            return
        with self._lock:
            if addresses not in self._graphs:
                self._graphs[addresses] = self._instance(addresses)
            self._graphs.move_to_end(addresses)
            self._driver("cuGraphLaunch", self._graphs[addresses], stream)

    def _issue(self, addresses: tuple[int, ...], stream: Any) -> None:
        for call, function in zip(self._calls.launches, self._functions, strict=True):
            binary = call.binary
            _cells, pointers = packed(call.words(addresses), binary.hidden)
            sizes = (call.programs, 1, 1, binary.threads, 1, 1, binary.shared)
            self._driver("cuLaunchKernel", function, *sizes, stream, ctypes.addressof(pointers), 0)
        for to, source, size in self._calls.script.copies:
            if size:
                self._driver("cuMemcpyDtoDAsync", addresses[to], addresses[source], size, stream)

    def _instance(self, addresses: tuple[int, ...]) -> Any:
        """Updating the stalest graph is cheaper than making another, and leaves its queued launches alone."""
        graph = self._captured(addresses)
        try:
            if len(self._graphs) >= _MOST_GRAPHS:
                _, stalest = self._graphs.popitem(last=False)
                with suppress(DriverError):
                    self._driver("cuGraphExecUpdate", stalest, graph)
                    return stalest
                self._driver("cuGraphExecDestroy", stalest)
            return self._driver("cuGraphInstantiate", graph, 0)
        finally:
            self._driver.api.cuGraphDestroy(graph)

    def _captured(self, addresses: tuple[int, ...]) -> Any:
        mode = self._driver.api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        self._driver("cuStreamBeginCapture", self._stream, mode)
        try:
            self._issue(addresses, self._stream)
        except BaseException:
            with suppress(DriverError):
                self._driver("cuGraphDestroy", self._driver("cuStreamEndCapture", self._stream))
            raise
        return self._driver("cuStreamEndCapture", self._stream)


def _release(device: Device, stream: Any, graphs: dict[tuple[int, ...], Any], constants: list[int]) -> None:
    with suppress(DriverError), device.current():
        for graph in graphs.values():
            device.driver("cuGraphExecDestroy", graph)
        if constants:
            device.driver("cuCtxSynchronize")  # a launch that reads them may still be queued
        for constant in constants:
            device.driver("cuMemFree", constant)
        device.driver("cuStreamDestroy", stream)
