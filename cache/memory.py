"""The memory tier."""

import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import replace

from kernelyard.cache.entry import Located
from kernelyard.cache.key import Key

# Roughly what the Python objects around an entry's data weigh.
_ENTRY_OVERHEAD = 600


class Memory:
    """The most recently used entries, within a number of bytes, kept apart by the identity of their store."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.reset()

    def reset(self) -> None:
        """Start empty and unlocked, whatever another thread was in the middle of."""
        self._lock = threading.Lock()
        self._entries: OrderedDict[tuple[str, str], Located] = OrderedDict()
        self._blobs: dict[str, bytes] = {}
        self._sharers: Counter[str] = Counter()
        self._size = 0

    def get_many(self, identity: str, keys: Iterable[Key]) -> dict[Key, Located]:
        """Those of the keys' entries that are held."""
        found = {}
        with self._lock:
            for key in keys:
                if (slot := (identity, key.address)) in self._entries:
                    self._entries.move_to_end(slot)
                    found[key] = self._entries[slot]
        return found

    def put_many(self, identity: str, entries: Mapping[Key, Located]) -> None:
        """Hold the entries, at the expense of the least recently used."""
        with self._lock:
            for key, located in entries.items():
                self._drop((identity, key.address))
                self._add((identity, key.address), located)
            while self._size > self._limit:
                self._drop(next(iter(self._entries)))

    def forget(self, identity: str, addresses: Iterable[str]) -> None:
        """Drop the entries at these addresses."""
        with self._lock:
            for address in addresses:
                self._drop((identity, address))

    def _add(self, slot: tuple[str, str], located: Located) -> None:
        entry, address = located
        if address is not None and entry.blob is not None:
            if address not in self._blobs:
                self._blobs[address] = entry.blob
                self._size += len(entry.blob)
            elif entry.blob is not self._blobs[address]:
                located = Located(replace(entry, blob=self._blobs[address]), address)
            self._sharers[address] += 1
        self._entries[slot] = located
        self._size += len(entry.data) + _ENTRY_OVERHEAD

    def _drop(self, slot: tuple[str, str]) -> None:
        if slot not in self._entries:
            return
        entry, address = self._entries.pop(slot)
        self._size -= len(entry.data) + _ENTRY_OVERHEAD
        if address is not None:
            self._sharers[address] -= 1
            if not self._sharers[address]:
                del self._sharers[address]
                self._size -= len(self._blobs.pop(address))


MEMORY = Memory(limit=128 << 20)
os.register_at_fork(after_in_child=MEMORY.reset)
