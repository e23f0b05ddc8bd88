"""Finds the input files among paths, and reads each in its format."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelyard.backends.errors import InputError
from kernelyard.backends.ir.graph import Graph
from kernelyard.orchestrator.importers import builder, graph_json, mindspore
from kernelyard.orchestrator.importers.documents import parse, read_text

_DESCRIPTION_KEYS = {"op_desc", "input_desc", "output_desc"}
_GRAPH_KEYS = {"nodes", "ops", "inputs", "outputs"}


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


def read_sources(paths: Iterable[Path | builder.Graph | Source]) -> Iterator[Source]:
    """One source for each file, in order. A folder gives its descriptions, graphs and models, sorted by path."""
    for path in paths:
        if isinstance(path, builder.Graph | Source):
            yield path if isinstance(path, Source) else _built_by_hand(path)
            continue
        if not os.path.isdir(path):  # noqa: PTH112 (unlike Path.is_dir, this does not raise)
            yield from _read(path, optional=False)
            continue
        found = [
            source for file in _candidates(path) for source in _read(file, optional=file.suffix.lower() == ".json")
        ]
        yield from found or [
            Source(path, error="the folder holds no description (.info), graph (.json) or model (.onnx)")
        ]


def _built_by_hand(graph: builder.Graph) -> Source:
    try:
        return Source(Path(graph.name), graph_json.read(graph._document))
    except InputError as error:
        return Source(Path(graph.name), error=str(error))


def _candidates(folder: Path) -> list[Path]:
    """Hidden files and folders are left out. A folder that cannot be listed is kept, so that it is reported."""
    files: list[Path] = []
    for parent, folders, names in os.walk(folder, onerror=lambda error: files.append(Path(error.filename))):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files.extend(
            [
                Path(parent, name)
                for name in names
                if name.lower().endswith((".info", ".json", ".onnx"))
                and not name.startswith(".")
                and not name.endswith("_split.json")
            ]
        )
    return sorted(file for file in files if not file.is_fifo())


def _read(path: Path, optional: bool) -> list[Source]:
    """Nothing, for an `optional` file that is JSON of some other kind."""
    if path.suffix.lower() == ".onnx":
        from kernelyard.orchestrator.importers import onnx_model  # which imports this module

        return [onnx_model.read(path)]
    try:
        graph = _graph(parse(read_text(path)), path.stem)
    except InputError as error:
        return [Source(path, error=str(error))]
    if graph is None and optional:
        return []
    neither = "it is neither a kernel description (with `op_desc`) nor a graph (with `nodes` or `ops`)"
    return [Source(path, graph, None if graph else neither)]


def _graph(document: Any, name: str) -> Graph | None:
    keys = document.keys() if isinstance(document, dict) else set()
    if keys & _DESCRIPTION_KEYS:
        return mindspore.read(document, name)
    return graph_json.read(document) if len(keys & _GRAPH_KEYS) > 1 else None
