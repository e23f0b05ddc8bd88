"""The cold half of a build: runs the loop on the inputs that have no cached plan, and makes and stores their plans."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from kernelyard.backends.api import Backend, Family, Outcome
from kernelyard.backends.base.collector import collector_paused
from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.plan import packing
from kernelyard.backends.plan.assemble import Step, assemble
from kernelyard.backends.plan.instructions import Plan
from kernelyard.cache.entry import Entry
from kernelyard.cache.snapshots import Snapshot, Snapshots
from kernelyard.lazy import resolve_name
from kernelyard.orchestrator.build.compiler import Compiler, recompile
from kernelyard.orchestrator.build.loop import build_kernels
from kernelyard.orchestrator.build.outcome_cache import OutcomeCache, open_cache
from kernelyard.orchestrator.build.plan_cache import (
    ConstantPlaces,
    PlanCache,
    PlanInfo,
    Planned,
    decode_plan,
    plan_entry,
)
from kernelyard.orchestrator.build.prepared import LoweredGraph, Prepared, summarise
from kernelyard.orchestrator.build.preparer import Preparer
from kernelyard.orchestrator.config.options import Options
from kernelyard.orchestrator.frontends.inputs import Input
from kernelyard.orchestrator.runtime.program import Lowered

# Constants get a file of their own once so many bytes of them, and such a share, are not in the model's files.
_LEAST_PACKED, _PACKED_SHARE = 2**19, 16


class Planner:
    """Takes inputs to plans. Its `compiler` is for the caller to stop."""

    recompile = staticmethod(recompile)

    def __init__(self, options: Options, cache: OutcomeCache, snapshots: Snapshots, plans: PlanCache) -> None:
        self._options, self._cache, self._snapshots, self._plans = options, cache, snapshots, plans
        self.compiler = Compiler(cache, options)
        self._preparer = Preparer(options, cache, self.compiler, snapshots)
        self._stored: dict[Input, Prepared] = {}
        self._ahead: dict[Input, tuple[Sequence[Step], tuple[Plan, Entry | None]]] = {}
        # The models whose files a new plan's packed weights have taken the place of.
        self._replaced: set[Input] = set()

    def run_loop(self, inputs: Sequence[Input]) -> dict[Input, Planned]:
        """Prepare these inputs, and build their kernels."""
        options, preparer = self._options, self._preparer
        with self.compiler.meanwhile(self._plan_ahead):
            compiler = None if options.fail_on_miss or options.toolchain else self.compiler
            build_kernels(inputs, preparer, self._cache, compiler)
        with collector_paused():
            here = {it: self._from_graph(graph) for it, graph in preparer.graphs.items()}
            return here | {it: self._from_worker(it, prepared) for it, prepared in preparer.planned.items()}

    def finish(self, planned: Mapping[Input, Planned]) -> dict[Input, Planned]:
        """Those that were read here, with their plans. Any plan that is not to be cached waits until it is used."""
        self._store_workers_plans()
        finished, entries = dict[Input, Planned](), dict[Input, Entry | None]()
        for key, it in planned.items():
            if not it.lowered or it.companions is None:
                continue
            if self._plans.takes(key, it.info):
                plan, entries[key] = self._with_entry(key, it.lowered(), it.info, it.companions)
                # Such a graph would keep a whole copy of the model's files in memory, beside the packed weights.
                lowered = self._from_file(key, it.info) if key in self._replaced else it.lowered
                finished[key] = it._replace(plan=plan, lowered=lowered)
            else:
                make = self._assembler(it.lowered(), self._plans.most_packed(key, it.info))
                finished[key] = it._replace(plan=partial(lambda strided: packing.with_dense_constants(strided()), make))
        if entries:
            self._plans.store(entries)
        return finished

    @staticmethod
    def lowered_again(it: Input, info: PlanInfo, options: Options, outcomes: Mapping[str, Outcome]) -> Lowered:
        """The graph and steps behind a plan that was not made here, from its file and the outcomes that it rests on."""
        options = replace(options, read_only=True)
        with open_cache(options) as cache:
            cache.outcomes |= outcomes
            build_kernels([it], preparer := Preparer(options, cache), cache, compiler=None)
        graph = preparer.graphs[it]
        if graph.source.graph is None or {step.kernel.name for step in graph.steps} != set(info.kernels):
            raise InputError(f"{it.given} has changed since it was built")
        return Lowered(graph.source.graph, graph.steps)

    def _from_file(self, it: Input, info: PlanInfo) -> Callable[[], Lowered]:
        return partial(self.lowered_again, it, info, self._options, self._cache.outcomes)

    def _assembler(self, lowered: Lowered, most: int) -> Callable[[], Plan]:
        return partial(_assembled, lowered, self._cache.family, self._cache.backend, most)

    def _with_entry(
        self, it: Input, lowered: Lowered, info: PlanInfo, companions: Sequence[Path]
    ) -> tuple[Plan, Entry | None]:
        """The plan of some steps, and its entry for the cache. They are made only once."""
        if it not in self._ahead or self._ahead[it][0] is not lowered.steps:
            plan = self._assembler(lowered, self._plans.most_packed(it, info))()
            self._ahead[it] = lowered.steps, self._entry(it, plan, info, companions)
        return self._ahead[it][1]

    def _entry(self, it: Input, plan: Plan, info: PlanInfo, companions: Sequence[Path]) -> tuple[Plan, Entry | None]:
        """For a plan that was made here, from the input and these other files: the plan to run, and its entry."""
        path, most, take = self._plans.path(it), self._plans.most, self._snapshots.take
        if not all(file.is_relative_to(path.parent) for file in companions):
            return packing.with_dense_constants(plan), None
        digests = [(str(file.relative_to(path.parent)), take(file).digest) for file in companions]
        sources = [path, *companions] if it.data is None else []
        files = [take(file).data for file in sources]
        if packed := self._packed(plan, files, sources):
            self._replaced.update([it] if sources else ())
            plan = packing.with_constants_in(plan, packed.data)
            return plan, plan_entry(plan, info, digests, [packed.data], most, packed.digest)
        plan = packing.with_dense_constants(plan)
        return plan, plan_entry(plan, info, digests, files, most)

    def _packed(self, plan: Plan, files: Sequence[Array], sources: Sequence[Path]) -> Snapshot | None:
        """All of the plan's constants, as a file that takes the place of the model's own."""
        places, total = ConstantPlaces(files), packing.constant_bytes(plan.constants)
        made = packing.constant_bytes(x for x in plan.constants if x.value is not None and not places.find(x.value))
        if made < max(_LEAST_PACKED, min(total // _PACKED_SHARE, self._plans.most)) or total > self._snapshots.room:
            return None
        return self._snapshots.keep(packing.constants_file(plan), sources)

    def _plan_ahead(self) -> None:
        """While compilers run, make the plans that will stand unless a kernel fails."""
        self._store_workers_plans()
        for it, graph in self._preparer.graphs.items():
            if it not in self._ahead and not graph.error and (source := graph.source).graph:
                # A fault comes up again when the plan is needed.
                with collector_paused(), suppress(Exception):
                    info = summarise(graph).info
                    if self._plans.takes(it, info) and not self._cache.failures(info.kernels):
                        self._with_entry(it, Lowered(source.graph, graph.steps), info, source.companions)

    def _store_workers_plans(self) -> None:
        """It need not wait for their kernels, since a plan is served only while those are cached."""
        made = self._preparer.planned
        if new := {it: prepared for it, prepared in made.items() if self._stored.get(it) is not prepared}:
            self._stored |= new
            with collector_paused():
                self._plans.store(
                    {it: prepared.entry for it, prepared in new.items() if self._plans.takes(it, prepared.info)}
                )

    def _from_graph(self, graph: LoweredGraph) -> Planned:
        source, prepared = graph.source, summarise(graph)
        if (failed := self._failed(source.path, prepared)) or not source.graph:
            return failed or Planned(source.path, prepared.info)
        lowered = Lowered(source.graph, graph.steps)
        return Planned(source.path, prepared.info, None, lambda: lowered, companions=source.companions)

    def _from_worker(self, it: Input, prepared: Prepared) -> Planned:
        path = it.given
        assert isinstance(path, Path)
        if (failed := self._failed(path, prepared)) or not prepared.entry:
            return failed or Planned(path, prepared.info)
        lowered = self._from_file(it, prepared.info)
        return Planned(path, prepared.info, partial(decode_plan, path, prepared.entry), lowered)

    def _failed(self, path: Path, prepared: Prepared) -> Planned | None:
        error, outcomes = prepared.error, self._cache.outcomes
        if not error and (name := next((name for name in prepared.needs if name not in outcomes), None)):
            error = (
                f"{name} (of node {prepared.needs[name]!r}) is not in the cache, and compiling is off; "
                "`kernelyard explain` says why it misses"
            )
        return Planned(path, prepared.info._replace(kernels=(), libraries=()), error=error) if error else None


def _assembled(lowered: Lowered, family: Family, backend: Backend, most: int) -> Plan:
    """The plan, with its weights packed unless its constants take over `most` bytes."""
    graph, steps = lowered
    if family.packer and 0 < packing.constant_bytes(x for step in steps for x in step.binding.buffers) <= most:
        steps = packing.packed(steps, partial(resolve_name(family.packer), backend))
    return assemble(graph, steps, family.flat_plans)
