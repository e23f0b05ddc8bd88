"""Picks an executor and opens it."""

import sys
from typing import Literal

from kernelyard.orchestrator.build.executors.base import Executor
from kernelyard.orchestrator.build.executors.local import LocalExecutor

# Twenty times what Ray takes to start and stop.
_WORTH_RAY_SECONDS = 60


def choose(
    kind: Literal["auto", "local", "ray"], *, address: str | None, work_seconds: float, jobs: int
) -> Literal["local", "ray"]:
    """Resolves "auto": Ray when a cluster is named or connected, or when the work dwarfs starting one."""
    if kind != "auto":
        return kind
    return "ray" if address or _ray_is_initialised() or work_seconds / jobs > _WORTH_RAY_SECONDS else "local"


def open_executor(kind: Literal["local", "ray"], *, address: str | None, jobs: int) -> Executor:
    """Opens an executor, which the caller must close."""
    return LocalExecutor(jobs)


def _ray_is_initialised() -> bool:
    # The module may be a user's own ray.py.
    is_initialized = getattr(sys.modules.get("ray"), "is_initialized", None)
    return bool(is_initialized and is_initialized())
