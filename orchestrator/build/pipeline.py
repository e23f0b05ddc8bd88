"""One build from end to end: read, drive, load, record."""

import gc
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager

from kernelyard.backends.base import Artifact, Linker, Split
from kernelyard.backends.errors import LoadError
from kernelyard.orchestrator.build.compiler import Compiler
from kernelyard.orchestrator.build.driver import Ledger, Progress, drive
from kernelyard.orchestrator.build.journal import Journal
from kernelyard.orchestrator.build.plan import Plan
from kernelyard.orchestrator.build.result import BuildResult, FileError, Summary
from kernelyard.orchestrator.build.setting import Setting, open_setting
from kernelyard.orchestrator.build.supply import Supply
from kernelyard.orchestrator.config import Options
from kernelyard.orchestrator.front import Input, fused_sources
from kernelyard.orchestrator.importers.files import Source
from kernelyard.orchestrator.passes.split import split
from kernelyard.orchestrator.runtime.program import Kit, Program

logger = logging.getLogger("kernelyard.build")


def build_paths(paths: Iterable[Input], options: Options, progress: Progress = lambda done, total: None) -> BuildResult:
    """Build every input that can be built; the others are in the summary's errors."""
    started = time.monotonic()
    with open_setting(options) as setting, Journal(setting, options, started) as journal:
        ledger = Ledger(progress, journal.timeline)
        with _collector_paused(), ledger.timeline.phase("read"):
            sources = fused_sources(paths, options)
        compiler = Compiler(setting.backend, setting.memo.labels, setting.memo.limits, options, ledger.timeline)
        with closing(compiler):
            supply = None if options.fail_on_miss or options.toolchain else Supply(setting.memo, compiler, started)
            plan, link = _build_and_load(sources, setting, supply, ledger, options)
        summary = _summary(sources, plan, ledger, compiler)
        kernels = {step.kernel.name for steps in plan.steps.values() for step in steps}
        inputs = [(str(source.path), plan.divisions.get(number, [])) for number, source in enumerate(sources)]
        journal.record(summary, ledger, kernels, artifacts := _artifacts(plan, ledger), inputs)
    kit = Kit(dict(setting.memo.labels), artifacts, tuple(sorted(artifacts.keys() - kernels)), link)
    programs = [
        Program._of(source.path, source.graph, plan.steps[number], kit)
        if source.graph and number in plan.steps
        else None
        for number, source in enumerate(sources)
    ]
    return BuildResult(summary, programs)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Graphs are many small objects that all stay alive. Searching them for garbage takes a quarter of a warm build."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _build_and_load(
    sources: Sequence[Source], setting: Setting, supply: Supply | None, ledger: Ledger, options: Options
) -> tuple[Plan, Linker]:
    """A cached object that is whole but does not load is built again, once."""
    suspects: set[str] = set()
    while True:
        with _collector_paused(), ledger.timeline.phase("lower"):
            plan = Plan(sources, setting.backend, split, options.strict)
        drive(plan, setting.memo, supply, ledger)
        artifacts = _artifacts(plan, ledger)
        try:
            with ledger.timeline.phase("load"):
                return plan, setting.backend.load(artifacts, options.threads)
        except LoadError as error:
            names = {name for name, artifact in artifacts.items() if artifact.code == error.code}
            setting.memo.forget(names)
            if not names or names & (ledger.fresh | suspects):
                raise
            logger.warning("dropping %d cached kernel(s): %s", len(names), error)
            suspects |= names
            ledger.outcomes = {name: outcome for name, outcome in ledger.outcomes.items() if name not in names}


def _artifacts(plan: Plan, ledger: Ledger) -> dict[str, Artifact]:
    names = plan.units(step for steps in plan.steps.values() for step in steps)
    return {name: outcome for name in names if isinstance(outcome := ledger.outcomes[name], Artifact)}


def _summary(sources: Sequence[Source], plan: Plan, ledger: Ledger, compiler: Compiler) -> Summary:
    kernels = {step.kernel.name for steps in plan.steps.values() for step in steps}
    return Summary(
        graphs=len(sources),
        nodes=sum(len(source.graph.nodes) for source in sources if source.graph),
        unique=len(kernels),
        hits=len(kernels - ledger.fresh),
        compiled=len(kernels & ledger.fresh),
        failed=sum(not isinstance(ledger.outcomes[name], Artifact | Split) for name in ledger.fresh),
        splits=plan.splits,
        iterations=ledger.rounds,
        executor=compiler.kind,
        hosts=len(compiler.hosts),
        chains=[length for source in sources for length in source.chains],
        errors=[
            FileError(path=str(sources[number].path), message=plan.errors[number]) for number in sorted(plan.errors)
        ],
    )
