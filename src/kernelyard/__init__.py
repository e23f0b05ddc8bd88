"""Builds the fused kernels of a graph, through a cache. These names are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelyard import akg
    from kernelyard.backends.errors import KernelyardError
    from kernelyard.orchestrator.api import build
    from kernelyard.orchestrator.build.result import BuildError
    from kernelyard.orchestrator.bundles.read import load
    from kernelyard.orchestrator.importers.builder import Graph
    from kernelyard.orchestrator.report.statistics import stats
    from kernelyard.orchestrator.runtime.session.session import Session
    from kernelyard.orchestrator.vocabulary.expanders import expander

__all__ = ["BuildError", "Graph", "KernelyardError", "Session", "akg", "build", "expander", "load", "stats"]

# Imported on first use, so that a worker, which needs only a backend, starts quickly and stays small.
_HOMES = {
    "BuildError": "orchestrator.build.result",
    "Graph": "orchestrator.importers.builder",
    "KernelyardError": "backends.errors",
    "Session": "orchestrator.runtime.session.session",
    "build": "orchestrator.api",
    "expander": "orchestrator.vocabulary.expanders",
    "load": "orchestrator.bundles.read",
    "stats": "orchestrator.report.statistics",
}


def __getattr__(name: str) -> Any:
    if name == "akg":
        return import_module(f"{__name__}.akg")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
