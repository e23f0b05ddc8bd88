"""A phase: a graph read for a session, with the outputs that need no kernel set apart."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.graph import Graph, Tensor, fused_nodes
from kernelyard.orchestrator.frontends.common.source import Form, Interface, Source
from kernelyard.orchestrator.frontends.files import read_sources
from kernelyard.orchestrator.frontends.graph import builder
from kernelyard.orchestrator.frontends.graph import read as graph_json
from kernelyard.orchestrator.frontends.inputs import is_model, is_onnx
from kernelyard.orchestrator.frontends.onnx import read_with_parameters
from kernelyard.orchestrator.frontends.written import read_document
from kernelyard.orchestrator.runtime.program import Program


@dataclass(frozen=True)
class Phase:
    """All that running a phase takes."""

    inputs: tuple[Tensor, ...]
    declared: frozenset[str]
    """The inputs that its graph calls parameters."""
    assigned: frozenset[str]
    outputs: tuple[int | Tensor, ...]
    """Each is a place among the program's results, or else an input or a constant."""
    form: tuple[Form, ...]
    numbers: Mapping[int, float]
    program: Program | None
    """None if there is nothing to launch."""


def read_phase(given: Path | builder.Graph) -> tuple[Source, Interface]:
    """One graph, from Python or from a file in any format."""
    path = Path(given.name) if isinstance(given, builder.Graph) else given
    try:
        graph, interface = _read(given)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return Source(path, graph), interface


def _read(given: Path | builder.Graph) -> tuple[Graph, Interface]:
    if isinstance(given, builder.Graph):
        return builder.assembled(given)
    if is_onnx(given):
        graph, initializers = read_with_parameters(given)
        return graph, Interface(initializers)
    document = None if is_model(given) else read_document(given)
    if isinstance(document, dict) and "outputs" in document and "op_desc" not in document:
        return graph_json.read_with_interface(document)
    [source] = read_sources([given])
    if source.graph is None:
        raise InputError(source.error)
    return source.graph, Interface()


def without_copies(graph: Graph) -> tuple[Graph, tuple[int | Tensor, ...]]:
    """The graph without the outputs that only copy a constant or an input that keeps its value, and each's source."""
    copied: dict[Tensor, Tensor] = {}
    for op in graph.ops:
        if op.name == "Reshape" and op.inputs[0].shape == op.output.shape:
            copied[op.output] = copied.get(op.inputs[0], op.inputs[0])
    unchanged = set(graph.inputs) - graph.updates.keys()
    computed: list[Tensor] = []
    outputs: list[int | Tensor] = []
    for output in graph.outputs:
        source = copied.get(output, output)
        if source in unchanged or (source.value is not None and isinstance(source.size, int)):
            outputs.append(source)
        else:
            outputs.append(len(computed))
            computed.append(output)
    if len(computed) < len(outputs):
        graph = replace(graph, outputs=tuple(computed))
        graph = replace(graph, nodes=tuple(fused_nodes([(node.name, node.ops) for node in graph.nodes], graph.results)))
    return graph, tuple(outputs)
