"""Launches as the driver takes them: one at a time, or as a CUDA graph.

A graph is made by adding nodes, and captures no stream: a capture fails if any thread synchronises the GPU meanwhile,
and so does that thread's call.
"""

import ctypes
import weakref
from collections.abc import Sequence
from typing import Any

from kernelyard.backends.triton.calls import Call
from kernelyard.backends.triton.driver import Device, Driver


class KernelWork:
    """A launch. The driver copies its arguments out of `cells` whenever it is given them."""

    def __init__(self, function: Any, call: Call, addresses: Sequence[int]) -> None:
        count = len(call.arguments) + call.binary.hidden
        self.cells = (ctypes.c_uint64 * count)(*call.words(addresses))
        first = ctypes.addressof(self.cells)
        self._pointers = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        self._launch = (function, call.programs, 1, 1, call.binary.threads, 1, 1, call.binary.shared)

    def queue(self, driver: Driver, stream: Any) -> None:
        driver("cuLaunchKernel", *self._launch, stream, ctypes.addressof(self._pointers), 0)

    def as_node(self, driver: Driver) -> Any:
        node = driver.api.CUDA_KERNEL_NODE_PARAMS()
        node.func, node.gridDimX, node.gridDimY, node.gridDimZ = self._launch[:4]
        node.blockDimX, node.blockDimY, node.blockDimZ, node.sharedMemBytes = self._launch[4:]
        node.kernelParams = ctypes.addressof(self._pointers)
        return node


class EventWork:
    """Records an event, for the profiler."""

    def __init__(self, event: Any) -> None:
        self.event = event

    def queue(self, driver: Driver, stream: Any) -> None:
        driver("cuEventRecord", self.event, stream)


class LaunchGraph:
    """A CUDA graph in which each launch waits for the one before."""

    def __init__(self, device: Device, works: Sequence[KernelWork | EventWork]) -> None:
        self._driver = driver = device.driver
        # An instance's nodes are named by those of the graph that it was made from, so that is kept too.
        graph = driver("cuGraphCreate", 0)
        weakref.finalize(self, device.resources.retire, "cuGraphDestroy", graph)
        self._nodes: dict[KernelWork, tuple[Any, Any]] = {}
        after: list[Any] = []
        for work in works:
            if isinstance(work, EventWork):
                after = [driver("cuGraphAddEventRecordNode", graph, after, len(after), work.event)]
                continue
            parameters = work.as_node(driver)
            after = [driver("cuGraphAddKernelNode", graph, after, len(after), parameters)]
            self._nodes[work] = after[0], parameters
        self._instance = driver("cuGraphInstantiate", graph, 0)
        weakref.finalize(self, device.resources.retire, "cuGraphExecDestroy", self._instance)

    def update(self, work: KernelWork) -> None:
        """Take a launch's arguments again. What is queued already keeps the old ones."""
        self._driver("cuGraphExecKernelNodeSetParams", self._instance, *self._nodes[work])

    def queue(self, stream: int) -> None:
        self._driver("cuGraphLaunch", self._instance, stream)
