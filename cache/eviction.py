"""Removes entries to meet the limits, and remembers the latest that went, so that a miss can be explained."""

from collections.abc import Collection
from contextlib import suppress
from itertools import chain
from typing import Literal, TypeAlias

from kernelyard.cache.entry import holds_kernel, keys_named, seal, unseal
from kernelyard.cache.key import ENTRIES, Key, name_prefix
from kernelyard.cache.memory import MEMORY
from kernelyard.cache.store import PINNED, DamageError, Store

Cause: TypeAlias = Literal["evicted", "damaged"]

_MOST_REMEMBERED = 8192
_MARK_LENGTH = 12


def evict(store: Store, size_limit: int, max_age: float | None) -> int:
    """Remove what has been unused for `max_age` seconds, then the least recently used, and count the kernels."""
    removed = chain(store.expire(max_age) if max_age is not None else (), store.shrink(size_limit))
    entries = {address: holds_kernel(address, record) for address, record in removed if address.startswith(ENTRIES)}
    MEMORY.forget(store.identity, entries)
    note_gone(store, entries, "evicted")
    return sum(entries.values())


def note_gone(store: Store, addresses: Collection[str], cause: Cause) -> None:
    """Remember why the entries at these addresses were removed."""
    if addresses:
        marks = [*_marks(store, cause), *map(_mark, addresses)][-_MOST_REMEMBERED:]
        store.put(_address(cause), seal(_address(cause), b" ".join(marks)))


def why_missed(store: Store, keys: Collection[Key]) -> dict[Key, str]:
    """For each key: why its entry went, or the first label that differs in the nearest of its name, or "new"."""
    gone: dict[bytes, str] = dict.fromkeys(_marks(store, "evicted"), "evicted")
    gone |= dict.fromkeys(_marks(store, "damaged"), "damaged")
    return {key: gone.get(_mark(key.address)) or _differing_label(store, key) or "new" for key in keys}


def _differing_label(store: Store, key: Key) -> str | None:
    if store.keys(name_prefix(key.name)) == [key.address]:
        return None
    own = dict(key.labels)
    others = (dict(other.labels) for other in keys_named(store, key.name))
    differences = [[part for part in own | other if own.get(part) != other.get(part)] for other in others]
    # What was built for this very target is nearer than what was built for another, however much else differs.
    nearest = min(filter(None, differences), key=lambda parts: [part in parts for part in own], default=None)
    return nearest[0] if nearest else None


def _marks(store: Store, cause: Cause) -> list[bytes]:
    with suppress(DamageError):
        return unseal(_address(cause), store.get(_address(cause)) or b"").split()
    return []


def _mark(address: str) -> bytes:
    return address[-_MARK_LENGTH:].encode()


def _address(cause: Cause) -> str:
    return f"{PINNED}gone/{cause}"
