"""Decides where a build's inputs are prepared, and hands their kernels to the loop as they come."""

from __future__ import annotations

import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kernelyard.backends.api import Failure, Split, Unit, find_family
from kernelyard.backends.base.collector import collector_paused
from kernelyard.backends.base.errors import KernelyardError, SetupError
from kernelyard.backends.generators import source_digest
from kernelyard.cache.snapshots import Snapshots
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.build.compile_job import LONGEST_BATCH
from kernelyard.orchestrator.build.compiler import Compiler
from kernelyard.orchestrator.build.outcome_cache import OutcomeCache, units_of
from kernelyard.orchestrator.build.plan_cache import FRONT_END, has_own_ops
from kernelyard.orchestrator.build.prepared import (
    Divided,
    File,
    JobResult,
    LoweredGraph,
    Prepared,
    Section,
    Settings,
    Wave,
)
from kernelyard.orchestrator.config.options import Options
from kernelyard.orchestrator.executors import Done, Executor, Lost, UnfitWorker
from kernelyard.orchestrator.frontends.inputs import Input
from kernelyard.orchestrator.telemetry.timeline import Run

if TYPE_CHECKING:
    from kernelyard.orchestrator.build.prepare import Draft, Head, Stages
    from kernelyard.orchestrator.passes.chains import ChainDecision

logger = logging.getLogger("kernelyard.build")

# In estimated seconds: the least that repays starting the workers' interpreters, and the size of a job.
_WORTH_WORKERS, JOB_SECONDS = 1.0, 0.3
# A cluster's interpreters are running already, so it takes smaller jobs if that puts more of them to work.
_SMALLEST_SHARE = 0.25
# What a file takes: in itself, and for each byte of a description or of a graph, which is terser and not yet fused.
_FILE, _DESCRIPTION_BYTE, _GRAPH_BYTE = 4e-4, 2e-7, 3e-6
_TRIES = 3
_DESCRIPTION, _GRAPH, _WEIGHTS = (re.compile(rb'"%b"\s*:\s*\[' % key) for key in (b"op_desc", b"ops", b"value"))
_PROCESS = os.urandom(8)


class _Call(NamedTuple):
    """A method of `PrepareJob`, and what the driver does with its result."""

    method: str
    arguments: tuple[Any, ...]
    seconds: float
    then: Callable[[Any], None]


class Preparer:
    """Workers take small files whole, and large inputs in sections. What holds weights is read here.

    Without `workers`, or with too little to do, all of it is done here. The plans are the same either way.
    """

    def __init__(
        self, options: Options, cache: OutcomeCache, workers: Compiler | None = None, snapshots: Snapshots | None = None
    ) -> None:
        self.graphs: dict[Input, LoweredGraph] = {}
        """The inputs that were read here."""
        self.chains: dict[Input, list[ChainDecision]] = {}
        """What became of their chains of convolutions."""
        self.planned: dict[Input, Prepared] = {}
        """The others. An optional file that proves to be no input is in neither."""
        self.names: dict[str, None] = {}
        """The kernels of this round's waves."""
        # A worker is told no secret.
        public = replace(options, shared=None, shared_secret=None, shared_options={}, ray_address=None)
        self._settings, self._timeline = Settings(public, cache.backend, cache.limits), cache.status.timeline
        self._workers, self._snapshots = None if options.dump else workers, snapshots
        self._executor: Executor | None = None
        self._cpus, self._smallest = 1, JOB_SECONDS
        # An input is read here only once, since a pipe cannot be read again.
        self._first: dict[Input, LoweredGraph | None] = {}
        self._again: dict[Input, _Call] = {}
        self._unread: list[Input] = []
        self._calls: list[_Call] = []
        self._jobs: dict[int, tuple[list[_Call], int]] = {}
        self._numbers, self._wave = count(), Wave()
        self._failures: dict[str, Failure] = {}
        self._built: set[str] = set()
        self._logged: set[str] = set()

    def begin(self, inputs: Sequence[Input]) -> None:
        """Make these the inputs, with no failure known."""
        self.graphs, self.planned, self._failures, self._built = {}, {}, {}, set()
        for it in inputs:
            if graph := self._first.get(it):
                self._hold(it, graph)
        self._unread = [it for it in inputs if it not in self._first]
        files = {it: call for it in self._unread if self._workers and (call := self._file_call(it))}
        if self._is_worth_workers(sum(call.seconds for call in files.values())):
            self._unread, self._again = [it for it in self._unread if it not in files], files
            self._calls = [self._with_failures(call) for call in files.values()]

    def has_work(self) -> bool:
        """Whether there is anything for another round."""
        return bool(self._unread or self._calls or self._wave.names)

    def waves(self) -> Iterator[Wave]:
        """A round's kernels. Some go ahead while the rest will take longer to prepare than a batch does to compile."""
        while self._unread or self._calls or self._jobs:
            with collector_paused():
                self._queue_calls()
                self._read_here()
                self._queue_calls()
            if self._executor and self._jobs:
                if self._wave.names and self._seconds_left() > LONGEST_BATCH * self._settings.backend.overhead:
                    yield from self._next_wave()
                with collector_paused():
                    for done in self._executor.collect():
                        self._take(done)
        yield from self._next_wave()

    def foresee(self, wave: Wave, misses: Mapping[str, Unit]) -> tuple[dict[Unit, Split], dict[str, Unit]]:
        """The backend's requests for some of the misses that it will not compile, and their pieces' units."""
        splits = {misses[name]: split for name, split in wave.splits.items() if name in misses}
        if not wave.steps:
            return splits, wave.pieces
        more, pieces = _stages(self._settings).foresee(wave.steps, misses)
        return splits | more, wave.pieces | units_of(pieces, self._settings.backend)

    def resplit(self, failures: Mapping[str, Failure]) -> None:
        """End a round: put smaller nodes in place of those whose kernels failed."""
        self._built.update(self.names.keys() - failures.keys())
        self.names, self._failures = {}, self._failures | dict(failures)
        if not failures:
            return
        for it, graph in self.graphs.items():
            if (smaller := _stages(self._settings).resplit(graph, failures)) is not graph:
                self._hold(it, smaller)
        failed = [it for it, prepared in self.planned.items() if not failures.keys().isdisjoint(prepared.needs)]
        self._calls += [self._with_failures(self._again[it]) for it in failed]

    def _next_wave(self) -> Iterator[Wave]:
        wave, self._wave = self._wave, Wave()
        if names := [name for name in wave.names if name not in self._built]:
            self.names |= dict.fromkeys(names)
            yield replace(wave, names=names)

    def _read_here(self) -> None:
        inputs, self._unread = self._unread, []
        if not inputs:
            return
        drafts: dict[Input, Draft] = {}
        with self._timeline.phase("read"):
            stages = _stages(self._settings)
            for it in inputs:
                self._first[it] = None
                if draft := stages.read(it, self._snapshots, len(self.chains)):
                    drafts[it], self.chains[it] = draft, draft.chains
        spread = self._is_worth_workers(sum(draft.seconds() for draft in drafts.values()))
        with self._timeline.phase("lower"):
            for it, draft in drafts.items():
                if spread and draft.nodes:
                    head, sections = stages.divide(draft)
                    self._lower(sections, partial(self._join, it, head))
                    self._queue_calls(whole_jobs=True)
                else:
                    self._first[it] = graph = stages.lower(draft)
                    self._hold(it, graph)

    def _join(self, it: Input, head: Head, replies: list[bytes]) -> None:
        with self._timeline.phase("lower"):
            self._first[it] = self.graphs[it] = _stages(self._settings).join(head, replies)

    def _hold(self, it: Input, graph: LoweredGraph) -> None:
        self.graphs[it] = graph
        steps = [step for step in graph.steps if step.kernel.name not in self._built]
        self._wave.add(Wave([step.kernel.name for step in steps], units_of(steps, graph.backend), steps))

    def _file_call(self, it: Input) -> _Call | None:
        """For a description, or a graph that holds no weights. A folder's other JSON files may be private."""
        if it.data is None or not isinstance(it.given, Path):
            return None
        if not (described := _DESCRIPTION.search(it.data)) and (not _GRAPH.search(it.data) or _WEIGHTS.search(it.data)):
            return None
        seconds = _FILE + len(it.data) * (_DESCRIPTION_BYTE if described else _GRAPH_BYTE)
        return _Call("file", (File(str(it.given), it.data, it.optional),), seconds, partial(self._take_file, it))

    def _with_failures(self, call: _Call) -> _Call:
        return _Call(call.method, (*call.arguments, self._failures), call.seconds, call.then)

    def _take_file(self, it: Input, value: Prepared | Divided | File | None) -> None:
        if isinstance(value, Prepared):
            self.planned[it] = value
        elif isinstance(value, File):
            self._unread.append(it)
        elif value:

            def join(replies: list[bytes]) -> None:
                seconds = sum(section.seconds for section in value.sections) / 4
                self._again[it] = _Call("joined", (value.head, replies), seconds, partial(self._take_file, it))
                self._calls.append(self._with_failures(self._again[it]))

            self._lower(value.sections, join)

    def _lower(self, sections: Sequence[Section], then: Callable[[list[bytes]], None]) -> None:
        replies: dict[int, bytes] = {}

        def take(place: int, reply: bytes) -> None:
            replies[place] = reply
            if len(replies) == len(sections):
                then([reply for _, reply in sorted(replies.items())])

        self._calls += [_Call("section", (it.data,), it.seconds, partial(take, n)) for n, it in enumerate(sections)]

    def _is_worth_workers(self, seconds: float) -> bool:
        """If so, they are started."""
        options = self._settings.options
        if self._workers and not self._executor and seconds >= _WORTH_WORKERS:
            if self._workers.kind == "ray" and not (options.fail_on_miss or options.toolchain):
                try:
                    self._executor = self._workers.open("ray")
                    self._cpus, self._smallest = self._executor.workers(), JOB_SECONDS * _SMALLEST_SHARE
                except SetupError as error:
                    # The kernels may all be cached. If not, compiling will say this again.
                    logger.warning("%s; preparing the inputs on this machine", error)
            if not self._executor and options.jobs > 1:
                self._executor, self._cpus = self._workers.open("local"), options.jobs
        return self._executor is not None and seconds >= min(JOB_SECONDS, _WORTH_WORKERS)

    def _queue_calls(self, whole_jobs: bool = False) -> None:
        """Long ones first, and short ones together. With `whole_jobs`, what does not fill one is kept."""
        total = sum(call.seconds for call in self._calls)
        if whole_jobs and total < JOB_SECONDS:
            return
        calls, self._calls, job, seconds = self._calls, [], list[_Call](), 0.0
        size = min(JOB_SECONDS, max(self._smallest, 1.1 * total / self._cpus))
        for call in sorted(calls, key=lambda call: call.seconds < size):
            if job and seconds + call.seconds > size:
                self._queue(job, 1)
                job, seconds = [], 0.0
            job.append(call)
            seconds += call.seconds
        if job:
            self._queue(job, 1)

    def _queue(self, calls: list[_Call], attempt: int) -> None:
        assert self._executor
        self._jobs[number := next(self._numbers)] = calls, attempt
        self._executor.queue(number, self._task(calls))

    def _task(self, calls: list[_Call]) -> Callable[[], JobResult]:
        plain = [(call.method, call.arguments) for call in calls]
        return partial(_run_job, self._settings, plain, _PROCESS, _identity(self._settings.options))

    def _seconds_left(self) -> float:
        jobs = [sum(call.seconds for call in calls) for calls, _ in self._jobs.values()]
        # No worker can help with another's job.
        return max(max(jobs), sum(jobs) / self._cpus)

    def _take(self, done: Done[JobResult]) -> None:
        """A job that workers keep losing is done here."""
        (calls, attempt), result, host = self._jobs.pop(done.index), done.result, done.host
        if isinstance(result, Lost):
            self._timeline.note("lost a worker", time.monotonic())
            if attempt < _TRIES:
                self._queue(calls, attempt + 1)
                return
            self._log("kernelyard.build", logging.WARNING, "workers cannot prepare some inputs, so the driver does")
            logger.debug("a worker's last try: %s", result.reason)
            result, host = self._task(calls)(), None
        if self._workers and host:
            self._workers.hosts.add(host)
        self._timeline.runs.append(Run(host, result.worker, result.start, result.end, time.monotonic(), {}, len(calls)))
        for line in result.log:
            self._log(*line)
        self._wave.add(result.wave)
        for call, value in zip(calls, result.values, strict=True):
            call.then(value)

    def _log(self, name: str, level: int, message: str) -> None:
        """Once, since a worker goes through an input's earlier rounds again."""
        if message not in self._logged:
            self._logged.add(message)
            logging.getLogger(name).log(level, "%s", message)


def _stages(settings: Settings) -> Stages:
    """The front ends and the passes are slow to import, and the driver may need neither."""
    from kernelyard.orchestrator.build.prepare import Stages

    return Stages(settings)


def _identity(options: Options) -> str:
    """All but its settings that decides what a process makes of an input."""
    family = find_family(options.target, options.generator)
    parts = source_digest(*FRONT_END), np.__version__, sys.byteorder, family.machine, family.flat_plans
    return ascii(parts)


def _run_job(settings: Settings, calls: list[tuple[str, tuple[Any, ...]]], driver: bytes, identity: str) -> JobResult:
    remote = driver != _PROCESS
    try:
        with collector_paused():
            if remote and (has_own_ops() or _identity(settings.options) != identity):
                raise UnfitWorker(f"its NumPy ({np.__version__}), kernelyard or ops are not the driver's")
            return _stages(settings).run_job(calls, remote)
    except KernelyardError as error:
        if remote:
            raise UnfitWorker(str(error)) from None
        raise
