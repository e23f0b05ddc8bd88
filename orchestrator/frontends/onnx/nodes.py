"""Translates nodes in order, each by its rule or its function's body."""

from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import SUB_BYTE, computed_in
from kernelyard.backends.ir.sizes import is_late
from kernelyard.lazy import dataclass
from kernelyard.orchestrator.frontends.onnx.order import ordered
from kernelyard.orchestrator.frontends.onnx.package import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    InferenceError,
    NodeProto,
    OpSchema,
    SparseTensorProto,
    TensorProto,
    TensorShapeProto,
    TypeProto,
)
from kernelyard.orchestrator.frontends.onnx.rules.table import BY_FUNCTION, RULES, Rule
from kernelyard.orchestrator.frontends.onnx.support import (
    Declared,
    Functions,
    declared_by,
    extension_rule,
    function_of,
    opset_of,
    schema_of,
)
from kernelyard.orchestrator.frontends.onnx.tracing.containers import Held, Optional
from kernelyard.orchestrator.frontends.onnx.tracing.dtypes import code_of, dtype_of
from kernelyard.orchestrator.frontends.onnx.tracing.flow import either
from kernelyard.orchestrator.frontends.onnx.tracing.writer import (
    ModelWriter,
    NeedsAxis,
    NeedsDecision,
    PastLimit,
    Subgraph,
)
from kernelyard.orchestrator.frontends.onnx.weights import Weights
from kernelyard.orchestrator.ops.call import from_array
from kernelyard.orchestrator.ops.expression import Value

MOST_NODES, MOST_NESTING = 200_000, 40
_MOST_DECISIONS = 24
_MOST_NAMED = 3
"""An error names the nested nodes that led to it, down to this depth."""
Operands = Sequence[Any]
"""Each is `Held`, or None."""
Attributes = Mapping[str, AttributeProto]
_LISTS: dict[int, str] = {
    getattr(AttributeProto, name.upper()): name
    for name in ("floats", "ints", "strings", "tensors", "graphs", "sparse_tensors", "type_protos")
}
_SINGLES = {"FLOAT": "f", "INT": "i", "STRING": "s", "TENSOR": "t", "GRAPH": "g", "TYPE_PROTO": "tp"}
_FIELDS = _LISTS | {getattr(AttributeProto, name): field for name, field in _SINGLES.items()}
_FIELDS[AttributeProto.SPARSE_TENSOR] = "sparse_tensor"
"""Where an attribute of each type keeps its value."""


@dataclass(frozen=True)
class Scope:
    """What the nodes of a graph or function see."""

    opset: int
    values: MutableMapping[str, Held | TensorProto | SparseTensorProto | None] = field(default_factory=dict)
    """An initializer is read when it is first used. None is an optional input that a function was not given."""
    attributes: Attributes = field(default_factory=dict)
    depth: int = 0
    within: str = ""
    """The node that these are ONNX's definition of, which users know them by."""
    decisions: int = 0
    """How many times the way here has divided, because a rank depends on a size."""


class Translator:
    """Writes the ops of one model."""

    def __init__(self, g: ModelWriter, weights: Weights, functions: Functions, rebuilds: bool) -> None:
        self._rebuilds = rebuilds
        self._g, self._weights, self._functions = g, weights, functions
        self._count = 0

    def graph(self, graph: GraphProto, outer: Scope, given: Mapping[str, Held]) -> list[Any]:
        """A graph's outputs. What is `given` overrules an initializer."""
        if not graph.output or not all(output.name for output in graph.output):
            raise InputError("a graph in it has no output, or one without a name")
        values: dict[str, Any] = {tensor.name: tensor for tensor in graph.initializer}
        values |= {it.values.name: it for it in graph.sparse_initializer} | dict(given)
        scope = replace(outer, values=ChainMap(values, outer.values), depth=outer.depth + 1)
        types = [] if self._rebuilds else [output.type.tensor_type for output in graph.output]
        ranks = [len(it.shape.dim) if it.HasField("shape") else None for it in types]
        return self._body(ordered(graph.node), [output.name for output in graph.output], scope, ranks)

    def _subgraph(self, graph: GraphProto, outer: Scope, *inputs: Held) -> list[Any]:
        return self.graph(graph, outer, dict(zip((it.name for it in graph.input), inputs, strict=True)))

    def _body(
        self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: Scope, ranks: Sequence[int | None] = ()
    ) -> list[Any]:
        self._count += len(nodes) + 1
        if self._count > MOST_NODES or scope.depth > MOST_NESTING:
            raise PastLimit(f"it is past the limit of {MOST_NODES:,} nodes, or of {MOST_NESTING} levels of nesting")
        for place, node in enumerate(nodes):
            try:
                results = self._node(node, scope)
                if any(node.output[len(results) :]):
                    raise InputError(f"only its first {len(results)} output(s) are supported")
            except InputError as error:
                if scope.depth <= _MOST_NAMED:
                    error.args = (f"{_label(node)}: {error}",)
                if not isinstance(error, NeedsDecision) or not self._can_decide(error):
                    raise
                return self._twice(error, partial(self._body, nodes[place:], outputs, ranks=ranks), scope, ranks)
            short = (self._g.shortened(y) if isinstance(y, Value) else y for y in results)
            scope.values.update(zip(node.output, short, strict=False))
        return [self._value(name, scope) for name in outputs]

    def _can_decide(self, need: NeedsDecision) -> bool:
        """A size that was read in a nested graph means nothing outside it."""
        return self._g.control and not (need.nested and is_late(need.truth))

    def _twice(
        self, need: NeedsDecision, rest: Callable[[Scope], list[Any]], scope: Scope, ranks: Sequence[int | None]
    ) -> list[Any]:
        """The rest of a graph, for each answer. If even its outputs differ in rank, the graph around it tries."""

        def write() -> list[Any]:
            return rest(replace(scope, values=ChainMap({}, scope.values), decisions=scope.decisions + 1))

        try:
            if scope.decisions >= _MOST_DECISIONS:
                raise PastLimit(f"{need}; its ranks depend on more than {_MOST_DECISIONS} sizes")
            return list(either(self._g, need.truth, write, write, ranks))
        except NeedsDecision as again:
            again.nested, again.args = True, need.args
            raise

    def _value(self, name: str, scope: Scope) -> Held | None:
        if not name:
            return None
        if name not in scope.values:
            raise InputError(f"nothing defines {name!r:.120} before it is used")
        value = scope.values[name]
        if isinstance(value, TensorProto | SparseTensorProto):
            value = scope.values[name] = self._initializer(value)
        return value

    def _initializer(self, tensor: TensorProto | SparseTensorProto) -> Value:
        if isinstance(tensor, SparseTensorProto):
            return Value(self._g, from_array(tensor.values.name, self._weights.dense(tensor)))
        if (dtype := dtype_of(tensor.data_type)) not in SUB_BYTE:
            return Value(self._g, from_array(tensor.name, self._weights.array(tensor)))
        packed = Value(self._g, from_array(tensor.name, self._weights.packed(tensor)))
        self._g.call.output = tensor.name
        codes: Value = self._g.nn.Unpack(packed, to=dtype, sizes=list(tensor.dims))
        return codes

    def _node(self, node: NodeProto, scope: Scope) -> Operands:
        inputs = [self._value(name, scope) for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = {
            it.name: scope.attributes[it.ref_attr_name] if it.ref_attr_name else it
            for it in node.attribute
            if not it.ref_attr_name or it.ref_attr_name in scope.attributes
        }
        self._g.node = self._g.node if scope.within else str(node.name)
        if function := function_of(node, self._functions):
            return self._call(function, node, inputs, attributes, scope)
        self._g.guards.node = scope.within or _label(node)
        if not all(x is None or isinstance(x, Value) for x in inputs):
            _check_containers(node, scope.opset, inputs)
        if rule := extension_rule(node):
            rule.check(inputs, attributes)
            self._g.call.output, self._g.results = next(filter(None, node.output), node.op_type), len(node.output)
            self._g.version = scope.opset
            return (
                self._written(rule, inputs, {name: self._decoded(it, scope) for name, it in attributes.items()}) or []
            )
        schema = schema_of(node.op_type, scope.opset)
        declared = declared_by(node.op_type, scope.opset)
        _check(schema, declared, inputs, attributes)
        defaults = declared.defaults
        stated = {**defaults, **attributes}
        if rule := RULES.get(node.op_type):
            for name in attributes.keys() - rule.parameters:
                default = defaults.get(name)
                if default is None or self._decoded(attributes[name], scope) != self._decoded(default, scope):
                    raise InputError(f"its attribute {name!r} is not supported")
            self._g.call.output = next(filter(None, node.output), node.op_type)
            self._g.version, self._g.results = schema.since_version, len(node.output)
            decoded = {name: self._decoded(it, scope) for name, it in stated.items() if name in rule.parameters}
            if (results := self._written(rule, inputs, decoded)) is not None:
                return results
        if node.op_type not in BY_FUNCTION:
            raise InputError("it is not supported")
        function = FunctionProto.FromString(_definition(schema, scope.opset, node, inputs, attributes))
        return self._call(function, node, inputs, stated, replace(scope, within=self._g.guards.node))

    def _written(self, rule: Rule, inputs: Operands, attributes: dict[str, Any]) -> Operands | None:
        g = self._g
        narrow = inputs[0].dtype if rule.widen and inputs[0] is not None else None
        try:
            made = rule.write(g, *[g.widened(x) if narrow and x is not None else x for x in inputs], **attributes)
        except NeedsAxis as need:
            if self._rebuilds:
                raise
            again = partial(self._written_by_rule, rule, inputs, attributes)
            return either(g, need.truth, again, again)
        except (ValueError, LookupError, ArithmeticError, TypeError) as error:
            # Ranks, lengths and ranges that ONNX forbids are too many to test one by one.
            shown = ", ".join(str(x.tensor) if isinstance(x, Value) else _kind(x) for x in inputs[:8])
            raise InputError(f"its inputs ({shown}) and attributes do not fit together: {error}") from error
        if made is NotImplemented:
            return None
        results = made if isinstance(made, tuple | list) else [made]
        return [
            g.cast(y, narrow) if narrow and y is not None and y.dtype == computed_in(narrow) else y for y in results
        ]

    def _written_by_rule(self, rule: Rule, inputs: Operands, attributes: dict[str, Any]) -> Operands:
        return self._written(rule, inputs, attributes) or []

    def _call(
        self, function: FunctionProto, node: NodeProto, inputs: Operands, attributes: Attributes, outer: Scope
    ) -> Operands:
        values: dict[str, Any] = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        stated = {it.name: it for it in function.attribute_proto} | dict(attributes)
        scope = Scope(opset_of(function.opset_import, outer.opset), values, stated, outer.depth + 1, outer.within)
        wanted = [name if used else "" for name, used in zip(function.output, node.output, strict=False)]
        return self._body(function.node, wanted, scope)

    def _decoded(self, attribute: AttributeProto, scope: Scope) -> Any:
        if attribute.type not in _FIELDS:
            return None
        value = getattr(attribute, _FIELDS[attribute.type])
        if attribute.type in _LISTS:
            return list(value)
        if isinstance(value, TensorProto):
            return self._weights.array(value)
        if isinstance(value, SparseTensorProto):
            return self._weights.dense(value)
        if isinstance(value, GraphProto):
            return Subgraph(partial(self._subgraph, value, scope), value.output)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _label(node: NodeProto) -> str:
    return f"{node.op_type:.80} {node.name or ''.join(node.output[:1])!r:.120}"


def _kind(x: Held | None) -> str:
    """As the types in ONNX's schemas begin."""
    return (
        "none" if x is None else "tensor" if isinstance(x, Value) else "optional" if isinstance(x, Optional) else "seq"
    )


def _check_containers(node: NodeProto, opset: int, inputs: Operands) -> None:
    formals = [] if extension_rule(node) else schema_of(node.op_type, opset).inputs
    for place, x in enumerate(inputs):
        types = formals[min(place, len(formals) - 1)].types if formals else ()
        if x is not None and not any(it.startswith(_kind(x)) for it in types):
            raise InputError(f"in this opset, its input {place} cannot be of the type {_kind(x)}")


def _check(schema: OpSchema, declared: Declared, inputs: Operands, attributes: Attributes) -> None:
    if len(inputs) > schema.max_input or not all(declared.optional[len(inputs) : schema.min_input]):
        raise InputError(f"it cannot take {len(inputs)} input(s)")
    for place in (place for place, x in enumerate(inputs) if x is None):
        formal = min(place, len(declared.optional) - 1)
        # Exporters leave out Resize's region and scales even in the opset that requires them.
        excused = schema.name == "Resize" and place > 0
        if not declared.optional[formal] and not excused:
            raise InputError(f"it needs the input {schema.inputs[formal].name!r}")
    for name, attribute in attributes.items():
        if attribute.type != declared.types.get(name):
            raise InputError(f"in this opset it has no attribute {name!r:.80} of that type")
    if missing := [name for name in declared.required if name not in attributes]:
        raise InputError(f"it needs the attribute {missing[0]!r}")


def _definition(schema: OpSchema, opset: int, node: NodeProto, inputs: Operands, attributes: Attributes) -> bytes:
    """The body that ONNX gives for a node, which may depend on its attributes and its inputs' types."""
    native: Any = schema
    versions = native.function_opset_versions or native.context_dependent_function_opset_versions
    if not versions:
        raise InputError(f"it is not supported in opset {opset}")
    version = max((it for it in versions if it <= opset), default=min(versions))
    if native.function_opset_versions:
        return bytes(native.get_function_with_opset_version(version))
    names = ["" if x is None else name for x, name in zip(inputs, node.input, strict=False)]
    whole = NodeProto(op_type=node.op_type, input=names, output=node.output, attribute=attributes.values())
    for attribute, name in zip(whole.attribute, attributes, strict=True):
        attribute.name = name
    types = [TypeProto() if x is None else _type_of(x) for x in inputs]
    try:
        body = native.get_context_dependent_function_with_opset_version(
            version, whole.SerializeToString(), [it.SerializeToString() for it in types]
        )
    except (ValueError, RuntimeError, InferenceError) as error:
        raise InputError(f"its inputs and attributes do not fit together: {error}") from None
    if not body:
        raise InputError("ONNX does not define it for these inputs and attributes")
    return bytes(body)


def _type_of(x: Value) -> TypeProto:
    sizes = [TensorShapeProto.Dimension(dim_value=it if isinstance(it, int) else None) for it in x.shape]
    return TypeProto(tensor_type=TypeProto.Tensor(elem_type=code_of(x.dtype), shape=TensorShapeProto(dim=sizes)))
