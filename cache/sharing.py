"""The settings of a shared tier, apart from its code, which most builds need not import."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sharing:
    """Where a shared tier is, and how to use it. `options` go to fsspec."""

    url: str
    read_only: bool = False
    secret: bytes | None = field(default=None, repr=False)
    seconds: float = 10.0
    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
