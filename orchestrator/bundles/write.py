"""Writes built programs as a bundle."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kernelyard.backends.errors import InputError, UsageError
from kernelyard.backends.ir.meanings import Array
from kernelyard.orchestrator.bundles import container, targets
from kernelyard.orchestrator.bundles.weights import Weights
from kernelyard.orchestrator.runtime import outline_json
from kernelyard.orchestrator.runtime.program import Program


def write_bundle(path: Path, builds: Sequence[Sequence[Program]], bound: Mapping[str, Array] | None = None) -> None:
    """`builds` has the same programs, in order, for each target. Inputs that are named in `bound` become weights."""
    if not all(builds):
        raise UsageError(f"there is no program to write to {path}")
    weights, bound = Weights(), bound or {}
    objects: dict[bytes, tuple[int, int]] = {}
    manifest = {"targets": [_build(programs, bound, weights, objects) for programs in builds]}
    container.write(path, json.dumps(manifest, separators=(",", ":")).encode(), list(objects), weights.parts())


def _build(
    programs: Sequence[Program], bound: Mapping[str, Array], weights: Weights, objects: dict[bytes, tuple[int, int]]
) -> dict[str, Any]:
    labels = programs[0]._kit.labels
    target, units, plans = targets.described(labels), {}, []
    for program in programs:
        kit = program._kit
        if kit.labels != labels:
            raise UsageError(f"{program._path} and {programs[0]._path} were built for different targets or compilers")
        try:
            outline = program._outline.bound(bound)
        except InputError as error:
            raise UsageError(f"{program._path}: {error}") from None
        plans.append({"name": program._path.name, "plan": outline_json.write(outline, weights.place)})
        for name in (*kit.libraries, *(launch.kernel.name for launch in outline.launches)):
            artifact = kit.artifacts[name]
            end = sum(next(reversed(objects.values()), (0, 0)))
            offset, size = objects.setdefault(artifact.code, (end, len(artifact.code)))
            units[name] = {"symbol": artifact.symbol, "offset": offset, "size": size}
    libraries = sorted({name for program in programs for name in program._kit.libraries})
    return target._asdict() | {"labels": dict(labels), "libraries": libraries, "units": units, "programs": plans}
