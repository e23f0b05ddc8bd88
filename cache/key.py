"""What an entry is looked up by."""

import json
from dataclasses import dataclass
from functools import cached_property

from xxhash import xxh3_64_hexdigest, xxh3_128_hexdigest

ENTRIES = "entry/"


@dataclass(frozen=True)
class Key:
    """A name, and the labelled parts that its outcome depends on, in order."""

    name: str
    labels: tuple[tuple[str, str], ...]

    @cached_property
    def digest(self) -> str:
        """The xxh3-128 of the name and labels, in hex."""
        return xxh3_128_hexdigest(json.dumps([self.name, self.labels]).encode())

    @cached_property
    def address(self) -> str:
        """Where a store keeps the entry."""
        return name_prefix(self.name) + self.digest


def name_prefix(name: str) -> str:
    """What the addresses of all entries of one name begin with."""
    return f"{ENTRIES}{xxh3_64_hexdigest(name.encode())}/"
