"""What an entry is looked up by."""

import json
from dataclasses import field
from functools import lru_cache
from typing import TypeAlias

from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

from kernelyard.lazy import dataclass

ENTRIES = "entry/"

Labels: TypeAlias = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Key:
    """A name, and the labelled parts that its outcome depends on, in order."""

    name: str
    labels: Labels
    digest: str = field(init=False, repr=False, compare=False)
    """The xxh3-128 of the name and labels, in hex."""
    address: str = field(init=False, repr=False, compare=False)
    """Where a store keeps the entry."""

    def __post_init__(self) -> None:
        digest = xxh3_128_hexdigest(f"[{json.dumps(self.name)}, {_as_json(self.labels)}]".encode())
        vars(self).update(digest=digest, address=name_prefix(self.name) + digest)

    def __hash__(self) -> int:
        return hash(self.digest)


@lru_cache(maxsize=64)
def _as_json(labels: Labels) -> str:
    """All of a build's kernels have the same."""
    return json.dumps(labels)


def name_prefix(name: str) -> str:
    """What the addresses of all entries of one name begin with."""
    return f"{ENTRIES}{xxh3_64_hexdigest(name.encode())}/"
