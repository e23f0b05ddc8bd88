"""A build's timeline in Chrome's trace format, which Perfetto opens."""

import json
import os
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeAlias

from kernelyard.backends.api import Artifact, Library
from kernelyard.backends.base.errors import UsageError
from kernelyard.cache.log import get_logger
from kernelyard.cache.tiers import KernelCache
from kernelyard.orchestrator.telemetry.summary import Resplit, Summary
from kernelyard.orchestrator.telemetry.timeline import DRIVER, Timeline

logger = get_logger("kernelyard.report")

Event: TypeAlias = dict[str, Any]

_VERSION = 1
_OPENING = b'{"traceEvents"'


def trace_document(events: list[Event], key: Mapping[str, str], summary: object) -> dict[str, Any]:
    about = {"version": _VERSION, "key": key, "summary": summary}
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}


class Trace:
    """Checks at once that the file can be written, and leaves it as it is until `write`."""

    def __init__(self, path: Path, timeline: Timeline, cache: KernelCache, started: float) -> None:
        self._path, self._timeline, self._cache, self._started = path, timeline, cache, started
        self._summary: Summary | None = None
        self._kernels: Collection[str] = ()
        self._inputs: Sequence[tuple[str, Sequence[Resplit]]] = ()
        self._lanes = {DRIVER: 1}
        with self._writing():
            if not path.exists():
                # It may lie in a folder of inputs, which has yet to be read.
                path.touch()
                path.resolve().unlink()
            elif path.is_dir() or not os.access(path, os.W_OK):
                raise OSError("it is a folder" if path.is_dir() else "it is read-only")

    def conclude(
        self, summary: Summary, kernels: Collection[str], inputs: Sequence[tuple[str, Sequence[Resplit]]]
    ) -> None:
        """Take in what the build came to. The trace of one that stopped early goes without."""
        self._summary, self._kernels, self._inputs = summary, kernels, inputs

    def write(self, key: Mapping[str, str]) -> None:
        """Write all that has happened."""
        summary = asdict(self._summary) if self._summary else None
        events = [
            self._event("build", "build", DRIVER, self._started, time.monotonic(), **summary or {}),
            *(self._event(kind, "phase", DRIVER, start, end) for kind, start, end in self._timeline.phases),
            *self._looked_up(),
            *self._compiled(),
            *self._splits(),
        ]
        events.sort(key=lambda it: (it["ts"], -it.get("dur", 0)))
        document = trace_document([*self._names(), *events], key, summary)
        with self._writing():
            if self._is_an_input() and self._holds_something_else():
                raise OSError("it is one of the inputs")
            if self._summary is None and self._holds_something_else():
                # The inputs are not known yet, and an error here would hide why the build stopped.
                logger.warning("the trace is not written, since %s is no trace and may be an input", self._path)
                return
            self._path.write_text(json.dumps(document) + "\n")

    def _looked_up(self) -> Iterator[Event]:
        """A name is asked for again once it is claimed, so only a change in its answer is an event."""
        answers: dict[str, str] = {}
        for start, end, keys, found in self._cache.lookups:
            kinds = {key.name: entry.kind for key, entry in found.items()}
            tiers = {name: self._cache.tiers[name] for name in kinds}
            yield self._event("lookup", "lookup", DRIVER, start, end, asked=len(keys), **Counter(tiers.values()))
            for name in (key.name for key in keys):
                if answers.get(name) != (answer := "hit" if name in tiers else "miss"):
                    answers[name] = answer
                    details = {"tier": tiers[name], "kind": kinds[name]} if name in tiers else {}
                    yield self._event(name, answer, DRIVER, end, final=name in self._kernels, **details)

    def _compiled(self) -> Iterator[Event]:
        for lane, run in self._timeline.lanes():
            job, units = "prepare" if run.prepared else "compile", run.prepared or len(run.outcomes)
            yield self._event(f"{job} {run.label}", job, lane, run.start, run.end, units=units)
            for unit, outcome in run.outcomes.items():
                if isinstance(outcome, Artifact):
                    kind = "library" if isinstance(unit, Library) else "compiled"
                    final = unit.name in self._kernels
                    yield self._event(unit.name, kind, lane, run.end, final=final, seconds=outcome.seconds)
                else:
                    cause = type(outcome).__name__.lower()
                    yield self._event(unit.name, "failed", lane, run.end, cause=cause, message=outcome.message)

    def _splits(self) -> Iterator[Event]:
        # A cached plan's splits were made by an earlier build, and became known at the first lookup.
        known = self._cache.lookups[0].end if self._cache.lookups else self._started
        for path, resplits in self._inputs:
            for it in resplits:
                kind = "split" if len(it.ops) > 1 else "plainest" if it.pieces else "unsplittable"
                details = it._asdict() | {"pieces": [kernel for _, kernel in it.pieces]}
                moment = self._timeline.failures.get(it.kernel, known)
                yield self._event(f"{kind} {it.kernel}", kind, DRIVER, moment, input=path, **details)

    def _event(self, name: str, kind: str, lane: str, start: float, end: float | None = None, /, **args: Any) -> Event:
        """A slice, or without an end an instant. Times are whole microseconds, so that slices nest exactly."""
        begin, finish = (round((moment - self._started) * 1e6) for moment in (start, end or start))
        shape = {"ph": "i", "s": "t"} if end is None else {"ph": "X", "dur": finish - begin}
        thread = self._lanes.setdefault(lane, len(self._lanes) + 1)
        return {"name": name, "cat": kind, **shape, "ts": begin, "pid": 1, "tid": thread, "args": args}

    def _names(self) -> Iterator[Event]:
        common = {"ph": "M", "ts": 0, "pid": 1}
        yield {"name": "process_name", **common, "tid": 1, "args": {"name": "kernelyard"}}
        for lane, thread in self._lanes.items():
            yield {"name": "thread_name", **common, "tid": thread, "args": {"name": lane}}
            yield {"name": "thread_sort_index", **common, "tid": thread, "args": {"sort_index": thread}}

    def _is_an_input(self) -> bool:
        """As in `build --trace *.json`."""
        return os.path.realpath(self._path) in (os.path.realpath(path) for path, _ in self._inputs)

    def _holds_something_else(self) -> bool:
        """An earlier trace may be replaced, even if it lay in a folder of inputs."""
        if not self._path.is_file():
            return False
        with self._path.open("rb") as file:
            return file.read(len(_OPENING)) not in (_OPENING, b"")

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise UsageError(f"cannot write the trace to {self._path}: {cause}; name another file") from None
