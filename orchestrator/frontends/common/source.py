"""What a front end makes of one input."""

from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import TypeAlias

from kernelyard.backends.ir.graph import Graph
from kernelyard.backends.ir.meanings import Array
from kernelyard.lazy import dataclass

Form: TypeAlias = "int | tuple[Form, ...]"
"""How results are nested. A number is a place among the graph's outputs."""


@dataclass(frozen=True)
class Source:
    """One input file: its graph, or why it has none."""

    path: Path
    graph: Graph | None = None
    error: str | None = None
    companions: tuple[Path, ...] = ()
    """Other files that the graph was read from."""
    chains: tuple[int, ...] = ()
    """For each chain that is split over devices, its number of convolutions."""
    digest: bytes | None = None
    """For a graph that is in no file, a hash of all of it, if its plan is to be cached."""


@dataclass(frozen=True)
class Interface:
    """What a file says to a session beyond its graph."""

    parameters: Mapping[str, Array | None] = field(default_factory=dict)
    """The inputs that are parameters, each with its initial value if it has one."""
    form: tuple[Form, ...] | None = None
    """None for a flat tuple."""
    numbers: Mapping[int, float] = field(default_factory=dict)
    """By place, the outputs that are plain numbers."""
