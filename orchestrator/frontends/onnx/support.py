"""Finds each node's definition, and everything in a model that we lack."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.frontends.onnx.package import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    OpSchema,
    defs,
)
from kernelyard.orchestrator.frontends.onnx.rules.table import (
    BY_FUNCTION,
    MICROSOFT,
    NEWEST_OPSET,
    OLDEST_OPSET,
    RULES,
    Rule,
)

Functions = Mapping[tuple[str, str, str], FunctionProto]
_STANDARD = ("", "ai.onnx")
_RETIRED = ("Affine", "Crop", "DynamicSlice", "ImageScaler", "ParametricSoftplus", "Scale", "ScaledTanh")
_MISPLACED = {"SimplifiedLayerNormalization", *_RETIRED}
"""ONNX Runtime has these of its own ops in the standard domain."""
_BACKPORTED = {"LayerNormalization": 17, "ThresholdedRelu": 10}
"""And it takes these in models older than the opset that added them."""


def supported_ops() -> list[str]:
    """Of the standard domain."""
    return sorted(name for name in {*RULES, *BY_FUNCTION} if "." not in name)


def extension_rule(node: NodeProto) -> Rule | None:
    """The rule of a node, if it is one of ONNX Runtime's own ops, or of ONNX's previews."""
    misplaced = node.domain in _STANDARD and node.op_type in _MISPLACED
    prefix = MICROSOFT if misplaced else f"{node.domain}."
    return RULES.get(prefix + node.op_type) if prefix in (MICROSOFT, "ai.onnx.preview.") else None


def local_functions(model: ModelProto) -> Functions:
    return {(function.domain, function.name, function.overload): function for function in model.functions}


def function_of(node: NodeProto, functions: Functions) -> FunctionProto | None:
    return functions.get((node.domain, node.op_type, node.overload))


def opset_of(imports: Iterable[OperatorSetIdProto], default: int = 0) -> int:
    """The version of the standard ops."""
    return max((it.version for it in imports if it.domain in _STANDARD), default=default)


class Declared(NamedTuple):
    """What a schema says of an op's attributes and inputs, which the extension would convert anew for each node."""

    types: Mapping[str, int]
    defaults: Mapping[str, AttributeProto]
    required: Sequence[str]
    optional: Sequence[bool]
    """For each input."""


@cache
def declared_by(op: str, opset: int) -> Declared:
    schema = schema_of(op, opset)
    attributes: Mapping[str, Any] = schema.attributes
    # Importing the whole package is what adds the public property.
    defaults = {
        name: getattr(it, "default_value", None) or AttributeProto.FromString(it._default_value)
        for name, it in attributes.items()
    }
    return Declared(
        {name: it.type.value for name, it in attributes.items()},
        {name: it for name, it in defaults.items() if it.type},
        [name for name, it in attributes.items() if it.required],
        [it.option == OpSchema.FormalParameterOption.Optional for it in schema.inputs],
    )


@cache
def schema_of(op: str, opset: int) -> OpSchema:
    if opset < 1:
        raise InputError("the model states no opset, so it may be truncated")
    if opset > defs.schema_version_map()[""][1]:
        raise InputError(f"opset {opset} is newer than the installed onnx package; upgrade that")
    try:
        schema: OpSchema = defs.get_schema(op, max(opset, _BACKPORTED.get(op, 0)), "")
    except defs.SchemaError:
        raise InputError(f"opset {opset} has no such op") from None
    if opset < OLDEST_OPSET and defs.get_schema(op, OLDEST_OPSET, "").since_version > opset:
        raise InputError(f"its meaning in opset {opset} is not supported; convert the model to {OLDEST_OPSET} or later")
    if schema.since_version > NEWEST_OPSET:
        raise InputError(f"it changed in opset {schema.since_version}; the newest that is supported is {NEWEST_OPSET}")
    return schema


def check_ops(graph: GraphProto, functions: Functions) -> None:
    """Refuse a model that uses ops that we lack, naming them all."""
    supported = set(supported_ops())
    missing = Counter(
        f"{node.op_type:.80}" if node.domain in _STANDARD else f"{node.domain:.80}.{node.op_type:.80}"
        for node in _leaves(graph, functions)
        if (node.domain not in _STANDARD or node.op_type not in supported) and not extension_rule(node)
    )
    if missing:
        listed = ", ".join(f"{name} ({count} nodes)" if count > 1 else name for name, count in sorted(missing.items()))
        raise InputError(f"it uses ops that are not supported: {listed}")


def _leaves(graph: GraphProto, functions: Functions) -> Iterator[NodeProto]:
    """The nodes of the graph, its subgraphs and the functions that they call, but for those calls."""
    nodes, called = list(graph.node), set()
    while nodes:
        node = nodes.pop()
        nodes += [inner for attribute in node.attribute if attribute.HasField("g") for inner in attribute.g.node]
        if (function := function_of(node, functions)) is None:
            yield node
        elif id(function) not in called:
            called.add(id(function))
            nodes += function.node
