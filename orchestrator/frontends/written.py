"""Reads descriptions and graphs, which are checked with pydantic. A build of a model imports none of this."""

import os
from pathlib import Path
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.base.files import decode, read_text
from kernelyard.backends.ir.graph import Graph
from kernelyard.orchestrator.config.options import as_path
from kernelyard.orchestrator.frontends.common.documents import parse
from kernelyard.orchestrator.frontends.common.source import Source
from kernelyard.orchestrator.frontends.graph import builder
from kernelyard.orchestrator.frontends.graph import read as graph_json
from kernelyard.orchestrator.frontends.inputs import Input, is_bundle
from kernelyard.orchestrator.frontends.mindspore import read as mindspore

_DESCRIPTION_KEYS = {"op_desc", "input_desc", "output_desc"}
_GRAPH_KEYS = {"nodes", "ops", "inputs", "outputs"}
_KINDS = "an input is a description, a graph in JSON, or a model named *.onnx or *.pt2"
_NEITHER = "it is neither a kernel description (with `op_desc`) nor a graph (with `nodes` or `ops`)"


def read_written(it: Input) -> Source | None:
    """None for an optional file that is JSON of some other kind."""
    given = it.given
    path = Path(given.name) if isinstance(given, builder.Graph) else as_path(given, "a Graph or a path")
    try:
        if isinstance(given, builder.Graph):
            return Source(path, builder.assembled(given)[0])
        if graph := _graph(read_document(path, it.data), path.stem):
            return Source(path, graph)
    except InputError as error:
        return Source(path, error=str(error))
    return None if it.optional else Source(path, error=_NEITHER)


def read_document(path: Path, data: bytes | None = None) -> Any:
    """The JSON document in a file or its `data`. If it is of another kind, the error says what to give instead."""
    try:
        return parse(read_text(path) if data is None else decode(data))
    except InputError as error:
        if not os.path.isfile(path):  # noqa: PTH113 (unlike Path.is_file, this does not raise)
            raise
        if is_bundle(path):
            raise InputError(
                "it is a bundle, already built; give it to `kernelyard run` or `kernelyard.load`"
            ) from None
        if path.suffix.lower() in (".json", ".info"):
            raise
        raise InputError(f"{error}; {_KINDS}") from None


def _graph(document: Any, name: str) -> Graph | None:
    keys = document.keys() if isinstance(document, dict) else set()
    if keys & _DESCRIPTION_KEYS:
        return mindspore.read(document, name)
    return graph_json.read(document) if len(keys & _GRAPH_KEYS) > 1 else None
