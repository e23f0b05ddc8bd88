"""What a build tells while it runs: its log lines, its progress and its timeline."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager

from kernelyard.backends.api import Library, Unit
from kernelyard.cache.log import get_logger
from kernelyard.orchestrator.telemetry.timeline import Timeline

logger = get_logger("kernelyard.build")

Progress = Callable[[int, int], None]
"""Is told how many of a round's misses are done, and how many there are."""


class BuildStatus:
    """Without `progress` it logs no rounds either, as suits those who only look at what a build would do."""

    def __init__(self, progress: Progress | None = None) -> None:
        self.started, self.timeline, self.rounds = time.monotonic(), Timeline(), 0
        self._progress = progress
        self._done, self._expected, self._said_waiting = 0, 0, False
        self._kernels: set[str] = set()
        self._ahead: set[str] = set()

    def begin_wave(self, kernels: Collection[str], misses: Collection[str], compiling: bool) -> None:
        """Some or all of a round's kernels, with one name for each node. What was compiled ahead of time is no hit."""
        if not self._kernels:
            self.rounds, self._done, self._expected = self.rounds + 1, 0, 0
        new = set(kernels) - self._kernels
        missed = len(new & self._ahead.union(misses))
        self._kernels |= new
        self._ahead -= new
        if self._progress:
            line = "round %d: %d nodes, %d kernels, %d cached, %d " + ("to compile" if compiling else "missing")
            logger.info(line, self.rounds, len(kernels), len(new), len(new) - missed, missed)

    def expect(self, misses: Collection[str]) -> None:
        """Add to the count of a round's misses."""
        self._expected += len(misses)
        self._ahead |= set(misses) - self._kernels
        self.advance(0)

    def advance(self, done: int) -> None:
        """So many more of them have their outcomes."""
        self._done += done
        if self._progress:
            self._progress(self._done, self._expected)

    @contextmanager
    def waiting(self, units: Iterable[Unit]) -> Iterator[None]:
        """A block that waits for other builds to compile these units. It is said once."""
        if not self._said_waiting:
            self._said_waiting = True
            count = sum(not isinstance(unit, Library) for unit in units)
            what = f"{count} of the misses" if count else "the runtime"
            logger.info("waiting for another build, which is compiling %s", what)
        with self.timeline.phase("wait"):
            yield

    @contextmanager
    def resplitting(self, failed: Iterable[str]) -> Iterator[None]:
        """A block that ends a round, and replaces these kernels."""
        self._kernels = set()
        self.timeline.failures |= dict.fromkeys(failed, time.monotonic())
        with self.timeline.phase("plan"):
            yield
