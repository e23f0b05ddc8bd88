"""The numbers that add up across builds."""

import json
from collections.abc import Mapping

from kernelyard.cache.entry import seal, unseal
from kernelyard.cache.store import PINNED, DamageError, Store

_ADDRESS = f"{PINNED}counters"


def checked(counters: object) -> dict[str, float]:
    """The counters as floats. Raises `ValueError` unless they are finite numbers by name."""
    if not isinstance(counters, dict):
        raise ValueError("the counters are not a table")
    for name, value in counters.items():
        if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
            raise ValueError(f"the counter {name} cannot be {value!r}")
    return {name: float(value) for name, value in counters.items()}


def read_counters(store: Store) -> dict[str, float]:
    """The stored counters. Damaged ones start again."""
    if (record := store.get(_ADDRESS)) is None:
        return {}
    try:
        return checked(json.loads(unseal(_ADDRESS, record)))
    except (DamageError, ValueError, RecursionError):
        return {"damaged": 1.0}


def write_counters(store: Store, counters: Mapping[str, float]) -> None:
    """Replace the stored counters."""
    store.put(_ADDRESS, seal(_ADDRESS, json.dumps(counters, separators=(",", ":")).encode()))


def add_counters(store: Store, increments: Mapping[str, float]) -> dict[str, float]:
    """Add to the stored counters, keeping those that this release does not know, and give the sums."""
    counters = read_counters(store)
    for name, value in increments.items():
        counters[name] = counters.get(name, 0.0) + value
    write_counters(store, counters)
    return counters
