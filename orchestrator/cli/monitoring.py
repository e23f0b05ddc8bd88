"""The commands that show what builds did, and whether they can work. Each imports its own code, to spare `build`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer

from kernelyard.backends.errors import UsageError
from kernelyard.orchestrator.cli.flags import Json, with_options
from kernelyard.orchestrator.cli.terminal import printable, say
from kernelyard.orchestrator.config import Options

Since = Annotated[
    str | None,
    typer.Option(metavar="WHEN", help="Only the builds since then: a duration such as 2h or 7d, or an ISO date."),
]


@with_options()
def stats(
    options: Options,
    since: Since = None,
    zero: Annotated[bool, typer.Option("--zero", help="Show the figures, then start them again from nothing.")] = False,
    as_json: Json = False,
    prometheus: Annotated[bool, typer.Option("--prometheus", help="Print metrics in Prometheus's format.")] = False,
) -> None:
    """Show what the cache holds, and how well it has served."""
    from kernelyard.orchestrator.report.figures import stats_lines
    from kernelyard.orchestrator.report.statistics import stats_for

    if prometheus and as_json:
        raise UsageError("choose one of --json and --prometheus")
    if prometheus and since is not None:
        raise UsageError("--prometheus does not go with --since, as its counters must never fall; use increase() there")
    figures = stats_for(options, since, zero)
    if prometheus:
        print(figures.prometheus(), end="")
    else:
        print(json.dumps(asdict(figures)) if as_json else printable("\n".join(stats_lines(figures))))
    if zero:
        say("the statistics are now zero")


COMMANDS = (stats,)
