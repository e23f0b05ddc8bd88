"""What a build did, and when, on the driver's monotonic clock."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from kernelyard.lazy import NamedTuple

if TYPE_CHECKING:
    from kernelyard.backends.api import Outcome, Unit

DRIVER = "driver"


class Phase(NamedTuple):
    """Something that the driver did."""

    kind: str
    start: float
    end: float


class Run(NamedTuple):
    """One job. `start` and `end` are on the clock of its Ray node, if it has one, and `received` is on the driver's."""

    node: str | None
    worker: str
    start: float
    end: float
    received: float
    outcomes: Mapping[Unit, Outcome]
    prepared: int = 0
    """If it compiled nothing: how many files or sections it prepared."""

    @property
    def label(self) -> str:
        """Its one unit, or how many there were."""
        if self.prepared:
            return f"{self.prepared} files or sections"
        return next(iter(self.outcomes)).name if len(self.outcomes) == 1 else f"{len(self.outcomes)} kernels"


class Timeline:
    """Collects a build's events as they happen."""

    def __init__(self) -> None:
        self.phases: list[Phase] = []
        self.runs: list[Run] = []
        self.failures: dict[str, float] = {}
        """When the plan was told of each kernel that has no artifact."""

    @contextmanager
    def phase(self, kind: str) -> Iterator[None]:
        """Time a block on the driver."""
        start = time.monotonic()
        try:
            yield
        finally:
            self.note(kind, start)

    def note(self, kind: str, start: float) -> None:
        """Add a phase that ends now."""
        self.phases.append(Phase(kind, start, time.monotonic()))

    def lanes(self) -> Iterator[tuple[str, Run]]:
        """Each run on the driver's clock, by start, with the name of its worker.

        A node's clock is set by its promptest result, as none can arrive before its job has ended.
        """
        offsets: dict[str | None, float] = {None: 0.0}
        for run in self.runs:
            if run.node is not None:
                offsets[run.node] = min(offsets.get(run.node, float("inf")), run.received - run.end)
        moved = [
            run._replace(start=run.start + offsets[run.node], end=run.end + offsets[run.node]) for run in self.runs
        ]
        workers: dict[str | None, dict[str, int]] = {}
        for run in sorted(moved, key=lambda run: run.start):
            numbers = workers.setdefault(run.node, {})
            number = numbers.setdefault(run.worker, len(numbers) + 1)
            yield f"node {run.node[:8]} worker {number}" if run.node else f"worker {number}", run
