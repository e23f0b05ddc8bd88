"""Queues a plan's launches on one GPU, again and again. Only the addresses that have changed are written anew."""

import threading
from collections.abc import Sequence

from kernelyard.backends.triton.calls import Calls
from kernelyard.backends.triton.driver import Device
from kernelyard.backends.triton.graphs import EventWork, KernelWork, LaunchGraph
from kernelyard.backends.triton.parameters import SCRATCH, Address

# Fewer launches than this are queued as fast one by one.
_WORTH_A_GRAPH = 3


class Replay:
    """A plan's functions, constants and graph on one GPU, which must be current whenever this is used."""

    def __init__(self, calls: Calls, device: Device) -> None:
        device.resources.free_retired()
        self._device, self._driver, self._calls, frame = device, device.driver, calls, calls.frame
        self._held = [device.resources.constant(array) for array in frame.constants]
        self.constants = [constant.address for constant in self._held]
        # The bases are the addresses that can change: each input's, each output's, and last the workspace's.
        arrays = len(frame.inputs) + len(frame.results)
        self._bases = [0] * (arrays + 1)
        self._uses: list[list[tuple[KernelWork, int, int]]] = [[] for _ in self._bases]
        self._works: list[KernelWork | EventWork] = []
        start = calls.addresses([*self._bases[:-1], *self.constants], 0)
        for call in calls.launches:
            self._works.append(work := KernelWork(device.function(call.binary), call, start))
            for cell, it in enumerate(call.arguments):
                if isinstance(it, Address) and not arrays <= it.buffer < arrays + len(self.constants):
                    base = arrays if it.buffer == SCRATCH else min(it.buffer, arrays)
                    self._uses[base].append((work, cell, start[it.buffer] + it.offset))
        self._copies = calls.copies
        self._graph: LaunchGraph | None = None
        self._stale: set[KernelWork] = set()
        self._wants_graph = False
        self._lock = threading.Lock()

    def run(self, arrays: Sequence[int], workspace: int, stream: int) -> None:
        """Queue the plan. If the caller is capturing a graph of its own, the launches go into that."""
        driver, bases = self._driver, [*arrays, workspace]
        captured = (self._wants_graph or self._held) and driver("cuStreamIsCapturing", stream)
        if captured:
            self._device.resources.pinned.update(self._held)
        with self._lock:
            if bases != self._bases:
                self._move_to(bases)
            if self._wants_graph and not captured:
                self._current_graph().queue(stream)
            else:
                for work in self._works:
                    work.queue(driver, stream)
                # Sizes that come only once never pay for a graph.
                self._wants_graph = len(self._works) >= _WORTH_A_GRAPH
        if self._copies:
            addresses = self._calls.addresses([*arrays, *self.constants], workspace)
            for to, source, size in self._copies:
                driver("cuMemcpyDtoDAsync", addresses[to], addresses[source], size, stream)

    def _move_to(self, bases: list[int]) -> None:
        # If this is interrupted, no base is taken to be in place.
        before, self._bases = self._bases, [-1] * len(bases)
        for new, old, uses in zip(bases, before, self._uses, strict=True):
            if new != old:
                for work, cell, offset in uses:
                    work.cells[cell] = new + offset
                    self._stale.add(work)
        self._bases = bases

    def _current_graph(self) -> LaunchGraph:
        if self._graph is None:
            self._graph = LaunchGraph(self._device, self._works)
        else:
            for work in self._stale:
                self._graph.update(work)
        self._stale.clear()
        return self._graph
