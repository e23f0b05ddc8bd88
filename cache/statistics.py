"""The counters that persist across builds, and the summary of a cache."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import FiniteFloat, TypeAdapter, ValidationError

from kernelyard.cache.disk import transaction
from kernelyard.cache.entry import decode, seal, unseal
from kernelyard.cache.key import ENTRIES
from kernelyard.cache.store import PINNED, DamageError, Store

logger = logging.getLogger("kernelyard.cache")

COUNTERS = TypeAdapter(dict[str, FiniteFloat])
_ADDRESS = f"{PINNED}counters"
_NOT_KERNELS = ("library", "plan")


@dataclass(frozen=True)
class Stats:
    """What a cache holds now, and its counters since it was created."""

    hits: int = 0
    misses: int = 0
    hit_rate: float = 0.0
    entries: int = 0
    bytes: int = 0
    seconds_saved: float = 0.0
    seconds_compiling: float = 0.0
    failed: int = 0
    splits: int = 0
    damaged: int = 0
    evicted: int = 0
    shared_hits: int = 0
    shared_faults: int = 0
    unsigned: int = 0


def read_stats(directory: Path) -> Stats:
    """The statistics of the cache in a directory, which is neither created nor repaired."""
    try:
        with transaction(directory, repair=False) as store:
            counters, entries, size = Counter(_read_counters(store)), _count_entries(store), store.size()
    except DamageError:
        return Stats(damaged=1)
    except FileNotFoundError:
        return Stats()
    except OSError as error:
        logger.warning("Cannot read the cache in %s: %s", directory, error)
        return Stats()
    hits, misses = int(counters["hits"]), int(counters["misses"])
    return Stats(
        hits=hits,
        misses=misses,
        hit_rate=hits / (hits + misses) if hits + misses else 0.0,
        entries=entries,
        bytes=size,
        seconds_saved=float(counters["seconds_saved"]),
        seconds_compiling=float(counters["seconds_compiling"]),
        failed=int(counters["failed"]),
        splits=int(counters["splits"]),
        damaged=int(counters["damaged"]),
        evicted=int(counters["evicted"]),
        shared_hits=int(counters["shared_hits"]),
        shared_faults=int(counters["shared_faults"]),
        unsigned=int(counters["unsigned"]),
    )


def add_counters(store: Store, *increments: Mapping[str, float]) -> None:
    """Add to the stored counters, keeping those that this release does not know."""
    counters = _read_counters(store)
    for increment in increments:
        for name, value in increment.items():
            counters[name] = counters.get(name, 0.0) + value
    store.put(_ADDRESS, seal(_ADDRESS, COUNTERS.dump_json(counters)))


def _read_counters(store: Store) -> dict[str, float]:
    if (record := store.get(_ADDRESS)) is None:
        return {}
    try:
        return COUNTERS.validate_json(unseal(_ADDRESS, record))
    except (DamageError, ValidationError):
        return {"damaged": 1.0}


def _count_entries(store: Store) -> int:
    count = 0
    for address, record in store.scan(ENTRIES):
        try:
            decoded = decode(address, record)
        except DamageError:
            continue
        count += decoded is not None and decoded[0].kind not in _NOT_KERNELS
    return count
