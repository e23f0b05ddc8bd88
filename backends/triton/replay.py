"""Queues a script's launches on one GPU: several as one CUDA graph, a single one as it is."""

import threading
import weakref
from collections import OrderedDict
from contextlib import suppress
from typing import Any

from kernelyard.backends.triton.calls import Calls
from kernelyard.backends.triton.driver import Device, DriverError
from kernelyard.backends.triton.graphs import CopyWork, KernelWork, chained

# A graph holds its addresses, and an allocator tends to go round a few sets of them.
_MOST_GRAPHS = 4


class Replay:
    """A script's functions, constants and graphs on one GPU, which must be current whenever this is used."""

    def __init__(self, calls: Calls, device: Device) -> None:
        device.holdings.free_retired()
        self._device, self._driver = device, device.driver
        self._launches = [(device.function(call.binary), call) for call in calls.launches]
        self._copies = [(to, source, size) for to, source, size in calls.script.copies if size]
        self._held = [device.holdings.constant(array) for array in calls.script.constants]
        self.constants = [constant.address for constant in self._held]
        self._graphs: OrderedDict[tuple[int, ...], Any] = OrderedDict()
        self._lock = threading.Lock()
        weakref.finalize(self, device.holdings.retire_graphs, self._graphs.values())

    def run(self, addresses: tuple[int, ...], stream: Any) -> None:
        """Queue the script. If the caller is capturing a graph of its own, the launches go into that."""
        several = len(self._launches) + len(self._copies) > 1
        if (several or self._held) and int(self._driver("cuStreamIsCapturing", stream)):
            self._device.holdings.pinned.update(self._held)
        elif several:
            with self._lock:
                if addresses not in self._graphs:
                    self._graphs[addresses] = self._instance(addresses)
                self._graphs.move_to_end(addresses)
                self._driver("cuGraphLaunch", self._graphs[addresses], stream)
            return
        for work in self._works(addresses):
            work.queue(self._device, stream)

    def _works(self, addresses: tuple[int, ...]) -> list[KernelWork | CopyWork]:
        return [
            *(KernelWork(function, call, addresses) for function, call in self._launches),
            *(CopyWork(addresses[to], addresses[source], size) for to, source, size in self._copies),
        ]

    def _instance(self, addresses: tuple[int, ...]) -> Any:
        """Updating the stalest graph is cheaper than making another, and leaves its queued launches alone."""
        with chained(self._device, self._works(addresses)) as graph:
            if len(self._graphs) >= _MOST_GRAPHS:
                _, stalest = self._graphs.popitem(last=False)
                with suppress(DriverError):
                    self._driver("cuGraphExecUpdate", stalest, graph)
                    return stalest
                self._driver("cuGraphExecDestroy", stalest)
            return self._driver("cuGraphInstantiate", graph, 0)
