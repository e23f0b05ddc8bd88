"""The report: one HTML file that needs no other."""

import base64
import hashlib
import json
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from pydantic import TypeAdapter

from kernelyard.backends.api import find_backend
from kernelyard.backends.base.errors import UsageError
from kernelyard.backends.loops.kernel import Kernel
from kernelyard.orchestrator.telemetry import formatting
from kernelyard.orchestrator.telemetry.profiles import milliseconds
from kernelyard.orchestrator.telemetry.records import MOST_KERNELS, Build, History, Use
from kernelyard.orchestrator.telemetry.statistics import Snapshot, build_stats, read_snapshot, summarise
from kernelyard.orchestrator.telemetry.summary import Resplit

logger = logging.getLogger("kernelyard.report")

_PAGE = Path(__file__).with_name("page")
_MOST_TIMELINES, _MOST_BRANCHES, _MOST_SOURCE = 20, 10_000, 32 << 20
_CAUSES = {
    "split": "the backend asked for a split",
    "rejected": "the compiler rejected it",
    "exhausted": "the compiler ran out",
    "interrupted": "the compiler was interrupted",
    "crashed": "the generator raised",
}
_KERNEL = TypeAdapter(Kernel)
_backend = cache(find_backend)


class Branch(NamedTuple):
    """A kernel in a tree, with its resplit if it failed."""

    depth: int
    kernel: str
    resplit: Resplit | None


class SplitInput(NamedTuple):
    """An input whose kernels failed, as its latest build for a target left it."""

    path: str
    target: str
    splits: int
    branches: list[Branch]


def write_report(directory: Path, file: Path, since: float | None = None) -> None:
    """Write the report on the cache in a directory, perhaps only on the builds since a time."""
    # A lone surrogate stands for a stray byte of a file's name.
    content = _rendered(read_snapshot(directory), since).encode(errors="backslashreplace")
    try:
        file.write_bytes(content)
    except OSError as error:
        raise UsageError(f"cannot write the report to {file}: {error.strerror}; name another file") from None


def _rendered(snapshot: Snapshot, since: float | None) -> str:
    history, stats = snapshot.history, summarise(snapshot, since)
    builds = [build for build in history.builds if build.time >= (since or 0)]
    uses = [use for use in history.uses(since) if use.hits + use.misses]
    listed = sorted(uses, key=lambda use: -use.last_used)[:MOST_KERNELS]
    divided = list(_splits(history, builds))
    # The newest builds, and the last that compiled, which has the timeline that people come for.
    drawn = {id(build) for build in builds[-_MOST_TIMELINES:] + [it for it in builds if it.missed][-1:]}
    data = {
        "builds": [asdict(build_stats(it)) | {"spans": it.spans if id(it) in drawn else None} for it in builds],
        "kernels": list(_kernels(listed, history.uses(with_forms=True))),
    }
    assets = {kind: (_PAGE / f"report.{kind}").read_text(encoding="utf-8") for kind in ("css", "js")}
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_PAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": formatting.duration, "size": formatting.size, "number": "{:,}".format}
    environment.filters |= {
        "milliseconds": milliseconds,
        "moment": lambda it: f"{datetime.fromtimestamp(it):%Y-%m-%d %H:%M}",
    }
    return environment.get_template("report.html").render(
        stats=stats,
        data=data,
        made=f"{datetime.now().astimezone():%Y-%m-%d %H:%M %Z}",
        since=since is not None and f"{datetime.fromtimestamp(since):%Y-%m-%d %H:%M}",
        profiles=[it for it in reversed(history.profiles) if it.time >= (since or 0)],
        last=builds[-1] if builds else None,
        divided=[it for it in divided if it.branches],
        more_divided=sum(not it.branches for it in divided),
        more_kernels=len(uses) - len(listed),
        reasons=formatting.REASONS,
        causes=_CAUSES,
        assets=assets,
        digests={kind: base64.b64encode(hashlib.sha256(it.encode()).digest()).decode() for kind, it in assets.items()},
    )


def _splits(history: History, builds: list[Build]) -> Iterator[SplitInput]:
    """The latest first. Those past the page's limit have no branches."""
    seen: set[tuple[str, str]] = set()
    room = _MOST_BRANCHES
    for build in {(it.target, it.roster): it for it in reversed(builds)}.values():
        for path, resplits in history.roster(build).divided:
            if (path, build.target) not in seen:
                seen.add((path, build.target))
                tree = list(branches(resplits)) if room > 0 else []
                room -= len(tree)
                yield SplitInput(path, build.target, sum(len(it.ops) > 1 for it in resplits), tree)


def _kernels(uses: list[Use], ever: list[Use]) -> Iterator[dict[str, Any]]:
    """A form does not depend on the target, so any build that gave it will do."""
    forms = {use.name: use.form for use in ever if use.form}
    room = _MOST_SOURCE
    for use in uses:
        ops, source = _source(use, forms.get(use.name, "")) if room > 0 else ((), "")
        room -= len(source)
        own = {name: getattr(use, name) for name in ("name", "target", "hits", "misses", "seconds", "reason")}
        yield own | {"used": use.last_used, "ops": ops, "source": source}


def _source(use: Use, form: str) -> tuple[tuple[str, ...], str]:
    """A kernel's ops and source, or nothing unless this release reads the form as the very same kernel."""
    try:
        # Somebody else's kernel, under `kernelyard exec`, is its source already.
        if isinstance(listing := json.loads(form).get("listing"), str):
            return (), listing
        kernel = _KERNEL.validate_json(form)
        if kernel.name == use.name:
            return kernel.ops, _backend(use.target, use.generator).source(kernel)
    # The backend may be a third party's, or gone, and the form may be of another release.
    except Exception:
        logger.debug("no source for %s", use.name, exc_info=True)
    return (), ""


def branches(resplits: Sequence[Resplit]) -> Iterator[Branch]:
    """Every tree, depth first. Like pieces of one node fail alike, so they take their resplits in any order."""
    waiting: dict[tuple[str, ...], deque[int]] = {}
    for number, resplit in enumerate(resplits):
        waiting.setdefault((resplit.node, resplit.kernel), deque()).append(number)
    taken: set[int] = set()
    for number, root in enumerate(resplits):
        stack: list[tuple[int, tuple[str, ...]]] = [] if number in taken else [(0, (root.node, root.kernel))]
        while stack:
            depth, piece = stack.pop()
            if waiting.get(piece):
                taken.add(own := waiting[piece].popleft())
                stack += [(depth + 1, tuple(part)) for part in reversed(resplits[own].pieces)]
                yield Branch(depth, piece[-1], resplits[own])
            else:
                yield Branch(depth, piece[-1], None)
