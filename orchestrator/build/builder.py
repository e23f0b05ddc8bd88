"""One build: take the plans that are cached, prepare the other inputs and run the loop on them, load, and record."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelyard.backends.api import Artifact, Outcome, Split
from kernelyard.backends.base.collector import collector_paused
from kernelyard.backends.base.errors import KernelyardError, LoadError
from kernelyard.cache.log import get_logger
from kernelyard.cache.snapshots import Snapshots
from kernelyard.lazy import dataclass
from kernelyard.orchestrator.build.outcome_cache import OutcomeCache, open_cache
from kernelyard.orchestrator.build.plan_cache import CachedPlan, PlanCache, PlanInfo, Planned
from kernelyard.orchestrator.config.options import Options
from kernelyard.orchestrator.executors import choose
from kernelyard.orchestrator.frontends.inputs import EMPTY_FOLDER, Input, inputs_of
from kernelyard.orchestrator.runtime.program import Lowered, Module, Program
from kernelyard.orchestrator.telemetry.recorder import BuildRecorder
from kernelyard.orchestrator.telemetry.status import BuildStatus, Progress
from kernelyard.orchestrator.telemetry.summary import FileError, Summary

if TYPE_CHECKING:
    from kernelyard.orchestrator.build.planner import Planner

logger = get_logger("kernelyard.build")

_MOST_LISTED = 20


@dataclass(frozen=True)
class BuildResult:
    """`programs` has an item for each input file, in order: None for one that could not be built."""

    summary: Summary
    programs: list[Program | None]


class BuildError(KernelyardError):
    """Some inputs could not be built. `result` holds the rest."""

    def __init__(self, result: BuildResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        errors = self.result.summary.errors
        lines = [f"{error['path']}: {error['message']}" for error in errors[:_MOST_LISTED]]
        return "\n".join([f"{len(errors)} of {self.result.summary.graphs} input(s) could not be built:", *lines])


def build_inputs(given: Iterable[object], options: Options, progress: Progress = lambda *_: None) -> BuildResult:
    """Build every path, `Graph` or `Source` that can be built; the others are in the summary's errors."""
    status = BuildStatus(progress)
    with (
        Snapshots(options.disk) as snapshots,
        open_cache(options, status) as cache,
        BuildRecorder(cache.tiers, cache.labels, options, status) as recorder,
    ):
        return Builder(options, cache, snapshots).build(given, recorder)


class Builder:
    """Takes inputs to programs, through one cache."""

    def __init__(self, options: Options, cache: OutcomeCache, snapshots: Snapshots | None = None) -> None:
        self._options, self._cache, self._snapshots = options, cache, snapshots or Snapshots()
        self._timeline = cache.status.timeline
        self._planner: Planner | None = None

    def build(self, given: Iterable[object], recorder: BuildRecorder) -> BuildResult:
        """A program or an error for each input, with a folder's files in its place."""
        with collector_paused(), self._timeline.phase("find plans"):
            groups = [(it, inputs_of(it)) for it in given]
            inputs = [it for _, group in groups for it in group]
            plans = PlanCache(inputs, self._cache, self._options, self._snapshots)
            cached = plans.find()
        with ExitStack() as workers:
            planned, module = self._plan_and_load(inputs, cached, partial(self._run_loop, plans, workers))
        with collector_paused():
            planned |= self._planner.finish(planned) if self._planner else {}
            made = {key: it.plan for key, it in planned.items() if it.plan}
            programs = {key: Program(planned[key].path, it, module, planned[key].lowered) for key, it in made.items()}
            results: list[tuple[Planned, Program | None]] = []
            for it, group in groups:
                found = [(planned[key], programs.get(key)) for key in group if key in planned]
                results += found or [(Planned(Path(str(it)), PlanInfo(), error=EMPTY_FOLDER), None)]
            summary = self._record([it for it, _ in results], module, recorder)
        self._planner = None  # or its graphs would wait for the garbage collector
        return BuildResult(summary, [program for _, program in results])

    def _run_loop(self, plans: PlanCache, workers: ExitStack, inputs: Sequence[Input]) -> dict[Input, Planned]:
        if not self._planner:
            self._planner = _planner()(self._options, self._cache, self._snapshots, plans)
            workers.enter_context(self._planner.compiler)
        return self._planner.run_loop(inputs)

    def _plan_and_load(
        self,
        inputs: Sequence[Input],
        cached: Mapping[Input, CachedPlan],
        run_loop: Callable[[Sequence[Input]], dict[Input, Planned]],
    ) -> tuple[dict[Input, Planned], Module]:
        """A cached object that is whole but does not load is built again, once."""
        cache, suspects = self._cache, set[str]()
        while True:
            planned = {key: self._from_cache(it) for key, it in cached.items() if it.info.holds(cache.outcomes)}
            if planned:
                logger.info("%d of %d inputs have their plans and kernels cached", len(planned), len(inputs))
            if rest := [it for it in inputs if it not in planned]:
                planned |= run_loop(rest)
            infos = [planned[it].info for it in inputs if it in planned]
            libraries = sorted({name for info in infos for name in info.libraries})
            names = dict.fromkeys([*libraries, *(name for info in infos for name in info.kernels)])
            artifacts = {name: it for name in names if isinstance(it := cache.outcomes[name], Artifact)}
            try:
                with collector_paused(), self._timeline.phase("load"):
                    link = cache.backend.load(artifacts, self._options.threads)
            except LoadError as error:
                unusable = {name for name, artifact in artifacts.items() if artifact.code == error.code}
                cache.forget(unusable)
                if not unusable or unusable & (self._compiled | suspects):
                    raise
                logger.warning("dropping %d cached kernel(s): %s", len(unusable), error)
                suspects |= unusable
            else:
                again = partial(_recompile, self._options)
                return planned, Module(dict(cache.labels), artifacts, tuple(libraries), link, again)

    @property
    def _compiled(self) -> set[str]:
        return self._planner.compiler.compiled if self._planner else set()

    def _from_cache(self, cached: CachedPlan) -> Planned:
        path, info, decode = cached
        for it in info.resplits:
            logger.debug("%s: %s: %s; its plan does without it", path, it.kernel, it.message)
        return Planned(
            path, info, decode, partial(_lowered_again, Input(path), info, self._options, self._cache.outcomes)
        )

    def _record(self, planned: Sequence[Planned], module: Module, recorder: BuildRecorder) -> Summary:
        infos, outcomes, compiled = [it.info for it in planned], self._cache.outcomes, self._compiled
        kernels = module.artifacts.keys() - module.libraries
        options = self._options
        unused = choose(options.executor, address=options.ray_address, work_seconds=0, jobs=options.jobs)
        summary = Summary(
            graphs=len(planned),
            nodes=sum(info.nodes for info in infos),
            unique=len(kernels),
            hits=len(kernels - compiled),
            compiled=len(kernels & compiled),
            failed=sum(not isinstance(outcomes[name], Artifact | Split) for name in compiled),
            splits=sum(len(it.ops) > 1 for info in infos for it in info.resplits),
            iterations=max(self._cache.status.rounds, _rounds(infos, outcomes)),
            executor=self._planner.compiler.kind if self._planner else unused,
            hosts=len(self._planner.compiler.hosts) if self._planner else 0,
            chains=[length for info in infos for length in info.chains],
            errors=[FileError(path=str(it.path), message=it.error) for it in planned if it.error],
        )
        inputs = [(str(it.path), it.info.resplits) for it in planned]
        units = self._cache.units
        recorder.record(
            summary, kernels=kernels, artifacts=module.artifacts, compiled=compiled, units=units, inputs=inputs
        )
        return summary


def _planner() -> type[Planner]:
    """The cold half of a build, which takes longer to import than a warm one does to run."""
    from kernelyard.orchestrator.build.planner import Planner

    return Planner


def _recompile(*arguments: Any) -> Mapping[str, Artifact]:
    return _planner().recompile(*arguments)


def _lowered_again(it: Input, info: PlanInfo, options: Options, outcomes: Mapping[str, Outcome]) -> Lowered:
    return _planner().lowered_again(it, info, options, outcomes)


def _rounds(infos: Sequence[PlanInfo], outcomes: Mapping[str, Outcome]) -> int:
    """The rounds that the loop takes for these plans together, though some came from the cache."""
    built: set[str] = set()
    count = 0
    for kernels in zip_longest(*[(*info.earlier, info.kernels) for info in infos], fillvalue=()):
        if not (unbuilt := set().union(*kernels) - built):
            break
        built.update(name for name in unbuilt if isinstance(outcomes.get(name), Artifact))
        count += 1
    return count
