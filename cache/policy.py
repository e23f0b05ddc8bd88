"""One build's use of the cache: which tier answers, and what is recorded and evicted when."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Self, TypeVar

from kernelyard.cache.disk import transaction
from kernelyard.cache.entry import Entry, Located, encode, locate, read, share_blobs, write
from kernelyard.cache.key import ENTRIES, Key
from kernelyard.cache.memory import MEMORY
from kernelyard.cache.statistics import COUNTERS, add_counters
from kernelyard.cache.store import DamageError, Store

logger = logging.getLogger("kernelyard.cache")
T = TypeVar("T")


class Cache:
    """The cache in a directory, for one build in one thread. No fault of the disk is raised from it."""

    def __init__(self, directory: Path, size_limit: int) -> None:
        if size_limit < 0:
            raise ValueError(f"the cache's size limit is {size_limit}, but it cannot be negative")
        self._directory = directory.absolute()
        self._size_limit = size_limit
        # A build keeps what it has read or written, whatever becomes of the disk or other builds evict.
        self._used: dict[Key, Located] = {}
        # A read-only disk would offer these again.
        self._discarded: set[Key] = set()
        self._counters: defaultdict[str, float] = defaultdict(float)
        self._fault: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._transact(self._finish)
        self._used.clear()
        self._counters.clear()

    def get_many(self, keys: Iterable[Key]) -> dict[Key, Entry]:
        """The entries of those keys that hit."""
        keys = dict.fromkeys(keys)
        if wanted := [key for key in keys if key not in self._used and key not in self._discarded]:
            found, damaged = self._transact(lambda store: self._look_up(store, wanted)) or ({}, [])
            self._used.update(found)
            self.discard(damaged)
        return share_blobs({key: self._used[key] for key in keys if key in self._used})

    def put_many(self, entries: Mapping[Key, Entry]) -> None:
        """Store all of the entries now, over any that their keys had."""
        located = locate(entries)
        # Outside the transaction, so that a caller's mistake is raised, and not taken for damage to the database.
        rows = encode(located)

        def put(store: Store) -> None:
            MEMORY.put_many(store.identity, located)
            write(store, rows)

        self._used.update(located)
        if located:
            self._transact(put)

    def discard(self, keys: Iterable[Key]) -> None:
        """Remove entries that proved unusable, and count them as damaged."""
        keys = set(keys)

        def remove(store: Store) -> None:
            MEMORY.forget(store.identity, (key.address for key in keys))
            for key in keys:
                store.remove(key.address)

        for key in keys:
            self._used.pop(key, None)
        self._discarded |= keys
        self._counters["damaged"] += len(keys)
        if keys:
            self._transact(remove)

    def count(self, **increments: float) -> None:
        """Add to the named counters when the build ends."""
        for name, value in COUNTERS.validate_python(increments).items():
            self._counters[name] += value

    def _look_up(self, store: Store, keys: list[Key]) -> tuple[dict[Key, Located], list[Key]]:
        """The entries found in memory or else on disk, and the keys whose entries are damaged."""
        held = MEMORY.get_many(store.identity, keys)
        blobs = {address: entry.blob for entry, address in held.values() if address is not None}
        loaded, damaged = {}, []
        for key in keys:
            try:
                if key not in held and (located := read(store, key, blobs)):
                    loaded[key] = located
            except DamageError:
                damaged.append(key)
        MEMORY.put_many(store.identity, loaded)
        return held | loaded, damaged

    def _finish(self, store: Store) -> None:
        """Record the build's uses, write back what the disk has lost, evict, and add the counters."""
        blobs = {located.blob_address for located in self._used.values()}
        lost_blobs = {address for address in blobs if address is not None and address not in store}
        lost = {
            key: located
            for key, located in self._used.items()
            if not store.touch(key.address) or located.blob_address in lost_blobs
        }
        # What did not fit on the disk before would now take the counters and the eviction down with it.
        if self._fault is None:
            write(store, encode(lost))
        evicted = [address for address in store.shrink(self._size_limit) if address.startswith(ENTRIES)]
        MEMORY.forget(store.identity, evicted)
        add_counters(store, self._counters, {"evicted": len(evicted)})

    def _transact(self, action: Callable[[Store], T]) -> T | None:
        """The action's result, from a new store if the old one is damaged; None if the disk fails."""
        if isinstance(self._fault, TimeoutError):
            return None
        try:
            try:
                with transaction(self._directory) as store:
                    return action(store)
            except DamageError:
                self._counters["damaged"] += 1
                with transaction(self._directory) as store:
                    return action(store)
        except (OSError, DamageError) as error:
            if self._fault is None:
                logger.warning(
                    "Cannot update the cache in %s: %s. The build goes on, but what it compiles may not be kept. "
                    "Check that the directory is writable and has room, or choose another.",
                    self._directory,
                    error,
                )
            self._fault = error
            return None
