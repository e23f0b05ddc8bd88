"""Puts launches and copies into a CUDA graph.

It adds nodes, and captures no stream: a capture fails if any thread synchronises the GPU meanwhile, and so does that
thread's call.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from kernelyard.backends.triton.calls import Call
from kernelyard.backends.triton.driver import Device


class KernelWork:
    """A launch, with its arguments laid out for the driver, which reads them when it is queued or added."""

    def __init__(self, function: Any, call: Call, addresses: Sequence[int]) -> None:
        self._function, self._call = function, call
        count = len(call.arguments) + call.binary.hidden
        self._cells = (ctypes.c_uint64 * count)(*call.words(addresses))
        first = ctypes.addressof(self._cells)
        self._pointers = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))

    def queue(self, device: Device, stream: Any) -> None:
        sizes = (self._call.programs, 1, 1, self._call.binary.threads, 1, 1, self._call.binary.shared)
        device.driver("cuLaunchKernel", self._function, *sizes, stream, ctypes.addressof(self._pointers), 0)

    def add(self, device: Device, graph: Any, after: list[Any]) -> Any:
        node = device.driver.api.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.sharedMemBytes = self._function, self._call.binary.shared
        node.gridDimX, node.gridDimY, node.gridDimZ = self._call.programs, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = self._call.binary.threads, 1, 1
        node.kernelParams = ctypes.addressof(self._pointers)
        return device.driver("cuGraphAddKernelNode", graph, after, len(after), node)


class CopyWork(NamedTuple):
    """So many bytes from one address on the GPU to another."""

    to: int
    source: int
    size: int

    def queue(self, device: Device, stream: Any) -> None:
        device.driver("cuMemcpyDtoDAsync", *self, stream)

    def add(self, device: Device, graph: Any, after: list[Any]) -> Any:
        node = device.driver.api.CUDA_MEMCPY3D()
        node.srcMemoryType = node.dstMemoryType = device.driver.api.CUmemorytype.CU_MEMORYTYPE_DEVICE
        node.dstDevice, node.srcDevice = self.to, self.source
        node.WidthInBytes, node.Height, node.Depth = self.size, 1, 1
        return device.driver("cuGraphAddMemcpyNode", graph, after, len(after), node, device.context)


@contextmanager
def chained(device: Device, works: Sequence[KernelWork | CopyWork]) -> Iterator[Any]:
    """A graph in which each waits for the one before."""
    graph = device.driver("cuGraphCreate", 0)
    after: list[Any] = []
    try:
        for work in works:
            after = [work.add(device, graph, after)]
        yield graph
    finally:
        device.driver.api.cuGraphDestroy(graph)
