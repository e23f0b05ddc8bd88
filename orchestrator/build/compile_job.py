"""The job that compiles a batch, the same in a local pool and on Ray, and how misses are cut into batches."""

import heapq
import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from kernelyard.backends.api import Backend, Labels, Library, Outcome, Unit
from kernelyard.backends.base.errors import SetupError
from kernelyard.backends.base.process import Limits
from kernelyard.backends.loops.packed import PackedKernel
from kernelyard.lazy import NamedTuple, dataclass
from kernelyard.orchestrator.executors import UnfitWorker

# In multiples of a compiler run's fixed cost: about the most that a batch takes, and so that a kill wastes.
LONGEST_BATCH = 15
_FEWEST_RUNS_PER_BATCH = 32
_LARGEST_CLOSING_SIZE = 0.15
_STALE_SECONDS = 86400
# What the C and Triton toolchains write first.
_MARKS = ("kernels.c", "job.json")


class Compiled(NamedTuple):
    """A job's outcomes, who worked on it, and when by that machine's monotonic clock."""

    outcomes: list[Outcome]
    worker: str
    start: float
    end: float


@dataclass(frozen=True)
class CompileJob:
    """Compiles some units for the driver, whose keys have these labels."""

    backend: Backend
    labels: Labels
    units: tuple[Unit, ...]
    limits: Limits
    remote: bool = False
    """Whether it may run on another machine than the one on which the driver found the labels."""

    def __call__(self) -> Compiled:
        start = time.monotonic()
        _sweep_once()
        try:
            if self.remote:
                self._check_fit()
            units = [it.unpacked() if isinstance(it, PackedKernel) else it for it in self.units]
            outcomes = self.backend.compile(units, self.limits)
            self._check_fit()  # the compiler may have been replaced meanwhile
        except SetupError as error:
            raise UnfitWorker(str(error)) from None
        return Compiled(outcomes, f"{os.getpid()}/{threading.get_ident()}", start, time.monotonic())

    def _check_fit(self) -> None:
        own = dict(self.backend.fingerprint())
        if differences := [
            f"its {key} is {own.get(key)}, not {value}" for key, value in self.labels if own.get(key) != value
        ]:
            raise UnfitWorker("; ".join(differences))


def estimate(unit: Unit, backend: Backend) -> float:
    """The backend's estimate, which a packed kernel has brought with it."""
    return unit.estimate if isinstance(unit, PackedKernel) else backend.estimate(unit)


def batches(units: Sequence[Unit], backend: Backend, workers: int) -> list[tuple[Unit, ...]]:
    """Each library alone, and the kernels in shares by estimated cost."""
    kernels = sorted((unit for unit in units if not isinstance(unit, Library)), key=lambda kernel: kernel.name)
    costs = [estimate(kernel, backend) for kernel in kernels]
    work = sum(costs) / backend.overhead
    passes = max(1, round(work / LONGEST_BATCH / workers))
    # An idle worker shortens the wait even for a batch that is less work than its compiler's start.
    sizes = [1.0] * min(workers * passes, math.ceil(work + 0.6))
    # A long round ends in small batches. The earliest worker takes the largest, which evens out the estimates' errors.
    sizes += [_LARGEST_CLOSING_SIZE * (1 + number) / workers for number in range(workers) if passes > 1]
    count = len(sizes)
    # Like kernels can share code, but their estimates also err alike. So they are dealt out in runs, which
    # are shorter the more workers there are to wait for the unluckiest.
    run = max(1, len(kernels) // max(count * _FEWEST_RUNS_PER_BATCH, 2 * workers**2))
    shares: list[tuple[float, int, list[Unit]]] = [(0.0, number, []) for number in range(count)]
    runs = {start: sum(costs[start : start + run]) for start in range(0, len(kernels), run)}
    for start in sorted(runs, key=runs.__getitem__, reverse=True):
        cost, number, share = shares[0]
        share += kernels[start : start + run]
        heapq.heapreplace(shares, (cost + runs[start] / sizes[number], number, share))
    libraries: list[tuple[Unit, ...]] = [(unit,) for unit in units if isinstance(unit, Library)]
    return libraries + [tuple(share) for _, _, share in shares if share]


def longest_first(groups: Sequence[tuple[Unit, ...]], backend: Backend) -> list[tuple[Unit, ...]]:
    """The order in which a round ends soonest. Libraries lead: they cannot be cut up, and every kernel needs them."""
    return sorted(groups, key=lambda its: (not isinstance(its[0], Library), -sum(estimate(it, backend) for it in its)))


@cache
def _sweep_once() -> None:
    """Remove what killed builds have left: this user's old scratch folders that hold a toolchain's file."""
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob("kernelyard-????????"):
            with suppress(OSError):
                status = folder.lstat()
                stale = status.st_uid == os.geteuid() and status.st_mtime < time.time() - _STALE_SECONDS
                if stale and any((folder / mark).exists() for mark in _MARKS):
                    shutil.rmtree(folder)
