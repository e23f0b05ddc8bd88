"""Reads kernelyard's own graph JSON. The models here are also its published schema."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool, StrictFloat, StrictInt, StringConstraints, TypeAdapter

from kernelyard.backends.errors import InputError
from kernelyard.backends.ir.dtypes import DTYPES
from kernelyard.backends.ir.graph import Graph, Tensor
from kernelyard.backends.ir.sizes import Size, symbol
from kernelyard.orchestrator.importers.assembly import Assembly, Statement, as_declared
from kernelyard.orchestrator.importers.call import Call, Literal, known_dtype
from kernelyard.orchestrator.importers.documents import check_op_count, validated
from kernelyard.orchestrator.importers.vocabulary import VOCABULARY

Dtype = Annotated[str, Field(json_schema_extra={"enum": [*sorted(DTYPES)]})]
DimensionName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class Argument(_Strict):
    """An input or a parameter. A name in its shape is a dynamic dimension."""

    name: str
    dtype: Dtype = "float32"
    shape: list[Annotated[StrictInt, Field(ge=0)] | DimensionName]


class Constant(_Strict):
    """An inline constant with a dtype of its own: a number, "inf", "-inf", "nan", or nested lists of them."""

    value: Any
    dtype: Dtype = "float32"


class Operation(BaseModel):
    """One op. Any further keys are its attributes."""

    model_config = ConfigDict(extra="allow", defer_build=True)

    op: Annotated[str, Field(json_schema_extra={"enum": [*sorted(VOCABULARY)]})]
    inputs: Annotated[
        list[str | StrictBool | StrictInt | StrictFloat | Constant],
        Field(description="Names of tensors, or constants. A bare number takes the dtype of the other inputs."),
    ]
    output: str
    dtype: Annotated[Dtype | None, Field(description="The result's dtype: needed for Cast, otherwise checked.")] = None
    shape: Annotated[
        list[Annotated[StrictInt, Field(ge=-1)] | DimensionName] | None,
        Field(description="The result's shape, -1 for a size left open: needed for Reshape and BroadcastTo."),
    ] = None


class FusedNode(_Strict):
    """Ops that are meant to become one kernel, in any order."""

    name: str | None = None
    ops: Annotated[list[Operation], Field(min_length=1)]


class GraphFile(_Strict):
    """Fused nodes, in any order, connected by the names of tensors."""

    model_config = ConfigDict(title="kernelyard graph")

    schema_location: Annotated[str | None, Field(alias="$schema")] = None
    version: Annotated[int, Field(ge=1, le=1)] = 1
    description: str | None = None
    inputs: list[Argument] = []
    parameters: Annotated[list[Argument], Field(description="Weights. A program takes them after its inputs.")] = []
    outputs: list[str]
    nodes: Annotated[list[FusedNode], Field(min_length=1)]


_GRAPH = TypeAdapter(GraphFile)


def read(document: dict[str, Any]) -> Graph:
    """The graph that a document describes."""
    file = validated(_GRAPH, document)
    operations = [(place, operation) for place, node in enumerate(file.nodes) for operation in node.ops]
    check_op_count(len(operations))
    arguments = [*file.inputs, *file.parameters]
    dimensions = {size for argument in arguments for size in argument.shape if isinstance(size, str)}
    assembly = Assembly(map(_tensor, arguments), [node.name or node.ops[-1].output for node in file.nodes])

    def size_of(size: int | str) -> Size | None:
        if isinstance(size, str) and size not in dimensions:
            raise InputError(f"no input has a dimension called {size!r}")
        return symbol(size) if isinstance(size, str) else None if size == -1 else size

    def translate(number: int, call: Call) -> Tensor:
        operation = operations[number][1]
        call.attributes = stated = operation.model_extra or {}
        call.dtype = operation.dtype and known_dtype(operation.dtype)
        call.shape = None if operation.shape is None else tuple(map(size_of, operation.shape))
        if operation.op == "Cast" and not call.dtype:
            raise InputError("it needs a dtype")
        result = VOCABULARY[operation.op](call)
        if unknown := stated.keys() - call.asked:
            raise InputError(f"it has no attribute {min(unknown)!r:.60}; it takes {sorted(call.asked) or 'none'}")
        return as_declared(call, result)

    statements = [Statement(it.op, [*map(_operand, it.inputs)], it.output, place) for place, it in operations]
    assembly.add_all(statements, file.outputs, translate)
    return assembly.finish([assembly.tensors[name] for name in file.outputs])


def _tensor(argument: Argument) -> Tensor:
    shape = tuple(symbol(size) if isinstance(size, str) else size for size in argument.shape)
    try:
        return Tensor(argument.name, known_dtype(argument.dtype), shape)
    except InputError as error:
        raise InputError(f"input {argument.name!r}: {error}") from None


def _operand(operand: str | float | Constant) -> str | Literal:
    if isinstance(operand, Constant):
        return Literal(operand.value, operand.dtype)
    return operand if isinstance(operand, str) else Literal(operand)
