"""What a build would find in the cache, and why. Nothing is compiled, stored or counted."""

from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from textwrap import indent

from kernelyard.backends.api import Artifact, Backend, Exhausted, Labels, Library, Outcome, Rejected, Split
from kernelyard.backends.base.errors import InputError, UsageError
from kernelyard.backends.plan.assemble import Step
from kernelyard.orchestrator.build.loop import build_kernels
from kernelyard.orchestrator.build.outcome_cache import OutcomeCache, open_cache
from kernelyard.orchestrator.build.prepared import LoweredGraph
from kernelyard.orchestrator.build.preparer import Preparer
from kernelyard.orchestrator.config.options import Options
from kernelyard.orchestrator.diagnostics.chains import ChainFinding, chain_finding, chain_lines
from kernelyard.orchestrator.frontends.files import read_sources
from kernelyard.orchestrator.frontends.inputs import Input
from kernelyard.orchestrator.jit.cache import JitCache
from kernelyard.orchestrator.jit.detect import is_recording
from kernelyard.orchestrator.jit.prebuild import groups_to_build, only_for
from kernelyard.orchestrator.jit.recording import Group
from kernelyard.orchestrator.telemetry.summary import FileError

_FAILURES: dict[type, str] = {
    Split: "the backend asked for a split",
    Rejected: "the compiler rejected it",
    Exhausted: "the compiler ran out",
}


@dataclass(frozen=True)
class Finding:
    """One kernel of an input. If it is remembered to have failed, `pieces` names the kernels that take its place."""

    path: str
    node: str
    kernel: str
    ops: list[str]
    hit: bool
    reason: str
    failure: str | None = None
    pieces: list[str] = field(default_factory=list)
    source: str = ""


@dataclass(frozen=True)
class Explanation:
    """The parts of the key, each kernel in the order of its input, why any library misses, and the chains."""

    key: dict[str, str]
    kernels: list[Finding]
    libraries: dict[str, str]
    errors: list[FileError]
    chains: list[ChainFinding]


def explain_paths(paths: Iterable[Path], options: Options) -> Explanation:
    """For models, or for recordings."""
    paths = list(paths)
    if not any(recorded := list(map(is_recording, paths))):
        return _explain_models(paths, options)
    if not all(recorded):
        raise UsageError("a recording has another key than a model, so explain them one at a time")
    explanation = Explanation({}, [], {}, [], [])
    for path in paths:
        try:
            for setup, group in groups_to_build(path, options.target):
                with JitCache(setup, replace(options, read_only=True, trace=None)) as cache:
                    explanation.kernels.extend(_recorded_findings(path, group, cache))
                explanation.key.update({} if explanation.key else cache.labels)
        except InputError as error:
            explanation.errors.append(FileError(path=str(path), message=str(error)))
    return explanation


def _recorded_findings(path: Path, group: Group, cache: JitCache) -> Iterator[Finding]:
    cache.obtain(list(group.kernels.values()), compiler=None)
    reasons = _reasons(cache, group.kernels.keys())
    for name, kernel in group.kernels.items():
        reason = reasons[name] if kernel.is_portable or cache.setup.target == group.target else only_for(group)
        failure, hit = _failure(cache.outcomes.get(name)), name in cache.outcomes
        yield Finding(str(path), kernel.form["name"], name, [], hit, reason, failure, [], kernel.source)


def _explain_models(paths: Iterable[Path], options: Options) -> Explanation:
    """Run the build loop with no compiler, and so as far as the cache remembers."""
    with open_cache(replace(options, read_only=True)) as cache:
        inputs, preparer = [Input(source) for source in read_sources(paths)], Preparer(options, cache)
        build_kernels(inputs, preparer, cache, compiler=None)
        graphs = [preparer.graphs[it] for it in inputs]
        reasons = _reasons(cache, cache.units.keys())
    kernels = [finding for graph in graphs for finding in _findings(graph, cache.outcomes, reasons)]
    missed = sorted(name for name, it in cache.units.items() if isinstance(it, Library) and name not in cache.outcomes)
    errors = [FileError(path=str(graph.source.path), message=graph.error) for graph in graphs if graph.error]
    chains = [
        chain_finding(str(preparer.graphs[it].source.path), verdict)
        for it, verdicts in preparer.chains.items()
        for verdict in verdicts
    ]
    return Explanation(dict(cache.labels), kernels, {name: reasons[name] for name in missed}, errors, chains)


def _findings(graph: LoweredGraph, known: Mapping[str, Outcome], reasons: Mapping[str, str]) -> Iterator[Finding]:
    """The kernels that failed, in the order in which they did, and then the others."""
    steps = {step.kernel.name: step for steps in (graph.steps, *reversed(graph.earlier)) for step in steps}
    pieces: dict[str, list[str]] = {}
    for it in graph.resplits:
        pieces.setdefault(it.kernel, [kernel for _, kernel in it.pieces])
    for name in dict.fromkeys([*pieces, *steps]):
        if step := steps.get(name):
            yield Finding(
                str(graph.source.path),
                step.node.name,
                name,
                [op.name for op in step.node.ops],
                name in known,
                reasons[name],
                _failure(known.get(name)),
                pieces.get(name, []),
                _source(graph.backend, step),
            )


def _reasons(cache: OutcomeCache | JitCache, names: Set[str]) -> dict[str, str]:
    others: dict[str, list[Labels]] = {}
    for key in cache.tiers.keys_named(names - cache.outcomes.keys()):
        others.setdefault(key.name, []).append(key.labels)
    return {
        name: f"in the {'shared' if cache.key(name) in cache.tiers.fetched else 'local'} cache"
        if name in cache.outcomes
        else _why_missed(cache.labels, others.get(name, []))
        for name in names
    }


def _why_missed(labels: Labels, others: list[Labels]) -> str:
    if not others:
        return "never built here, or since evicted, damaged or not signed"
    nearest = min((_differences(dict(labels), dict(other)) for other in others), key=lambda found: (len(found), found))
    return "; ".join(nearest) or "its entry is a failure that these options try again, or has lost its object"


def _differences(now: dict[str, str], then: dict[str, str]) -> list[str]:
    parts = [part for part in now | then if now.get(part) != then.get(part)]
    return [f"{part}: {now.get(part, 'unset')}, was {then.get(part, 'unset')}" for part in parts]


def _failure(outcome: Outcome | None) -> str | None:
    if outcome is None or isinstance(outcome, Artifact):
        return None
    return f"{_FAILURES[type(outcome)]}: {outcome.message}"


def _source(backend: Backend, step: Step) -> str:
    try:
        return backend.source(step.kernel)
    except Exception as error:
        return f"(the generator raised {error!r})"


def explanation_lines(explanation: Explanation, with_source: bool) -> Iterator[str]:
    """The key, then each input's chains and kernels. A kernel's source is shown only where it first comes up."""
    yield from (f"{part}: {value}" for part, value in explanation.key.items())
    yield from (f"library {name}: miss: {reason}" for name, reason in explanation.libraries.items())
    shown: set[str] = set()
    chains = {path: list(its) for path, its in groupby(explanation.chains, key=lambda chain: chain.path)}
    for path, findings in groupby(explanation.kernels, key=lambda finding: finding.path):
        yield f"\n{path}"
        yield from (f"  {line}" for chain in chains.pop(path, ()) for line in chain_lines(chain))
        for finding in findings:
            yield f"  {finding.kernel}" + (f" (node {finding.node!r}, {len(finding.ops)} op(s))" if finding.ops else "")
            yield from (
                indent(line, " " * 4) for line in _details(finding, with_source and finding.kernel not in shown)
            )
            shown.add(finding.kernel)


def _details(finding: Finding, with_source: bool) -> Iterator[str]:
    yield f"{'hit' if finding.hit else 'miss'}: {finding.reason}"
    if finding.failure:
        yield finding.failure
    elif not finding.source:
        yield "the backend will ask for a split"
    if finding.pieces:
        yield ("split into: " if len(finding.ops) > 1 else "in its plainest form: ") + ", ".join(finding.pieces)
    if with_source and finding.source:
        yield indent(finding.source.rstrip(), "| ", lambda line: True)
