"""What a build did, and when."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class Phase(NamedTuple):
    """Something that the driver did, on the monotonic clock."""

    kind: str
    start: float
    end: float
    details: dict[str, Any]


class Timeline:
    """Collects a build's events as they happen."""

    def __init__(self) -> None:
        self.phases: list[Phase] = []

    @contextmanager
    def phase(self, kind: str, **details: Any) -> Iterator[None]:
        """Time a block on the driver."""
        start = time.monotonic()
        try:
            yield
        finally:
            self.phases.append(Phase(kind, start, time.monotonic(), details))
