"""Compiles misses in parallel, on an executor that is started only if there are any, and a bundle's kernels again."""

import json
import pickle
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Literal, Self

from xxhash import xxh3_128_hexdigest

from kernelyard.backends.api import Artifact, Interrupted, Library, Outcome, Rejected, Split, Unit
from kernelyard.backends.base.errors import SetupError
from kernelyard.cache.entry import Entry
from kernelyard.cache.key import Key
from kernelyard.orchestrator.build.compile_job import CompileJob, batches, estimate, longest_first
from kernelyard.orchestrator.build.outcome_cache import OutcomeCache, open_cache
from kernelyard.orchestrator.config.options import Options
from kernelyard.orchestrator.executors import Executor, Lost, choose, open_executor
from kernelyard.orchestrator.telemetry.timeline import Run

# The later tries take one unit each, so that a kernel that kills its compiler does not take its batch with it.
_TRIES, _TRIES_IN_BATCHES = 4, 2
_FIRST_NAP, _LONGEST_NAP = 0.05, 0.5
_WHY = "a bundle or library needs code of its own, which shares no object with other models' kernels"


class Compiler:
    """Makes outcomes that are fit for a cache's keys, and stores none. Its executor stops when its block ends."""

    def __init__(self, cache: OutcomeCache, options: Options) -> None:
        self.kind = choose(options.executor, address=options.ray_address, work_seconds=0, jobs=options.jobs)
        """The executor in use, or the one that would have been."""
        self.hosts: set[str] = set()
        """The Ray nodes that did work."""
        self.compiled: set[str] = set()
        """The names of the units that this build compiled itself."""
        self._cache, self._options, self._status = cache, options, cache.status
        self._executor: Executor | None = None
        self._meanwhile: Callable[[], None] | None = None
        self._opened: dict[str, Executor] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._opened:
            with self._status.timeline.phase("stop workers"), ExitStack() as stack:
                for executor in self._opened.values():
                    stack.callback(executor.close)

    @contextmanager
    def meanwhile(self, work: Callable[[], None]) -> Iterator[None]:
        """Within the block, `work` is called each time that the workers have been given their batches."""
        self._meanwhile = work
        try:
            yield
        finally:
            self._meanwhile = None

    def open(self, kind: Literal["local", "ray"]) -> Executor:
        """The build's executor of this kind, which prepares inputs too."""
        if kind not in self._opened:
            options, waits = self._options, self._options.executor == "ray"
            with self._status.timeline.phase("start workers"):
                self._opened[kind] = open_executor(
                    kind,
                    address=options.ray_address,
                    jobs=options.jobs,
                    waits=waits,
                    starved=self._cache.tiers.release_all,
                )
        return self._opened[kind]

    def compile(self, units: Sequence[Unit]) -> Iterator[dict[Unit, Outcome]]:
        """The outcomes of each batch as it finishes. The builds on one cluster compile each unit once between them.

        Whoever holds a claim on the cluster is compiling, so no wait is circular.
        """
        if not units or not (peers := self._chosen(units).peers):
            yield from self.compile_alone(units)
            return
        wanted, nap = {self._cache.key(unit.name).digest: unit for unit in units}, _FIRST_NAP
        while wanted:
            granted, results = peers.claim(list(wanted), time.monotonic() - self._status.started)
            mine = [wanted.pop(digest) for digest in granted]
            for result in map(pickle.loads, results):
                yield {wanted.pop(digest): result[digest] for digest in result.keys() & wanted.keys()}
            for outcomes in self.compile_alone(mine):
                lasting = {
                    self._cache.key(unit.name).digest: outcome
                    for unit, outcome in outcomes.items()
                    if isinstance(outcome, Artifact | Split | Rejected)
                }
                peers.post(list(lasting), pickle.dumps(lasting))
                yield outcomes
            if mine:
                peers.release()
            elif wanted:
                with self._status.waiting(wanted.values()):
                    time.sleep(nap)
                nap = min(2 * nap, _LONGEST_NAP)

    def compile_alone(self, units: Sequence[Unit]) -> Iterator[dict[Unit, Outcome]]:
        """The same, in objects that hold only these units. What is interrupted is tried again first."""
        backend = self._cache.backend
        for attempt in range(1, _TRIES + 1):
            if not units:
                return
            executor = self._chosen(units)
            groups = batches(units, backend, executor.workers())
            if attempt > _TRIES_IN_BATCHES:
                groups = [(unit,) for group in groups for unit in group]
            again: list[Unit] = []
            for outcomes in self._run(executor, longest_first(groups, backend)):
                for unit, outcome in list(outcomes.items()):
                    if isinstance(outcome, Interrupted) and attempt < _TRIES:
                        again.append(unit)
                        del outcomes[unit]
                    elif isinstance(outcome, Interrupted) and isinstance(unit, Library):
                        raise SetupError(f"the runtime did not compile in {_TRIES} tries: {outcome.message}")
                self.compiled.update(unit.name for unit in outcomes)
                yield outcomes
            units = again

    def _chosen(self, units: Sequence[Unit]) -> Executor:
        """The executor, which is chosen for the first units that need one."""
        if self._executor is None:
            options, work = self._options, sum(estimate(unit, self._cache.backend) for unit in units)
            self.kind = choose(options.executor, address=options.ray_address, work_seconds=work, jobs=options.jobs)
            self._executor = self.open(self.kind)
        return self._executor

    def _run(self, executor: Executor, groups: list[tuple[Unit, ...]]) -> Iterator[dict[Unit, Outcome]]:
        cache, timeline = self._cache, self._status.timeline
        jobs = [CompileJob(cache.backend, cache.labels, group, cache.limits, self.kind == "ray") for group in groups]
        running = executor.run(jobs)
        if self._meanwhile:
            self._meanwhile()
        for done in running:
            if isinstance(done.result, Lost):
                timeline.note("lost a worker", time.monotonic())
                yield dict.fromkeys(groups[done.index], Interrupted(done.result.reason))
            else:
                self.hosts.update(filter(None, [done.host]))
                results, worker, start, end = done.result
                outcomes = dict(zip(groups[done.index], results, strict=True))
                timeline.runs.append(Run(done.host, worker, start, end, time.monotonic(), outcomes))
                yield dict(outcomes)


def recompile(
    options: Options, labels: Mapping[str, str], names: Collection[str], units: Callable[[], Mapping[str, Unit]]
) -> dict[str, Artifact]:
    """Artifacts whose objects hold only the kernels with these names. They are cached together, on this machine."""
    with open_cache(options) as cache:
        if dict(cache.labels) != labels:
            raise SetupError(f"{_WHY}, but the compiler has changed; build again")
        key = Key(f"bundle_{xxh3_128_hexdigest(' '.join(sorted(names)).encode())}", cache.labels)
        if entry := cache.local.get_many([key]).get(key):
            return _artifacts(entry)
        if options.toolchain:
            raise SetupError(f"{_WHY}, which --toolchain cannot do; write it where there is a compiler")
        if (known := units()).keys() != set(names):
            raise SetupError(f"{_WHY}, but an input has changed; build again")
        artifacts = {unit.name: it for unit, it in cache.find_prebuilt(known.values()).items()}
        with Compiler(cache, options) as compiler:
            artifacts |= _compiled([it for name, it in known.items() if name not in artifacts], compiler)
        cache.local.put_many({key: _entry(artifacts)})
        return artifacts


def _compiled(units: list[Unit], compiler: Compiler) -> dict[str, Artifact]:
    artifacts = {}
    for outcomes in compiler.compile_alone(units):
        for unit, outcome in outcomes.items():
            if not isinstance(outcome, Artifact):
                raise SetupError(f"{_WHY}, but {unit.name} failed: {outcome.message}")
            artifacts[unit.name] = outcome
    return artifacts


def _entry(artifacts: Mapping[str, Artifact]) -> Entry:
    objects = list(dict.fromkeys(it.code for it in artifacts.values()))
    ends = dict(zip(objects, accumulate(map(len, objects)), strict=True))
    places = {name: [it.symbol, ends[it.code] - len(it.code), ends[it.code]] for name, it in artifacts.items()}
    return Entry("plan", json.dumps(places).encode(), b"".join(objects))


def _artifacts(entry: Entry) -> dict[str, Artifact]:
    places, code = json.loads(entry.data), entry.blob or b""
    objects = {start: code[start:end] for start, end in {(start, end) for _, start, end in places.values()}}
    return {name: Artifact(symbol, 0.0, objects[start]) for name, (symbol, start, _) in places.items()}
