"""Reads MindSpore's description of one fused kernel, in either version."""

from typing import Annotated, Any, NotRequired

from pydantic import BeforeValidator, Field, StrictInt, TypeAdapter
from typing_extensions import TypedDict

from kernelyard.backends.errors import InputError
from kernelyard.backends.ir.graph import Graph, Tensor
from kernelyard.backends.ir.sizes import Dynamic, Size
from kernelyard.orchestrator.importers.assembly import Assembly, Statement, as_declared
from kernelyard.orchestrator.importers.call import Call, Literal, known_dtype
from kernelyard.orchestrator.importers.documents import check_op_count, validated
from kernelyard.orchestrator.importers.symbols import Symbols
from kernelyard.orchestrator.importers.vocabulary import VOCABULARY


class _Tensor(TypedDict):
    tensor_name: str
    data_type: str
    shape: list[StrictInt]
    format: NotRequired[str]
    symbolic_shape: NotRequired[list[str]]
    value: NotRequired[Any]


class _Attribute(TypedDict):
    name: str
    value: NotRequired[Any]


class _Op(TypedDict):
    name: str
    attr: NotRequired[Annotated[list[_Attribute], BeforeValidator(lambda given: given or [])]]
    input_desc: list[list[_Tensor]] | None
    output_desc: list[_Tensor]


class _Description(TypedDict):
    op: NotRequired[str]
    input_desc: NotRequired[list[list[_Tensor]] | None]
    op_desc: list[_Op]
    output_desc: Annotated[list[_Tensor], Field(min_length=1)]
    symbol_calc_expr: NotRequired[dict[str, str] | None]
    target_info: NotRequired[dict[str, Any] | None]
    version: NotRequired[Annotated[int, Field(ge=1, le=2)]]


_DESCRIPTION = TypeAdapter(_Description)
_PANELS = {"sse": 12, "avx": 24, "avx512": 48}
_PLAIN_LAYOUTS = {"DefaultFormat", "ND", "NCHW", "NHWC", "NCDHW", "NDHWC"}
# Other ops take the shapes as they stand, so they mean the same in any layout that all their operands share.
_LAYOUT_MATTERS = {"MatMul", "BatchMatMul", "Conv2D", "Gather", "OneHot", "Concat"}
_WRITES = ("Assign", "InplaceAssign")


def read(document: dict[str, Any], name: str) -> Graph:
    """The description as a graph of one node, called `name` unless it names itself."""
    if isinstance(document.get("op_desc"), list):
        check_op_count(len(document["op_desc"]))
    return _Reader(validated(_DESCRIPTION, document), name).graph()


def _flat(groups: list[list[_Tensor]] | None) -> list[_Tensor]:
    return [tensor for group in groups or () for tensor in group]


def _operand(tensor: _Tensor) -> str | Literal:
    if "value" in tensor:
        return Literal(tensor["value"], tensor["data_type"], tuple(tensor["shape"]))
    return tensor["tensor_name"]


def _names(tensor: _Tensor) -> list[str]:
    """A name for each dimension; one of its own where the file gives none."""
    given = tensor.get("symbolic_shape", [])
    return [
        given[axis]
        if len(given) == len(tensor["shape"]) and given[axis].isidentifier()
        else f"{tensor['tensor_name']}[{axis}]"
        for axis in range(len(tensor["shape"]))
    ]


class _Reader:
    def __init__(self, description: _Description, name: str) -> None:
        self._description = description
        self._symbols = Symbols(description.get("symbol_calc_expr") or {})
        self._declared = {tensor["tensor_name"]: tensor for tensor in _flat(description.get("input_desc"))}
        self._assembly = Assembly(map(self._input, _flat(description.get("input_desc"))), [description.get("op", name)])
        self._meaningless: set[str] = set()

    def graph(self) -> Graph:
        ops, outputs = self._description["op_desc"], self._description["output_desc"]
        for op in ops:
            if len(op["output_desc"]) != 1 and op["name"] in VOCABULARY:
                raise InputError(f"{op['name']} has {len(op['output_desc'])} outputs, not 1")
        statements = [
            Statement(
                op["name"],
                [*map(_operand, _flat(op["input_desc"]))],
                "".join(y["tensor_name"] for y in op["output_desc"][:1]),
            )
            for op in ops
        ]
        self._assembly.add_all(statements, [tensor["tensor_name"] for tensor in outputs], self._translate)
        results = [self._output(tensor) for tensor in outputs]
        fake = frozenset(
            y for y, stated in zip(results, outputs, strict=True) if stated["tensor_name"] in self._meaningless
        )
        return self._assembly.finish(results, fake)

    def _input(self, tensor: _Tensor) -> Tensor:
        shape: list[Size] = list(tensor["shape"])
        try:
            if -2 in shape:
                raise InputError("a dynamic rank (-2) is not supported")
            if -1 in shape:
                shape = [
                    self._symbols.of_input(name) if n == -1 else n
                    for n, name in zip(shape, _names(tensor), strict=True)
                ]
            return Tensor(tensor["tensor_name"], known_dtype(tensor["data_type"]), tuple(shape))
        except InputError as error:
            raise InputError(f"input {tensor['tensor_name']!r}: {error}") from None

    def _output(self, stated: _Tensor) -> Tensor:
        self._check_use(stated)
        name = stated["tensor_name"]
        tensor = self._assembly.tensors[name]
        if name not in self._meaningless:
            return tensor
        sizes = zip(stated["shape"], _names(stated), strict=True)
        shape = tuple(self._symbols.known(symbol) or 1 if size == -1 else size for size, symbol in sizes)
        return Tensor(name, known_dtype(stated["data_type"]), shape)

    def _check_use(self, use: _Tensor) -> None:
        definition = self._declared[use["tensor_name"]]
        if use["shape"] != definition["shape"] or use["data_type"] != definition["data_type"]:
            as_used, as_defined = (f"{tensor['data_type']:.40}{tensor['shape']}" for tensor in (use, definition))
            raise InputError(f"the tensor {use['tensor_name']!r} is used as {as_used}, but is defined as {as_defined}")

    def _translate(self, number: int, call: Call) -> Tensor:
        op = self._description["op_desc"][number]
        name, operands, declared = op["name"], _flat(op["input_desc"]), op["output_desc"][0]
        for operand in operands:
            if "value" not in operand:
                self._check_use(operand)
        self._declared[call.output] = declared
        call.attributes = self._attributes(op, [*operands, declared])
        call.dtype, call.shape = known_dtype(declared["data_type"]), tuple(declared["shape"])
        dynamic = -1 in declared["shape"]
        if dynamic:
            find = self._symbols.derived if name in ("Reshape", "BroadcastTo") else self._symbols.known
            call.shape = tuple(
                find(symbol) if n == -1 else n for n, symbol in zip(declared["shape"], _names(declared), strict=True)
            )
        result = VOCABULARY[name](call)
        if name in _WRITES and (
            call.attribute("fake_output", bool, False) or (call.shape == (1,) and result.size != 1)
        ):
            self._meaningless.add(call.output)
        else:
            result = as_declared(call, result)
        for symbol, size in zip(_names(declared) if dynamic else (), result.shape, strict=False):
            if isinstance(size, Dynamic):
                self._symbols.learn(symbol, size)
        return result

    def _attributes(self, op: _Op, tensors: list[_Tensor]) -> dict[str, Any]:
        """The op's attributes, and what the rest of the description says about it."""
        attributes = {attribute["name"]: attribute.get("value") for attribute in op.get("attr") or ()}
        layouts = [tensor.get("format", "DefaultFormat") for tensor in tensors]
        if special := set(layouts) - _PLAIN_LAYOUTS:
            shaped = {
                layout
                for layout, x in zip(layouts, tensors, strict=True)
                if x["shape"] not in ([], [1]) and "value" not in x
            }
            alike = all(x["shape"] in ([], [1], tensors[-1]["shape"]) for x in tensors)
            if op["name"] in _LAYOUT_MATTERS or (len(shaped) > 1 and not alike and op["name"] != "Reshape"):
                raise InputError(f"the layout {min(special):.40} is not supported for this op")
        if op["name"] == "Conv2D":
            attributes["layouts"] = ["NHWC" if layout == "NHWC" else "NCHW" for layout in (*layouts[:2], layouts[-1])]
        if attributes.get("pack_b"):
            feature = str((self._description.get("target_info") or {}).get("feature"))
            if feature not in _PANELS:
                raise InputError(
                    f"pack_b needs target_info.feature to be one of {', '.join(_PANELS)}, not {feature:.40}"
                )
            attributes["panel"] = _PANELS[feature]
        return attributes
