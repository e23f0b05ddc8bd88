"""A whole model as a graph: its inputs, dimensions and outputs."""

import keyword
import re
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import FLOATS
from kernelyard.backends.ir.graph import Graph, Tensor, apply, fused_nodes
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.ir.randomness import KEY
from kernelyard.backends.ir.sizes import Size, symbol
from kernelyard.cache.snapshots import Snapshots
from kernelyard.orchestrator.frontends.onnx import wire
from kernelyard.orchestrator.frontends.onnx.nodes import Scope, Translator
from kernelyard.orchestrator.frontends.onnx.order import initialized
from kernelyard.orchestrator.frontends.onnx.package import ModelProto, TensorProto, TensorShapeProto, ValueInfoProto
from kernelyard.orchestrator.frontends.onnx.support import check_ops, local_functions, opset_of
from kernelyard.orchestrator.frontends.onnx.tracing.dtypes import dtype_name, dtype_of
from kernelyard.orchestrator.frontends.onnx.tracing.writer import ModelWriter, NeedsValues
from kernelyard.orchestrator.frontends.onnx.weights import Weights
from kernelyard.orchestrator.ops.call import from_array
from kernelyard.orchestrator.ops.expression import Value

_NO_NAMES = ("", "?", "*", "-1", "None")
"""What converters write for a dimension that has no name, and so equals no other."""


class Model:
    """A model, all of whose ops we have. Its `inputs` leave out the initializers that old models list among them."""

    def __init__(self, source: Path | ModelProto, snapshots: Snapshots | None = None) -> None:
        self.weights = Weights(source if isinstance(source, Path) else None, snapshots or Snapshots())
        self._proto = wire.parse(self.weights.file(wire.OWN_FILE)[1]) if isinstance(source, Path) else source
        self._functions = local_functions(self._proto)
        graph = self._proto.graph
        check_ops(graph, self._functions)
        constant = initialized(graph)
        self.inputs = {it.name: it for it in graph.input if it.name not in constant}
        self.outputs = [it.name for it in graph.output]

    def detach(self) -> None:
        """Take now all that a later graph may need from the files or the caller's model, which may change."""
        self._proto = deepcopy(self._proto)
        self._functions = local_functions(self._proto)
        self.inputs = {name: deepcopy(it) for name, it in self.inputs.items()}
        for part in wire.parts_of(self._proto):
            if isinstance(part, TensorProto) and part.data_location == TensorProto.EXTERNAL:
                self.weights.array(part)

    def graph(
        self,
        shapes: Mapping[str, tuple[int, ...]] | None = None,
        values: Mapping[str, Array] | None = None,
        control: bool = True,
        rebuilds: bool = False,
    ) -> Graph:
        """`shapes` overrule the inputs' own. An input that is given one of the `values` becomes a constant.

        Without `control`, what would be left to each call raises `NeedsValues`, if any value could settle it. If the
        caller `rebuilds`, so do axes that data decides, and an output whose rank depends on sizes.
        """
        fixed = [from_array(name, value) for name, value in (values or {}).items()]
        inputs = [x for x in self._declared(shapes or {}) if x.name not in (values or {})]
        return self._translated(inputs, fixed, ModelWriter(inputs, control=control), rebuilds)

    def graph_with_parameters(self) -> tuple[Graph, dict[str, Array]]:
        """The floating-point initializers are inputs too, but for those whose values are needed."""
        initializers = self._proto.graph.initializer
        parameters = {it.name: self.weights.array(it) for it in initializers if dtype_name(it.data_type) in FLOATS}
        self.weights.copying = True  # a session copies the parameters, and the files can then go
        while True:
            extra = [Tensor(name, array.dtype.name, array.shape) for name, array in parameters.items()]
            try:
                inputs = self._declared({}) + extra
                return self._translated(inputs, [], ModelWriter(inputs, parameters.keys())), parameters
            except NeedsValues as error:
                if not error.inputs & parameters.keys():
                    raise
                parameters = {name: array for name, array in parameters.items() if name not in error.inputs}

    def _translated(self, inputs: list[Tensor], fixed: list[Tensor], g: ModelWriter, rebuilds: bool = False) -> Graph:
        given = {x.name: Value(g, x) for x in inputs + fixed}
        scope = Scope(opset_of(self._proto.opset_import))
        results = Translator(g, self.weights, self._functions, rebuilds).graph(self._proto.graph, scope, given)
        named = list(zip(self.outputs, results, strict=True))
        if others := [name for name, y in named if not isinstance(y, Value)]:
            raise InputError(f"output {others[0]!r:.120}: only tensors are supported, not sequences, maps or optionals")
        copies = [apply("Reshape", [y.tensor], name, shape=y.shape) for name, y in named]
        outputs = tuple(op.output for op in copies)
        guards = g.guards.finish()
        copies += [apply("Reshape", [flag], flag.name, shape=()) for flag in guards.flags]
        guards = guards._replace(flag=guards.flag and copies[-1].output)
        nodes = fused_nodes([("graph", g.call.ops + copies)], [op.output for op in copies])
        return Graph((*inputs, *[KEY] * bool(g.draws)), tuple(nodes), outputs, {}, fused=False, guards=guards)

    def _declared(self, shapes: Mapping[str, tuple[int, ...]]) -> list[Tensor]:
        dimensions: dict[object, str] = {}
        tensors = []
        for name, declared in self.inputs.items():
            try:
                dtype = _dtype(declared)
                if name not in shapes and not declared.type.tensor_type.HasField("shape"):
                    raise NeedsValues("its number of axes is not stated", frozenset())
                stated = declared.type.tensor_type.shape.dim
                shape = shapes.get(name, tuple(_size(stated, axis, name, dimensions) for axis in range(len(stated))))
                tensors.append(Tensor(name, dtype, shape))
            except InputError as error:
                error.args = (f"input {name!r:.120}: {error}",)
                raise
        return tensors


def _dtype(declared: ValueInfoProto) -> str:
    if not declared.type.HasField("tensor_type"):
        raise InputError("only tensors are supported, not sequences, maps or optionals")
    return dtype_of(declared.type.tensor_type.elem_type)


def _size(shape: Sequence[TensorShapeProto.Dimension], axis: int, owner: str, dimensions: dict[object, str]) -> Size:
    """A name such as "past + 1" is only a name: exporters write it for axes that take any size.

    They even call both a decoder's mask and its shorter cache "past + new". So a sum ties only axes in the same place.
    """
    stated = shape[axis]
    if stated.HasField("dim_value") and stated.dim_value >= 0:
        return int(stated.dim_value)
    text = stated.dim_param
    key: object = (text, axis, len(shape)) if "+" in text else text
    if text in _NO_NAMES:
        key, text = (owner, axis), f"{owner}_{axis}"
    if key not in dimensions:
        name = re.sub(r"\W+|^(?=\d)", "_", text[:100], flags=re.ASCII)
        while name in dimensions.values() or keyword.iskeyword(name):
            name += "_"
        dimensions[key] = name
    return symbol(dimensions[key])
