"""Where profiles are kept: in a trace, and in a cache's history, for its report."""

import json
import logging
import time
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from kernelyard.backends.base.errors import UsageError
from kernelyard.cache.disk import transaction
from kernelyard.cache.store import DamageError
from kernelyard.orchestrator.telemetry import history
from kernelyard.orchestrator.telemetry.profiles import Profile, counted
from kernelyard.orchestrator.telemetry.trace import Event, trace_document

logger = logging.getLogger("kernelyard.report")

_MOST_PROFILES, _MOST_KERNELS, _MOST_NAMES, _LONGEST_NAME = 5, 100, 20, 200
_PROCESS = 2


def write_trace(path: Path, profile: Profile, after_build: bool = False) -> None:
    """With `after_build`, the file has a build's trace, which the call then follows."""
    document = trace_document([], {"target": profile.target}, None)
    try:
        with suppress(ValueError):
            document = json.loads(path.read_bytes()) if after_build and path.is_file() else document
        end = max((it["ts"] + it.get("dur", 0) for it in document["traceEvents"]), default=0)
        document["traceEvents"] += _events(profile, end)
        document["otherData"]["profile"] = asdict(replace(profile, runs=[])) | {"runs": len(profile.runs)}
        path.write_text(json.dumps(document) + "\n")
    except OSError as error:
        raise UsageError(f"cannot write the trace to {path}: {error.strerror}; name another file") from None


def _events(profile: Profile, start: float) -> Iterator[Event]:
    """Times are in microseconds, to the nanosecond."""
    lanes = {device: 1 if device is None else 2 + device for device in {None, *(it.device for it in profile.runs)}}
    common = {"ph": "M", "ts": 0, "pid": _PROCESS}
    yield {"name": "process_name", **common, "tid": 1, "args": {"name": "a call"}}
    for device, lane in lanes.items():
        name = "kernels" if device is None else f"device {device}"
        yield {"name": "thread_name", **common, "tid": lane, "args": {"name": name}}
    for run in profile.runs:
        it = profile.kernels[run.kernel]
        about = {"kernel": it.name, "nodes": run.nodes[:_MOST_NAMES], "inputs": it.inputs, "outputs": it.outputs}
        args = {**about, "flops": it.flops // it.calls, "bytes": it.bytes // it.calls}
        times = {"ts": round(start + run.start * 1e6, 3), "dur": round(run.seconds * 1e6, 3)}
        place = {"pid": _PROCESS, "tid": lanes[run.device]}
        yield {"name": " ".join(counted(it.ops)[:8]), "cat": "kernel", "ph": "X", **times, **place, "args": args}


def keep_profile(directory: Path, profile: Profile) -> None:
    """The latest few stay, with their slowest kernels. A cache that cannot be written only gives a warning."""

    def shortened(names: list[str]) -> list[str]:
        rest = [f"and {len(names) - _MOST_NAMES:,} more"] * (len(names) > _MOST_NAMES)
        return [name[:_LONGEST_NAME] for name in names[:_MOST_NAMES]] + rest

    kernels = [
        replace(it, ops=shortened(counted(it.ops)), nodes=shortened(it.nodes), inputs=shortened(it.inputs))
        for it in profile.kernels[:_MOST_KERNELS]
    ]
    record: dict[str, Any] = {"time": time.time(), "profile": asdict(replace(profile, kernels=kernels, runs=[]))}
    record |= {"kernels": len(profile.kernels), "seconds": sum(it.seconds for it in profile.kernels)}
    try:
        with transaction(directory) as store:
            address = f"{history.PROFILES}{time.time_ns():020}"
            history.put(store.metadata, address, zlib.compress(json.dumps(record).encode()))
            for old in store.metadata.addresses(history.PROFILES)[:-_MOST_PROFILES]:
                store.metadata.remove(old)
    except (OSError, DamageError) as error:
        logger.warning("the profile is not kept for the report, as %s cannot be written: %s", directory, error)
