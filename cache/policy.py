"""One build's use of the cache: which tier answers, and what is recorded and evicted when."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Self, TypeVar

from kernelyard.cache.claims import Claims
from kernelyard.cache.disk import transaction
from kernelyard.cache.entry import Entry, Located, encode, keys_named, locate, read, share_blobs, write
from kernelyard.cache.key import Key
from kernelyard.cache.memory import MEMORY
from kernelyard.cache.shared import SharedTier, Sharing
from kernelyard.cache.statistics import COUNTERS, add_counters
from kernelyard.cache.store import DamageError, Store
from kernelyard.cache.upkeep import evict

logger = logging.getLogger("kernelyard.cache")
T = TypeVar("T")


class Cache:
    """The cache in a directory, for one build in one thread. No fault of any tier is raised from it."""

    def __init__(
        self,
        directory: Path,
        size_limit: int,
        *,
        max_age: float | None = None,
        read_only: bool = False,
        sharing: Sharing | None = None,
    ) -> None:
        if size_limit < 0:
            raise ValueError(f"the cache's size limit is {size_limit}, but it cannot be negative")
        self._directory = directory.absolute()
        self._size_limit, self._max_age, self._read_only = size_limit, max_age, read_only
        self._shared = sharing and SharedTier(replace(sharing, read_only=read_only or sharing.read_only))
        self._claims = Claims(self._directory)
        self.fetched: set[Key] = set()
        """The keys whose entries came from the shared tier."""
        # A build keeps what it has read or written, whatever becomes of the disk or other builds evict.
        self._used: dict[Key, Located] = {}
        # A read-only disk would offer these again.
        self._discarded: set[Key] = set()
        # Memory would offer these again, even after another process had replaced them.
        self._outdated: set[Key] = set()
        self._counters: defaultdict[str, float] = defaultdict(float)
        self._fault: Exception | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._shared and error is None:
                self._shared.finish({key: located.entry for key, located in self._used.items()})
        finally:
            if self._shared:
                self._shared.abandon()
                self.count(**self._shared.counters)
            self._update(self._finish)
            self._used.clear()
            self._counters.clear()

    def get_many(self, keys: Iterable[Key]) -> dict[Key, Entry]:
        """The entries of those keys that hit."""
        keys = dict.fromkeys(keys)
        if wanted := [key for key in keys if key not in self._used and key not in self._discarded]:
            found, damaged = self._transact(lambda store: self._look_up(store, wanted)) or ({}, [])
            self._used.update(found)
            self._remove(set(damaged))
        if self._shared and (fetched := self._shared.get_many(key for key in keys if key not in self._used)):
            self.fetched.update(fetched)
            self._put_locally(fetched)
        return share_blobs({key: self._used[key] for key in keys if key in self._used})

    def put_many(self, entries: Mapping[Key, Entry]) -> None:
        """Store all of the entries now, over any that their keys had, and let go of any claims on them."""
        self._put_locally(entries)
        self._claims.release(key.digest for key in entries)
        if self._shared:
            self._shared.put_many(entries)

    def discard(self, keys: Iterable[Key]) -> None:
        """Remove entries that proved unusable, and count them as damaged."""
        keys = set(keys)
        self._remove(keys)
        if self._shared:
            self._shared.shun(keys)

    def outdate(self, key: Key) -> None:
        """Let go of an entry that is sound but of no use, so that a lookup sees any that takes its place."""
        self._used.pop(key, None)
        self._outdated.add(key)

    def keys_named(self, names: Collection[str]) -> list[Key]:
        """The keys of every tier's entries that have one of these names, whatever their labels."""
        local = self._transact(lambda store: [key for name in names for key in keys_named(store, name)]) or []
        return list(dict.fromkeys([*local, *(self._shared.keys_named(names) if self._shared else ())]))

    @contextmanager
    def claim(self, keys: Collection[Key]) -> Iterator[list[Key]]:
        """Those of the keys that no other build on this machine is making. They are this one's for the block."""
        if self._read_only or self._fault:
            yield list(keys)  # what cannot be stored is not worth waiting for
            return
        with self._claims.take({key.digest for key in keys}) as mine:
            yield [key for key in keys if key.digest in mine]

    def release(self, keys: Iterable[Key]) -> None:
        """Let go of claimed keys that need no making after all."""
        self._claims.release(key.digest for key in keys)

    def wait(self, keys: Collection[Key]) -> list[Key]:
        """Those of the keys that are no longer claimed, once there are any."""
        free = self._claims.wait({key.digest for key in keys})
        return [key for key in keys if key.digest in free]

    def count(self, **increments: float) -> None:
        """Add to the named counters when the build ends."""
        for name, value in COUNTERS.validate_python(increments).items():
            self._counters[name] += value

    def _put_locally(self, entries: Mapping[Key, Entry]) -> None:
        located = locate(entries)
        # Outside the transaction, so that a caller's mistake is raised, and not taken for damage to the database.
        rows = encode(located)

        def put(store: Store) -> None:
            MEMORY.put_many(store.identity, located)
            write(store, rows)

        self._used.update(located)
        if located:
            self._update(put)

    def _remove(self, keys: set[Key]) -> None:
        def remove(store: Store) -> None:
            MEMORY.forget(store.identity, (key.address for key in keys))
            for key in keys:
                store.remove(key.address)

        for key in keys:
            self._used.pop(key, None)
        self._counters["damaged"] += len(keys)
        if keys:
            self._update(remove)
        if self._read_only or self._fault:
            self._discarded |= keys

    def _look_up(self, store: Store, keys: list[Key]) -> tuple[dict[Key, Located], list[Key]]:
        """The entries found in memory or else on disk, and the keys whose entries are damaged."""
        MEMORY.forget(store.identity, (key.address for key in self._outdated))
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
        lost_blobs = {address for address in blobs if address is not None and not store.touch(address)}
        lost = {
            key: located
            for key, located in self._used.items()
            if not store.touch(key.address) or located.blob_address in lost_blobs
        }
        # What did not fit on the disk before would now take the counters and the eviction down with it.
        if self._fault is None:
            write(store, encode(lost))
        add_counters(store, self._counters, {"evicted": evict(store, self._size_limit, self._max_age)})

    def _update(self, action: Callable[[Store], None]) -> None:
        if not self._read_only:
            self._transact(action)

    def _transact(self, action: Callable[[Store], T]) -> T | None:
        """The action's result, from a new store if the old one is damaged; None if the disk fails."""
        if isinstance(self._fault, TimeoutError):
            return None
        try:
            try:
                with transaction(self._directory, repair=not self._read_only) as store:
                    return action(store)
            except DamageError:
                self._counters["damaged"] += 1
                with transaction(self._directory, repair=not self._read_only) as store:
                    return action(store)
        except (OSError, DamageError) as error:
            if self._fault is None and not (self._read_only and isinstance(error, FileNotFoundError)):
                logger.warning(
                    "Cannot use the cache in %s: %s. The build goes on, but what it compiles may not be kept. "
                    "Check that the directory is yours alone, writable and has room, or choose another.",
                    self._directory,
                    error,
                )
            self._fault = error
            return None
