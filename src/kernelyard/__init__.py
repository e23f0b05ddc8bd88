"""Builds the fused kernels of a graph, through a cache. These names are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelyard.backends.errors import KernelyardError
    from kernelyard.orchestrator.api import build, stats
    from kernelyard.orchestrator.build.result import BuildError

__all__ = ["BuildError", "KernelyardError", "build", "stats"]

# Imported on first use, so that a worker, which needs only a backend, starts quickly and stays small.
_HOMES = {
    "BuildError": "orchestrator.build.result",
    "KernelyardError": "backends.errors",
    "build": "orchestrator.api",
    "stats": "orchestrator.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
