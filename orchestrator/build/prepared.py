"""What goes to a job that prepares inputs, and what comes back. It imports no front end, so the driver need not."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any

from kernelyard.backends.api import Backend, Split, Unit
from kernelyard.backends.base.process import Limits
from kernelyard.backends.ir.control import kernel_nodes
from kernelyard.backends.plan.assemble import Step
from kernelyard.cache.entry import Entry
from kernelyard.lazy import NamedTuple, dataclass
from kernelyard.orchestrator.build.plan_cache import PlanInfo
from kernelyard.orchestrator.config.options import Options
from kernelyard.orchestrator.frontends.common.source import Source
from kernelyard.orchestrator.telemetry.summary import Resplit


class Settings(NamedTuple):
    """All that decides how an input is prepared."""

    options: Options
    backend: Backend
    limits: Limits


class File(NamedTuple):
    """A description or a graph file, for a worker that cannot see the driver's disk."""

    path: str
    data: bytes
    optional: bool


class Section(NamedTuple):
    """Some of an input's nodes, pickled without their weights, and roughly the seconds that they take to lower."""

    data: bytes
    seconds: float


class Divided(NamedTuple):
    """A large file that a worker has read. Once its sections are lowered, any worker can join them to its `head`."""

    head: bytes
    sections: list[Section]


@dataclass(frozen=True)
class LoweredGraph:
    """An input's steps in topological order, or its error. Only the outcomes decide it, not when they came."""

    source: Source
    backend: Backend
    strict: bool
    steps: Sequence[Step] = ()
    error: str | None = None
    resplits: Sequence[Resplit] = ()
    """Each failure of a node's kernel, in order, and what came of it."""
    earlier: Sequence[Sequence[Step]] = ()
    """The steps that it had in each round in which one of them failed."""


class Prepared(NamedTuple):
    """An input's kernels, or its error."""

    info: PlanInfo
    needs: Mapping[str, str]
    """For the name of each kernel and library, in order, the first node that needs it."""
    error: str | None = None
    entry: Entry | None = None
    """Its plan as the cache keeps it, if a worker made that."""


def summarise(graph: LoweredGraph) -> Prepared:
    """All that the driver needs to know of a graph, but for its plan."""
    source, needs, kernels = graph.source, dict[str, str](), set[str]()
    for step in graph.steps:
        if step.kernel.name not in kernels:
            kernels.add(step.kernel.name)
            for name in (step.kernel.name, *(it.name for it in graph.backend.libraries(step.kernel))):
                needs.setdefault(name, step.node.name)
    earlier = [sorted({step.kernel.name for step in steps}) for steps in graph.earlier]
    nodes, libraries = (
        len(list(kernel_nodes(source.graph.nodes))) if source.graph else 0,
        sorted(needs.keys() - kernels),
    )
    info = PlanInfo(nodes, source.chains, sorted(kernels), libraries, earlier, graph.resplits)
    return Prepared(info, needs, graph.error)


@dataclass
class Wave:
    """The kernels of some inputs or sections, which are looked up and compiled together."""

    names: list[str] = field(default_factory=list)
    """One for each node."""
    units: dict[str, Unit] = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    """Of the nodes that the driver lowered itself."""
    splits: dict[str, Split] = field(default_factory=dict)
    """What the backend will answer for some of the others."""
    pieces: dict[str, Unit] = field(default_factory=dict)
    """What those splits lead to."""

    def add(self, other: Wave) -> None:
        self.names += other.names
        self.units |= other.units
        self.steps += other.steps
        self.splits |= other.splits
        self.pieces |= other.pieces


class JobResult(NamedTuple):
    """A result for each of a job's calls, their kernels, its log, and who ran it when, by that machine's clock."""

    values: Sequence[Any]
    wave: Wave
    log: Sequence[tuple[str, int, str]]
    worker: str
    start: float
    end: float
