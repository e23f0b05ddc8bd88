"""One build's use of the cache: which tier answers, and what is written and evicted when."""

import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypeVar

from kernelyard.cache.claims import Claims
from kernelyard.cache.config import SharedConfig
from kernelyard.cache.disk import Disk
from kernelyard.cache.entry import Entry, Located, encode, keys_named, locate, read, share_blobs, trusted_origins, write
from kernelyard.cache.eviction import evict, why_missed
from kernelyard.cache.key import Key
from kernelyard.cache.log import get_logger
from kernelyard.cache.memory import MEMORY
from kernelyard.cache.store import DamageError, Listener, Store
from kernelyard.lazy import NamedTuple

if TYPE_CHECKING:
    from kernelyard.cache.shared import SharedTier

logger = get_logger("kernelyard.cache")
T = TypeVar("T")

_FIRST_NAP, _LONGEST_NAP = 0.01, 0.2


class Lookup(NamedTuple):
    """One call of `get_many`, on the monotonic clock."""

    start: float
    end: float
    keys: Collection[Key]
    found: Mapping[Key, Entry]


class KernelCache:
    """The cache in a directory, for one build in one thread. No fault of any tier is raised from it.

    With a `secret`, or the shared tier's, it offers only what was made here or came with that secret's signature.
    """

    def __init__(
        self,
        directory: Path,
        size_limit: int,
        *,
        max_age: float | None = None,
        read_only: bool = False,
        sharing: SharedConfig | None = None,
        secret: bytes | None = None,
        listener: Listener | None = None,
    ) -> None:
        if size_limit < 0:
            raise ValueError(f"the cache's size limit is {size_limit}, but it cannot be negative")
        self._directory = directory.absolute()
        self._size_limit, self._max_age, self._read_only = size_limit, max_age, read_only
        self._shared = sharing and _shared_tier(replace(sharing, read_only=read_only or sharing.read_only))
        secret = secret or (sharing.secret if sharing else None)
        self._trusted = trusted_origins(secret) if secret else None
        self._disk, self._claims = Disk(self._directory), Claims(self._directory)
        self.listener = listener
        self.fetched: set[Key] = set()
        """The keys whose entries came from the shared tier."""
        self.tiers: dict[str, str] = {}
        """By name, where each entry came from: memory, disk, shared or, if it was put, a peer or this build."""
        self.lookups: list[Lookup] = []
        # A build keeps what it has read or written, whatever becomes of the disk or other builds evict.
        self._used: dict[Key, Located] = {}
        # A read-only disk would offer these again.
        self._discarded: set[Key] = set()
        # Memory would offer these again, even after another process had replaced them.
        self._outdated: set[Key] = set()
        self._unsigned: set[Key] = set()
        self._damaged: set[Key] = set()
        self._claimed: set[Key] = set()
        self._replaced = False
        self._events: Counter[str] = Counter()
        self.fault: Exception | None = None
        """Why the disk tier could not be used, if it could not."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._shared and error is None:
                self._shared.finish({key: located.entry for key, located in self._used.items()})
        finally:
            if self._shared:
                self._shared.abandon()
                self._events.update(self._shared.events)
            self._update(self._finish)
            self._disk.close()
            self._used.clear()
            self._events.clear()

    def get_many(self, keys: Iterable[Key]) -> dict[Key, Entry]:
        """The entries of those keys that hit."""
        start, keys = time.monotonic(), dict.fromkeys(keys)
        if wanted := [key for key in keys if key not in self._used and key not in self._discarded]:
            found, damaged = self._transact(lambda store: self._look_up(store, wanted)) or ({}, [])
            self._used.update(found)
            if self._trusted:
                for key in [key for key, (entry, _) in found.items() if entry.origin not in self._trusted]:
                    self._unsigned.add(key)
                    self.outdate(key)
            self._remove(set(damaged))
        if self._shared and (fetched := self._shared.get_many(key for key in keys if key not in self._used)):
            self.fetched.update(fetched)
            self.tiers |= {key.name: "shared" for key in fetched}
            self._put_locally(fetched)
        entries = share_blobs({key: self._used[key] for key in keys if key in self._used})
        self.lookups.append(Lookup(start, time.monotonic(), keys, entries))
        return entries

    def put_many(self, entries: Mapping[Key, Entry]) -> None:
        """Store all of the entries now, over any that their keys had, and let go of any claims on them."""
        self._put_locally(entries)
        self.tiers |= {key.name: "peer" for key in entries}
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
        local = self._transact(lambda store: keys_named(store, names)) or []
        return list(dict.fromkeys([*local, *(self._shared.keys_named(names) if self._shared else ())]))

    @contextmanager
    def claim(self, keys: Collection[Key]) -> Iterator[list[Key]]:
        """Those of the keys that no other build is making, here or through the shared tier. It never waits for one.

        They are this build's for the block, or until they are put. Look them up again first: one may just have been
        finished. Several blocks may be open at once.
        """
        with ExitStack() as stack:
            mine = list(keys)
            if self._stores:
                claimed = stack.enter_context(self._claims.take({key.digest for key in keys}))
                mine = [key for key in keys if key.digest in claimed]
            if self._shared and mine:
                leased = self._shared.lease(mine)
                stack.callback(self._shared.release, leased)
                self._claims.release(key.digest for key in set(mine).difference(leased))
                mine = leased
            self._claimed.update(mine)
            stack.callback(self._claimed.difference_update, mine)
            yield list(mine)

    def release(self, keys: Iterable[Key]) -> None:
        """Let go of claimed keys that need no making after all."""
        keys = list(keys)
        self._claims.release(key.digest for key in keys)
        if self._shared:
            self._shared.release(keys)

    def release_all(self) -> None:
        """Let others make all that this build has claimed, since it is getting nowhere."""
        self.release(self._claimed)
        self._claimed.clear()

    def wait(self, keys: Collection[Key], seconds: float = math.inf) -> list[Key]:
        """Those of the keys that are no longer claimed, once there are any, or none after so many seconds.

        If no build waits while it has claimed work that is not under way, none can deadlock.
        """
        nap, deadline = _FIRST_NAP, time.monotonic() + seconds
        while True:
            time.sleep(max(0.0, min(nap, deadline - time.monotonic())))
            free = list(keys)
            if self._stores:
                unclaimed = self._claims.free({key.digest for key in keys})
                free = [key for key in keys if key.digest in unclaimed]
            if self._shared:
                free = self._shared.unleased(free)
            if free or not keys or time.monotonic() >= deadline:
                return free
            nap = min(2 * nap, _LONGEST_NAP)

    @property
    def _stores(self) -> bool:
        """What cannot be stored on this machine is not worth waiting for."""
        return not (self._read_only or self.fault)

    def why_missed(self, keys: Collection[Key]) -> dict[str, str]:
        """By name, the reason that each of these keys missed in this build."""
        stored = (self._transact(lambda store: why_missed(store, keys)) if keys else None) or {}
        causes = {"retried": self._outdated, "unsigned": self._unsigned, "damaged": self._damaged}
        known = {key: cause for cause, its in causes.items() for key in its}
        refused = self._shared.refused if self._shared else {}
        return {
            key.name: "damaged"
            if self._replaced
            else known.get(key) or refused.get(key.address) or stored.get(key, "new")
            for key in keys
        }

    def _put_locally(self, entries: Mapping[Key, Entry]) -> None:
        located = locate(entries)
        # Outside the transaction, so that a caller's mistake is raised, and not taken for damage to the database.
        rows = encode(located)

        def put(store: Store) -> None:
            MEMORY.put_many(store.identity, located)
            write(store, located, rows)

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
        self._events["damaged"] += len(keys)
        self._damaged |= keys
        if keys:
            self._update(remove)
        if self._read_only or self.fault:
            self._discarded |= keys

    def _look_up(self, store: Store, keys: list[Key]) -> tuple[dict[Key, Located], list[Key]]:
        """The entries found in memory or else on disk, and the keys whose entries are damaged."""
        MEMORY.forget(store.identity, (key.address for key in self._outdated))
        held = MEMORY.get_many(store.identity, keys)
        blobs = {address: entry.blob for entry, address in held.values() if address is not None}
        loaded, damaged = {}, []
        for key in keys:
            try:
                if key not in held and (found := read(store, key.address, blobs)):
                    header, located = found
                    if (header.name, header.labels) == (key.name, key.labels):
                        loaded[key] = located
            except DamageError:
                damaged.append(key)
        MEMORY.put_many(store.identity, loaded)
        self.tiers |= {key.name: "memory" for key in held} | {key.name: "disk" for key in loaded}
        return held | loaded, damaged

    def _finish(self, store: Store) -> None:
        """Record the build's uses, write back what the disk has lost, evict, and tell the listener."""
        blobs = {located.blob_address for located in self._used.values()}
        lost_blobs = {address for address in blobs if address is not None and not store.touch(address)}
        lost = {
            key: located
            for key, located in self._used.items()
            if not store.touch(key.address) or located.blob_address in lost_blobs
        }
        # What did not fit on the disk before would now take the eviction and the listener's writes down with it.
        if lost and self.fault is None:
            write(store, lost, encode(lost))
        evicted = evict(store, self._size_limit, self._max_age)
        if self.listener:
            self.listener(store.metadata, {**self._events, "evicted": evicted})

    def _update(self, action: Callable[[Store], None]) -> None:
        if not self._read_only:
            self._transact(action)

    def _transact(self, action: Callable[[Store], T]) -> T | None:
        """The action's result, from a new store if the old one is damaged; None if the disk fails."""
        if isinstance(self.fault, TimeoutError):
            return None
        try:
            try:
                with self._disk.transaction(repair=not self._read_only) as store:
                    return action(store)
            except DamageError:
                self._events["damaged"] += 1
                self._replaced = True
                with self._disk.transaction(repair=not self._read_only) as store:
                    return action(store)
        except (OSError, DamageError) as error:
            if self.fault is None and not (self._read_only and isinstance(error, FileNotFoundError)):
                logger.warning(
                    "Cannot use the cache in %s: %s. The build goes on, but what it compiles may not be kept. "
                    "Check that the directory is yours alone, writable and has room, or choose another.",
                    self._directory,
                    error,
                )
            self.fault = error
            return None


def _shared_tier(sharing: SharedConfig) -> "SharedTier":
    from kernelyard.cache.shared import SharedTier

    return SharedTier(sharing)
