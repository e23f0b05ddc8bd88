"""The settings of the tiers, apart from their code, which a program that only loads a bundle need not import."""

from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Any

from kernelyard.lazy import NamedTuple, dataclass

DATABASE = Path("store-v1/cache.db")
WEIGHTS = "weights-v1"


class DiskConfig(NamedTuple):
    """Where the disk tier is, and its limits: in bytes, and in seconds without use."""

    directory: Path
    size_limit: int
    max_age: float | None = None
    read_only: bool = False


@dataclass(frozen=True)
class SharedConfig:
    """Where a shared tier is, and how to use it. `options` go to fsspec."""

    url: str
    read_only: bool = False
    secret: bytes | None = field(default=None, repr=False)
    seconds: float = 10.0
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
