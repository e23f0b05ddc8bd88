"""The `kernelyard` command."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from pydantic import ByteSize

from kernelyard.orchestrator import api
from kernelyard.orchestrator.build.pipeline import build_paths
from kernelyard.orchestrator.build.result import BuildResult
from kernelyard.orchestrator.cli.terminal import printable, progress_bar, reporting, say
from kernelyard.orchestrator.config import Options, load_options
from kernelyard.orchestrator.runtime.verify import verify as verify_program

app = typer.Typer(
    help="Build the fused kernels of a graph, in parallel and through a cache.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Paths = Annotated[
    list[Path], typer.Argument(metavar="PATH...", readable=False, help="Descriptions, graph files, or folders of them.")
]
Target = Annotated[str | None, typer.Option(help="cpu (this machine), cpu:avx512, cpu:avx2 or cpu:baseline.")]
Generator = Annotated[str | None, typer.Option(help="Which of the target's backends to use.")]
CacheDir = Annotated[Path | None, typer.Option(help="The cache. Default: ~/.cache/kernelyard.")]
CacheSize = Annotated[str | None, typer.Option(metavar="SIZE", help="The cache's limit. Default: 5GiB.")]
Executor = Annotated[str | None, typer.Option(help="auto, local or ray.")]
Jobs = Annotated[int | None, typer.Option(help="Compilers at a time. Default: the usable cores.")]
Timeout = Annotated[float | None, typer.Option(metavar="SECONDS", help="For one compiler run. Default: 300.")]
Strict = Annotated[
    bool | None, typer.Option("--strict", help="Stop if the code generator raises, instead of splitting.")
]
Config = Annotated[Path | None, typer.Option(help="A TOML file of options.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Say why each node is split.")]


def _build(paths: list[Path], flags: dict[str, Any]) -> BuildResult:
    options = load_options(flags["config"], **{name: flags.get(name) for name in Options.model_fields})
    start = time.perf_counter()
    with progress_bar("building") as progress:
        result = build_paths(paths, options, progress)
    summary, seconds = result.summary, time.perf_counter() - start
    for error in summary.errors:
        say(f"error: {error['path']}: {error['message']}")
    say(
        f"built {summary.graphs - len(summary.errors)} of {summary.graphs} graphs in {seconds:.2f} s: "
        f"{summary.unique} kernels, {summary.hits} cached, {summary.compiled} compiled, {summary.splits} splits"
    )
    return result


@app.command()
def build(
    context: typer.Context,
    paths: Paths,
    target: Target = None,
    generator: Generator = None,
    cache_dir: CacheDir = None,
    cache_size: CacheSize = None,
    executor: Executor = None,
    jobs: Jobs = None,
    timeout: Timeout = None,
    strict: Strict = None,
    config: Config = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> None:
    """Build every kernel of the inputs into the cache."""
    with reporting(verbose):
        summary = _build(paths, context.params).summary
    if as_json:
        print(json.dumps(asdict(summary)))
    raise typer.Exit(1 if summary.errors else 0)


@app.command()
def verify(
    context: typer.Context,
    paths: Paths,
    target: Target = None,
    generator: Generator = None,
    cache_dir: CacheDir = None,
    cache_size: CacheSize = None,
    executor: Executor = None,
    jobs: Jobs = None,
    timeout: Timeout = None,
    strict: Strict = None,
    config: Config = None,
    max_elements: Annotated[int, typer.Option(min=0, help="Larger graphs are built but not run.")] = 2**25,
    verbose: Verbose = False,
) -> None:
    """Build, run on random inputs, and compare with the reference evaluator."""
    with reporting(verbose):
        result = _build(paths, context.params)
        programs = [program for program in result.programs if program]
        verdicts = []
        with progress_bar("checking") as progress:
            for program in programs:
                verdicts.append(verify_program(program, max_elements))
                progress(len(verdicts), len(programs))
    for verdict in verdicts:
        if verdict.fault or verdict.skipped:
            print(
                printable(
                    f"{verdict.path}: "
                    + (f"wrong: {verdict.fault}" if verdict.fault else f"not run: {verdict.skipped}")
                )
            )
    wrong, skipped = sum(bool(it.fault) for it in verdicts), sum(bool(it.skipped) for it in verdicts)
    print(f"{len(programs)} built, {len(programs) - skipped} run, {wrong} wrong")
    raise typer.Exit(1 if wrong or result.summary.errors else 0)


@app.command()
def stats(cache_dir: CacheDir = None, config: Config = None, as_json: Json = False) -> None:
    """Show what the cache holds, and how well it has served."""
    with reporting():
        counts = api.stats(cache_dir, config=config)
    rows = {
        "hits": f"{counts.hits:,}",
        "misses": f"{counts.misses:,}",
        "hit rate": f"{counts.hit_rate:.1%}",
        "entries": f"{counts.entries:,}",
        "bytes": f"{counts.bytes:,} ({ByteSize(counts.bytes).human_readable(separator=' ')})",
        "compile time saved": f"{counts.seconds_saved:,.2f} s",
        "compile time spent": f"{counts.seconds_compiling:,.2f} s",
        "failed compiles": f"{counts.failed:,}",
        "splits": f"{counts.splits:,}",
        "damaged entries": f"{counts.damaged:,}",
        "evicted entries": f"{counts.evicted:,}",
    }
    print(json.dumps(asdict(counts)) if as_json else "\n".join(f"{name:20}{value}" for name, value in rows.items()))
