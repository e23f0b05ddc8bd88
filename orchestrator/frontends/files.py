"""Reads each input in its format."""

import os
from collections.abc import Iterable, Iterator

from kernelyard.cache.snapshots import Snapshots
from kernelyard.orchestrator.config.options import as_path
from kernelyard.orchestrator.frontends import exported
from kernelyard.orchestrator.frontends import onnx as onnx_model
from kernelyard.orchestrator.frontends.common.source import Source
from kernelyard.orchestrator.frontends.inputs import EMPTY_FOLDER, Input, inputs_of, is_model, is_onnx


def read_sources(given: Iterable[object]) -> Iterator[Source]:
    """One source for each file or graph, in order. A folder gives its descriptions, graphs and models."""
    for it in given:
        sources = [source for each in inputs_of(it) if (source := read_input(each))]
        yield from sources or [Source(as_path(it), error=EMPTY_FOLDER)]


def read_input(it: Input, snapshots: Snapshots | None = None) -> Source | None:
    """None for an optional file that is JSON of some other kind."""
    given = it.given
    if isinstance(given, Source):
        return given
    if exported.is_exported_program(given):
        return exported.read(given)
    if isinstance(given, str | os.PathLike) and is_model(path := as_path(given)):
        return onnx_model.read(path, snapshots) if is_onnx(path) else exported.read(path, snapshots)
    from kernelyard.orchestrator.frontends.written import read_written  # it imports pydantic

    return read_written(it)
