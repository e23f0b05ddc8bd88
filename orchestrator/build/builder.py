"""One build: take the plans that are cached, prepare the other inputs and run the loop on them, load, and record."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from kernelyard.backends.api import Artifact, Backend, Family, Outcome, Split
from kernelyard.backends.base import lazy
from kernelyard.backends.base.collector import collector_paused
from kernelyard.backends.base.errors import InputError, KernelyardError, LoadError
from kernelyard.backends.base.lazy import dataclass, resolve_name
from kernelyard.backends.plan.instructions import Plan
from kernelyard.cache.log import get_logger
from kernelyard.cache.snapshots import Snapshots
from kernelyard.orchestrator.build.outcome_cache import OutcomeCache, open_cache
from kernelyard.orchestrator.build.plan_cache import CachedPlan, PlanCache, PlanInfo, decode_plan
from kernelyard.orchestrator.config.options import Options
from kernelyard.orchestrator.executors import choose
from kernelyard.orchestrator.frontends.inputs import EMPTY_FOLDER, Input, inputs_of
from kernelyard.orchestrator.runtime.program import Lowered, Module, Program
from kernelyard.orchestrator.telemetry.recorder import BuildRecorder
from kernelyard.orchestrator.telemetry.status import BuildStatus, Progress
from kernelyard.orchestrator.telemetry.summary import FileError, Summary

if TYPE_CHECKING:
    from kernelyard.backends.plan import assemble, packing
    from kernelyard.backends.plan.assemble import Step
    from kernelyard.cache.entry import Entry
    from kernelyard.orchestrator.build import compiler as compiling
    from kernelyard.orchestrator.build import loop
    from kernelyard.orchestrator.build import prepared as preparation
    from kernelyard.orchestrator.build import preparer as preparing
    from kernelyard.orchestrator.build.compiler import Compiler
    from kernelyard.orchestrator.build.prepared import Prepared
    from kernelyard.orchestrator.build.preparer import Preparer
    from kernelyard.orchestrator.build.resplit import LoweredGraph
else:
    assemble, packing = (lazy.module(f"kernelyard.backends.plan.{it}") for it in ("assemble", "packing"))
    compiling, loop, preparation, preparing = (
        lazy.module(f"{__package__}.{it}") for it in ("compiler", "loop", "prepared", "preparer")
    )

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


class _Planned(NamedTuple):
    """An input that needs nothing more from the loop. Unless it has an error, it has a plan or was read here."""

    path: Path
    info: PlanInfo
    plan: Callable[[], Plan] | None = None
    lowered: Callable[[], Lowered] | None = None
    error: str | None = None
    companions: Sequence[Path] | None = None
    """If it was read here, the other files that it was read from."""


class Builder:
    """Takes inputs to programs, through one cache."""

    def __init__(self, options: Options, cache: OutcomeCache, snapshots: Snapshots | None = None) -> None:
        self._options, self._cache, self._snapshots = options, cache, snapshots or Snapshots()
        self._timeline = cache.status.timeline
        self._compiler: Compiler | None = None
        self._preparer: Preparer | None = None
        self._stored: dict[Input, Prepared] = {}
        self._ahead: dict[Input, tuple[Sequence[Step], tuple[Plan, Entry | None]]] = {}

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
            self._store_workers_plans(plans)
            made = self._new_plans(plans, planned) | {key: it.plan for key, it in planned.items() if it.plan}
            # Such a graph would keep a whole copy of the model's files in memory, beside the packed weights.
            planned |= {key: self._without_graph(key, planned[key]) for key in plans.replaced & made.keys()}
            programs = {key: Program(planned[key].path, it, module, planned[key].lowered) for key, it in made.items()}
            results: list[tuple[_Planned, Program | None]] = []
            for it, group in groups:
                found = [(planned[key], programs.get(key)) for key in group if key in planned]
                results += found or [(_Planned(Path(str(it)), PlanInfo(), error=EMPTY_FOLDER), None)]
            summary = self._record([it for it, _ in results], module, recorder)
        self._preparer, self._ahead = None, {}  # or their graphs would wait for the garbage collector
        return BuildResult(summary, [program for _, program in results])

    def _run_loop(self, plans: PlanCache, workers: ExitStack, inputs: Sequence[Input]) -> dict[Input, _Planned]:
        """Prepare these inputs, and build their kernels."""
        options = self._options
        if not (preparer := self._preparer):
            self._compiler = workers.enter_context(compiling.Compiler(self._cache, options))
            self._compiler.meanwhile = partial(self._plan_ahead, plans)
            preparer = self._preparer = preparing.Preparer(options, self._cache, self._compiler, self._snapshots)
        compiler = None if options.fail_on_miss or options.toolchain else self._compiler
        loop.build_kernels(inputs, preparer, self._cache, compiler)
        with collector_paused():
            here = {it: self._from_graph(graph) for it, graph in preparer.graphs.items()}
            return here | {it: self._from_worker(it, prepared) for it, prepared in preparer.planned.items()}

    def _plan_and_load(
        self,
        inputs: Sequence[Input],
        cached: Mapping[Input, CachedPlan],
        run_loop: Callable[[Sequence[Input]], dict[Input, _Planned]],
    ) -> tuple[dict[Input, _Planned], Module]:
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
        return self._compiler.compiled if self._compiler else set()

    def _new_plans(self, plans: PlanCache, planned: Mapping[Input, _Planned]) -> dict[Input, Plan | Callable[[], Plan]]:
        """Those of the inputs that were read here. Any that is not to be cached waits until it is used."""
        made, entries = dict[Input, Plan | Callable[[], Plan]](), {}
        for key, it in planned.items():
            if it.lowered and it.companions is not None:
                if plans.takes(key, it.info):
                    made[key], entries[key] = self._with_entry(plans, key, it.lowered(), it.info, it.companions)
                else:
                    plan = self._assembler(it.lowered(), plans.most_packed(key, it.info))
                    made[key] = partial(lambda strided: packing.with_dense_constants(strided()), plan)
        if entries:
            plans.store(entries)
        return made

    def _assembler(self, lowered: Lowered, most: int) -> Callable[[], Plan]:
        return partial(_assembled, lowered, self._cache.family, self._cache.backend, most)

    def _with_entry(
        self, plans: PlanCache, it: Input, lowered: Lowered, info: PlanInfo, companions: Sequence[Path]
    ) -> tuple[Plan, Entry | None]:
        """The plan of some steps, and its entry for the cache. They are made only once."""
        if it not in self._ahead or self._ahead[it][0] is not lowered.steps:
            plan = self._assembler(lowered, plans.most_packed(it, info))()
            self._ahead[it] = lowered.steps, plans.entry(it, plan, info, companions)
        return self._ahead[it][1]

    def _plan_ahead(self, plans: PlanCache) -> None:
        """While compilers run, make the plans that will stand unless a kernel fails."""
        self._store_workers_plans(plans)
        for it, graph in self._preparer.graphs.items() if self._preparer else ():
            if it not in self._ahead and not graph.error and (source := graph.source).graph:
                # A fault comes up again when the plan is needed.
                with collector_paused(), suppress(Exception):
                    info = preparation.summarise(graph).info
                    if plans.takes(it, info) and not self._cache.failures(info.kernels):
                        self._with_entry(plans, it, Lowered(source.graph, graph.steps), info, source.companions)

    def _store_workers_plans(self, plans: PlanCache) -> None:
        """It need not wait for their kernels, since a plan is served only while those are cached."""
        made = self._preparer.planned if self._preparer else {}
        if new := {it: prepared for it, prepared in made.items() if self._stored.get(it) is not prepared}:
            self._stored |= new
            with collector_paused():
                plans.store({it: prepared.entry for it, prepared in new.items() if plans.takes(it, prepared.info)})

    def _from_cache(self, cached: CachedPlan) -> _Planned:
        path, info, decode = cached
        for it in info.resplits:
            logger.debug("%s: %s: %s; its plan does without it", path, it.kernel, it.message)
        return _Planned(
            path, info, decode, partial(_lowered_again, Input(path), info, self._options, self._cache.outcomes)
        )

    def _from_graph(self, graph: LoweredGraph) -> _Planned:
        source, prepared = graph.source, preparation.summarise(graph)
        if (failed := self._failed(source.path, prepared)) or not source.graph:
            return failed or _Planned(source.path, prepared.info)
        lowered = Lowered(source.graph, graph.steps)
        return _Planned(source.path, prepared.info, None, lambda: lowered, companions=source.companions)

    def _without_graph(self, key: Input, it: _Planned) -> _Planned:
        return it._replace(lowered=partial(_lowered_again, key, it.info, self._options, self._cache.outcomes))

    def _from_worker(self, it: Input, prepared: Prepared) -> _Planned:
        path = it.given
        assert isinstance(path, Path)
        if (failed := self._failed(path, prepared)) or not prepared.entry:
            return failed or _Planned(path, prepared.info)
        lowered = partial(_lowered_again, it, prepared.info, self._options, self._cache.outcomes)
        return _Planned(path, prepared.info, partial(decode_plan, path, prepared.entry), lowered)

    def _failed(self, path: Path, prepared: Prepared) -> _Planned | None:
        error, outcomes = prepared.error, self._cache.outcomes
        if not error and (name := next((name for name in prepared.needs if name not in outcomes), None)):
            error = (
                f"{name} (of node {prepared.needs[name]!r}) is not in the cache, and compiling is off; "
                "`kernelyard explain` says why it misses"
            )
        return _Planned(path, prepared.info._replace(kernels=(), libraries=()), error=error) if error else None

    def _record(self, planned: Sequence[_Planned], module: Module, recorder: BuildRecorder) -> Summary:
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
            executor=self._compiler.kind if self._compiler else unused,
            hosts=len(self._compiler.hosts) if self._compiler else 0,
            chains=[length for info in infos for length in info.chains],
            errors=[FileError(path=str(it.path), message=it.error) for it in planned if it.error],
        )
        inputs = [(str(it.path), it.info.resplits) for it in planned]
        units = self._cache.units
        recorder.record(
            summary, kernels=kernels, artifacts=module.artifacts, compiled=compiled, units=units, inputs=inputs
        )
        return summary


def _assembled(lowered: Lowered, family: Family, backend: Backend, most: int) -> Plan:
    """The plan, with its weights packed unless its constants take over `most` bytes."""
    graph, steps = lowered
    if family.packer and 0 < packing.constant_bytes(x for step in steps for x in step.binding.buffers) <= most:
        steps = packing.packed(steps, partial(resolve_name(family.packer), backend))
    return assemble.assemble(graph, steps, family.flat_plans)


def _recompile(*arguments: Any) -> Mapping[str, Artifact]:
    return compiling.recompile(*arguments)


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


def _lowered_again(it: Input, info: PlanInfo, options: Options, outcomes: Mapping[str, Outcome]) -> Lowered:
    """The graph and steps behind a plan that was not made here, from its file and the outcomes that it rests on."""
    options = replace(options, read_only=True)
    with open_cache(options) as cache:
        cache.outcomes |= outcomes
        loop.build_kernels([it], preparer := preparing.Preparer(options, cache), cache, compiler=None)
    graph = preparer.graphs[it]
    if graph.source.graph is None or {step.kernel.name for step in graph.steps} != set(info.kernels):
        raise InputError(f"{it.given} has changed since it was built")
    return Lowered(graph.source.graph, graph.steps)
