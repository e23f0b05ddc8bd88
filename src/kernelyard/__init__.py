"""Builds the fused kernels of a graph, through a cache. These names are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kernelyard.backends.base.collector import importing

if TYPE_CHECKING:
    from kernelyard import akg
    from kernelyard.backends.base.errors import KernelyardError
    from kernelyard.orchestrator.api import build
    from kernelyard.orchestrator.build.builder import BuildError
    from kernelyard.orchestrator.diagnostics.profile import profile
    from kernelyard.orchestrator.frontends.graph.builder import Graph
    from kernelyard.orchestrator.ops.expanders import expander
    from kernelyard.orchestrator.runtime.bundle.read import load
    from kernelyard.orchestrator.session.session import Session
    from kernelyard.orchestrator.telemetry.statistics import stats

__all__ = ["BuildError", "Graph", "KernelyardError", "Session", "akg", "build", "expander", "load", "profile", "stats"]

# Imported on first use, so that a worker, which needs only a backend, starts quickly and stays small.
_HOMES = {
    "BuildError": "orchestrator.build.builder",
    "Graph": "orchestrator.frontends.graph.builder",
    "KernelyardError": "backends.base.errors",
    "Session": "orchestrator.session.session",
    "build": "orchestrator.api",
    "expander": "orchestrator.ops.expanders",
    "load": "orchestrator.runtime.bundle.read",
    "profile": "orchestrator.diagnostics.profile",
    "stats": "orchestrator.telemetry.statistics",
}


def __getattr__(name: str) -> Any:
    if name == "akg":
        return import_module(f"{__name__}.akg")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with importing():
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
