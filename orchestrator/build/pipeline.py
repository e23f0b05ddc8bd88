"""One build from end to end: read, drive, load, count."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from kernelyard.backends import registry
from kernelyard.backends.base import Artifact, Backend, Linker, Split
from kernelyard.backends.errors import LoadError
from kernelyard.backends.process import Limits
from kernelyard.cache import Cache
from kernelyard.orchestrator.build.compiler import Compiler
from kernelyard.orchestrator.build.driver import Ledger, Progress, drive
from kernelyard.orchestrator.build.memo import Memo
from kernelyard.orchestrator.build.plan import Plan
from kernelyard.orchestrator.build.result import BuildResult, FileError, Summary
from kernelyard.orchestrator.config import Options
from kernelyard.orchestrator.importers.files import Source, read_sources
from kernelyard.orchestrator.passes.split import split
from kernelyard.orchestrator.runtime.program import Program


def build_paths(paths: Iterable[Path], options: Options, progress: Progress = lambda done, total: None) -> BuildResult:
    """Build every input that can be built; the others are in the summary's errors."""
    backend = registry.find(options.target, options.generator)
    labels, limits = backend.fingerprint(), Limits(options.timeout, options.compiler_memory)
    sources = list(read_sources(paths))
    plan = Plan(sources, backend, split, options.strict)
    with Cache(options.cache_dir, options.cache_size) as cache:
        memo = Memo(cache, labels, limits)
        with closing(Compiler(backend, labels, limits, options)) as compiler:
            ledger = drive(plan, backend, memo, compiler, progress)
        kernels = {step.kernel.name: step.kernel for steps in plan.steps.values() for step in steps}
        libraries = {library.name for kernel in kernels.values() for library in backend.libraries(kernel)}
        artifacts = {name: it for name in (*libraries, *kernels) if isinstance(it := ledger.outcomes[name], Artifact)}
        link = _load(backend, artifacts, options.threads, memo)
        summary = _summary(sources, plan, ledger, set(kernels), compiler)
        _count(cache, summary, ledger, artifacts)
    programs = [
        Program(source.path, source.graph, plan.steps[number], link) if source.graph and number in plan.steps else None
        for number, source in enumerate(sources)
    ]
    return BuildResult(summary, programs)


def _load(backend: Backend, artifacts: dict[str, Artifact], threads: int, memo: Memo) -> Linker:
    try:
        return backend.load(artifacts, threads)
    except LoadError as error:
        memo.forget(name for name, artifact in artifacts.items() if artifact.code == error.code)
        raise


def _summary(sources: Sequence[Source], plan: Plan, ledger: Ledger, kernels: set[str], compiler: Compiler) -> Summary:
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
        chains=[],
        errors=[
            FileError(path=str(sources[number].path), message=plan.errors[number]) for number in sorted(plan.errors)
        ],
    )


def _count(cache: Cache, summary: Summary, ledger: Ledger, artifacts: dict[str, Artifact]) -> None:
    cache.count(
        hits=summary.hits,
        misses=summary.compiled,
        failed=summary.failed,
        splits=summary.splits,
        seconds_saved=sum(artifact.seconds for name, artifact in artifacts.items() if name not in ledger.fresh),
        seconds_compiling=sum(artifact.seconds for name, artifact in artifacts.items() if name in ledger.fresh),
    )
