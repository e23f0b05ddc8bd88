"""Prepares inputs: read, run the passes, lower. It asks no cache or compiler, so any process can do it."""

import json
import logging
import os
import pickle
import re
import threading
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from kernelyard.backends.api import Failure, Library, Split, Unit, find_family
from kernelyard.backends.base.errors import UsageError
from kernelyard.backends.costs import Machine
from kernelyard.backends.ir import pickling
from kernelyard.backends.ir.control import control_needs
from kernelyard.backends.ir.graph import Graph, Node
from kernelyard.backends.loops.packed import PackedKernel
from kernelyard.backends.plan.assemble import Step, assemble
from kernelyard.cache.snapshots import Snapshots
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.build.outcome_cache import units_of
from kernelyard.orchestrator.build.plan_cache import plan_entry
from kernelyard.orchestrator.build.prepared import (
    Divided,
    File,
    JobResult,
    LoweredGraph,
    Prepared,
    Section,
    Settings,
    Wave,
    summarise,
)
from kernelyard.orchestrator.build.resplit import foresee, lower_graph, resplit
from kernelyard.orchestrator.config.options import Options
from kernelyard.orchestrator.frontends.common.source import Source
from kernelyard.orchestrator.frontends.files import read_input
from kernelyard.orchestrator.frontends.graph import drawing, write
from kernelyard.orchestrator.frontends.inputs import Input
from kernelyard.orchestrator.passes.chains import ChainDecision, ChainSplitter
from kernelyard.orchestrator.passes.cluster import OpFilter
from kernelyard.orchestrator.passes.cost_split import cost_split, split_nodes
from kernelyard.orchestrator.passes.fuse import LastPass, Observer, fuse
from kernelyard.orchestrator.passes.sections import SECTION_OPS
from kernelyard.orchestrator.passes.strips import Strips
from kernelyard.orchestrator.telemetry.summary import Resplit

# Roughly the seconds that an op takes to lower, and to find its kernel first. A model's layers repeat, which helps.
_LOWERING, _SPLITTING = 5e-5, 1e-4


class Draft(NamedTuple):
    """An input after all but the last pass. What is left can be done for each node apart."""

    source: Source
    uncut: Collection[Node]
    """The nodes that are yet to be split into kernels."""
    chains: list[ChainDecision]

    @property
    def nodes(self) -> Sequence[Node]:
        return self.source.graph.nodes if self.source.graph else ()

    def seconds(self, nodes: Sequence[Node] | None = None) -> float:
        """Roughly what is left to do for these of its nodes, or for all."""
        return sum(len(it.ops) * (_LOWERING + _SPLITTING * (it in self.uncut)) for it in nodes or self.nodes)


class Head(NamedTuple):
    """What stays of an input whose sections are sent away."""

    source: Source
    sent: list[pickling.Sent]


class Stages:
    """The stages of preparing an input, in whichever process it is."""

    def __init__(self, settings: Settings) -> None:
        self._options, self._backend, self._limits = settings

    def read(self, it: Input, snapshots: Snapshots | None = None, number: int = 0) -> Draft | None:
        """None for an optional file that proves to be no input. `number` heads its dumps' names."""
        uncut: set[Node] = set()

        def postpone(graph: Graph, machine: Machine, whole: Collection[Node]) -> Graph:
            uncut.update(node for node in graph.nodes if node not in whole)
            return replace(graph, fused=True)

        if (source := read_input(it, snapshots)) is None:
            return None
        source, chains = run_passes(source, self._options, number, cost_split if self._options.dump else postpone)
        return Draft(source, uncut, chains)

    def lower(self, draft: Draft) -> LoweredGraph:
        """The rest of preparing, in this process."""
        source, options = draft.source, self._options
        if source.graph and draft.uncut:
            machine, whole = find_family(options.target, options.generator).machine, set(draft.nodes) - set(draft.uncut)
            source = replace(source, graph=cost_split(source.graph, machine, whole))
        return lower_graph(source, self._backend, options.strict)

    def divide(self, draft: Draft) -> tuple[Head, list[Section]]:
        """The rest of preparing, as sections for any processes to lower. `join` then gives what `lower` would."""
        groups: list[list[Node]] = []
        room = 0
        for node in draft.nodes:
            if len(node.ops) > room:
                groups.append([])
                room = SECTION_OPS
            groups[-1].append(node)
            room -= len(node.ops)
        assigned = list(draft.source.graph.updates if draft.source.graph else ())
        head, sections = Head(draft.source, []), []
        for nodes in groups:
            data, sent = pickling.send(
                (draft.source.path, nodes, [it for it in nodes if it not in draft.uncut], assigned)
            )
            head.sent.append(sent)
            sections.append(Section(data, draft.seconds(nodes)))
        return head, sections

    def join(self, head: Head, replies: Sequence[bytes]) -> LoweredGraph:
        """An input from its lowered sections, in order."""
        nodes, steps, resplits, error = list[Node](), list[Step](), list[Resplit](), head.source.error
        for reply, sent in zip(replies, head.sent, strict=True):
            its_nodes, its_steps, its_resplits, its_error = pickling.take_back(reply, sent)
            nodes += its_nodes
            if not error:
                steps += its_steps
                resplits += its_resplits
                error = its_error
        source = replace(head.source, graph=head.source.graph and replace(head.source.graph, nodes=tuple(nodes)))
        return LoweredGraph(source, self._backend, self._options.strict, () if error else steps, error, resplits)

    def foresee(self, steps: Sequence[Step], misses: Collection[str]) -> tuple[dict[Unit, Split], list[Step]]:
        """The splits that the backend will ask for, and their pieces."""
        return foresee(steps, misses, self._backend, self._limits)

    def resplit(self, graph: LoweredGraph, failures: Mapping[str, Failure]) -> LoweredGraph:
        """The graph after one round of failures."""
        return resplit(graph, failures)

    def run_job(self, calls: Sequence[tuple[str, tuple[Any, ...]]], remote: bool) -> JobResult:
        """Each call names a method of `PrepareJob`."""
        return PrepareJob(Settings(self._options, self._backend, self._limits)).run(calls, remote)


class PrepareJob:
    """Makes some calls for the driver, and packs their kernels. `failures` are all that the build has met."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._stages, self._steps = settings, Stages(settings), list[Step]()
        self._family = find_family(settings.options.target, settings.options.generator)

    def run(self, calls: Sequence[tuple[str, tuple[Any, ...]]], remote: bool) -> JobResult:
        """Each call names a method below. In another process than the driver's, the log goes into the result."""
        start = time.monotonic()
        with _logged(remote) as log:
            values = [getattr(self, method)(*arguments) for method, arguments in calls]
        names = [step.kernel.name for step in self._steps]
        splits, pieces = self._stages.foresee(self._steps, set(names))
        foreseen = {unit.name: split for unit, split in splits.items()}
        wave = Wave(names, self._packed(self._steps), [], foreseen, self._packed(pieces))
        return JobResult(values, wave, log, f"{os.getpid()}/{threading.get_ident()}", start, time.monotonic())

    def file(self, file: File, failures: Mapping[str, Failure]) -> Prepared | Divided | File | None:
        """A file that cannot be read is given back. Only the driver has its own ops, and can say what is wrong."""
        try:
            draft = self._stages.read(Input(Path(file.path), file.data, file.optional))
        except UsageError:
            return file
        if draft is None or draft.source.error:
            return draft and file
        if sum(len(node.ops) for node in draft.nodes) > 2 * SECTION_OPS and len(draft.nodes) > 1:
            head, sections = self._stages.divide(draft)
            return Divided(pickle.dumps(head), sections)
        graph = _resplit(self._stages.lower(draft), failures)
        self._steps += graph.steps
        return self._planned(graph)

    def section(self, data: bytes) -> bytes:
        """The reply that `join` takes."""
        (path, nodes, whole, assigned), received = pickling.receive(data)
        nodes = tuple(split_nodes(nodes, self._family.machine, set(whole), set(assigned)))
        graph = self._stages.lower(Draft(Source(path, Graph((), nodes, (), {})), (), []))
        kernels = {step.kernel.name: step.kernel for step in graph.steps}
        steps = [replace(step, kernel=kernels[step.kernel.name]) for step in graph.steps]
        self._steps += steps
        return pickling.send_back((nodes, steps, graph.resplits, graph.error), received)

    def joined(self, head: bytes, replies: Sequence[bytes], failures: Mapping[str, Failure]) -> Prepared:
        """A file that was `Divided`."""
        graph = _resplit(self._stages.join(pickle.loads(head), replies), failures)
        self._steps += graph.steps if graph.earlier else ()
        return self._planned(graph)

    def _planned(self, graph: LoweredGraph) -> Prepared:
        prepared = summarise(graph)
        if graph.error or not graph.source.graph:
            return prepared
        plan = assemble(graph.source.graph, graph.steps, self._family.flat_plans)
        return prepared._replace(entry=plan_entry(plan, prepared.info))

    def _packed(self, steps: Sequence[Step]) -> dict[str, Unit]:
        backend = self._settings.backend
        return {
            name: unit if isinstance(unit, Library) else PackedKernel(unit, backend.estimate(unit))
            for name, unit in units_of(steps, backend).items()
        }


def _resplit(graph: LoweredGraph, failures: Mapping[str, Failure]) -> LoweredGraph:
    """The rounds of the build so far, again."""
    while (smaller := resplit(graph, failures)) is not graph:
        graph = smaller
    return graph


@contextmanager
def _logged(kept: bool) -> Iterator[list[tuple[str, int, str]]]:
    """The block's log lines, if they are `kept` from this process's own log."""
    lines: list[tuple[str, int, str]] = []

    class Keeper(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            lines.append((record.name, record.levelno, record.getMessage()))

    logger = logging.getLogger("kernelyard")
    handlers, level, propagate = logger.handlers, logger.level, logger.propagate
    if kept:
        logger.handlers, logger.propagate = [Keeper()], False
        logger.setLevel(logging.DEBUG)
    try:
        yield lines
    finally:
        if kept:
            logger.handlers, logger.propagate = handlers, propagate
            logger.setLevel(level)


def run_passes(
    source: Source, options: Options, number: int = 0, last: LastPass = cost_split
) -> tuple[Source, list[ChainDecision]]:
    """The source with its fused nodes decided, and what became of its chains. `number` heads its dumps' names."""
    if not source.graph:
        return source, []
    ops = OpFilter(options.op_level, options.enable_ops_only, options.enable_ops, options.disable_ops)
    family = find_family(options.target, options.generator)
    if not family.control and (needs := control_needs(source.graph)):
        error = f"the target {options.target} cannot yet run what data decides ({needs}); build it for a cpu target"
        return replace(source, graph=None, error=error), []
    machine = family.machine
    observe = _dumper(options.dump, number, source.path) if options.dump else lambda *_: None
    splitter = ChainSplitter(options.devices, Strips() if machine.strips and not source.graph.fused else None)
    graph = fuse(source.graph, machine, ops, options.cost_split, observe, splitter, last)
    lengths = tuple(len(decision.chain) for decision in splitter.decisions if decision.on_devices)
    return replace(source, graph=graph, chains=source.chains + lengths), splitter.decisions


def _dumper(folder: Path, number: int, path: Path) -> Observer:
    stem, passes = re.sub(r"[^\w-]", "_", path.stem, flags=re.ASCII)[:100], count()

    def dump(name: str, graph: Graph) -> None:
        start = f"{number:04}-{stem}.{next(passes)}-{name}"
        texts = {"txt": drawing.as_text(graph), "dot": drawing.as_dot(graph)}
        texts["json"] = json.dumps(write.write(graph), indent=1)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for suffix, text in texts.items():
                (folder / f"{start}.{suffix}").write_text(text, encoding="utf-8")
        except OSError as error:
            raise UsageError(f"cannot dump to {folder}: {error.strerror}") from None

    return dump
