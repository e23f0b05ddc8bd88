"""The log of recent builds, as a build adds to it. `records` reads it, and says what is in it."""

import json
import time
import zlib
from collections.abc import Mapping
from typing import Any, Self

from xxhash import xxh3_128_hexdigest

from kernelyard.cache.store import METADATA, Metadata
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.telemetry.counters import read_counters, write_counters

BUILDS, ROSTERS, PROFILES = f"{METADATA}build/", f"{METADATA}roster/", f"{METADATA}profile/"
MOST_BUILDS = 1000

_VERSION = b"1\n"
_LEAST_BYTES, _MOST_BYTES = 64 << 10, 8 << 20
# What has been added since the last trim. A trim leaves a quarter free, so that few builds pay for one.
_NEW_BUILDS, _NEW_BYTES = "history/new_builds", "history/new_bytes"


class BuildRecord(NamedTuple):
    """What one build adds to the history."""

    build: Mapping[str, Any]
    roster: bytes
    """Its kernels and splits, as JSON. A repeat of the build would say the same, so this is stored once."""
    forms: bytes
    """The kernels that it brought to the cache, as compressed JSON. Only a report needs them."""

    @classmethod
    def of(cls, build: Mapping[str, Any], roster: Mapping[str, Any], forms: Mapping[str, str]) -> Self:
        """Encode the large parts now, so that the cache is not locked meanwhile."""
        return cls(build, _json(roster), zlib.compress(_json(forms), 1) if forms else b"")


def budget(cache_size: int) -> int:
    """The bytes that the history may take."""
    return min(max(cache_size // 8, _LEAST_BYTES), _MOST_BYTES)


def append(metadata: Metadata, record: BuildRecord, increments: Mapping[str, float], cache_size: int) -> bool:
    """Log a build and add its counters. Says whether the history is due to be trimmed."""
    roster = ROSTERS + xxh3_128_hexdigest(record.roster)
    # The cache is locked, so the addresses are in the order of the builds' ends.
    address = f"{BUILDS}{time.time_ns():020}"
    counters = {name: value for name, value in increments.items() if value}
    rows = {address: _json({**record.build, "roster": roster, "counters": counters}) + b"\n" + record.forms}
    if get(metadata, roster) != record.roster:
        rows[roster] = record.roster
    for place, body in rows.items():
        put(metadata, place, body)
    totals = read_counters(metadata)
    for name, value in {**counters, _NEW_BUILDS: 1, _NEW_BYTES: sum(map(len, rows.values()))}.items():
        totals[name] = totals.get(name, 0.0) + value
    due = totals[_NEW_BUILDS] > MOST_BUILDS / 4 or totals[_NEW_BYTES] > budget(cache_size) / 4
    write_counters(metadata, totals | {_NEW_BUILDS: 0, _NEW_BYTES: 0} if due else totals)
    return due


def get(metadata: Metadata, address: str) -> bytes:
    """A row's body; nothing if it is missing, damaged or of another version."""
    row = metadata.get(address) or b""
    return row.removeprefix(_VERSION) if row.startswith(_VERSION) else b""


def put(metadata: Metadata, address: str, body: bytes) -> None:
    """Write a row."""
    metadata.put(address, _VERSION + body)


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
