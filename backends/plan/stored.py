"""Plans as JSON documents. docs/bundles.md gives the form, which bundles hold and later releases must read."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np

from kernelyard.backends.ir.dtypes import STORABLE, numpy_dtype
from kernelyard.backends.ir.graph import Op, Tensor
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.ir.ops import PRIMITIVES
from kernelyard.backends.ir.sizes import FUNCTIONS, Dynamic, Size, Symbol
from kernelyard.backends.loops import kernel
from kernelyard.backends.plan.devices import MOST_DEVICES
from kernelyard.backends.plan.instructions import (
    ORDER,
    CheckFlag,
    CheckShapes,
    CheckSize,
    Copy,
    CopyRow,
    Instruction,
    Jump,
    Launch,
    Plan,
    ReadSizes,
    Require,
    Reserve,
    SetSizes,
)

T = TypeVar("T")

Place = Callable[[Tensor, Array], Any]
"""Keeps a constant's dense value, and gives a JSON value that says where."""
Fetch = Callable[[Any], Array]
"""The bytes from such a place on."""

MALFORMED = (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError)
"""What reading a document of the wrong form raises."""

# Records go by the names of their types and fields, so a field that is added with a default leaves old ones readable.
_RECORDS = {name: it for name, it in vars(kernel).items() if isinstance(it, type) and issubclass(it, tuple)}


def write(plan: Plan, place: Place) -> dict[str, Any]:
    """The document for a plan."""
    numbers: dict[Dynamic, int] = {}
    sizes: list[Any] = []

    def plain(value: Any) -> Any:
        if isinstance(value, Dynamic):
            if value not in numbers:
                factors = [[it.spelling, it.function, plain(it.arguments)] for it in value.symbols]
                numbers[value] = len(sizes)
                sizes.append([value.coefficient, factors])
            return {"size": numbers[value]}
        if hasattr(value, "_fields"):
            return {"record": type(value).__name__, "fields": dict(zip(value._fields, map(plain, value), strict=True))}
        if isinstance(value, tuple):
            return [item if type(item) is int else plain(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    def tensor(x: Tensor) -> dict[str, Any]:
        return {"name": x.name, "dtype": x.dtype, "shape": plain(x.shape)}

    def constant(x: Tensor) -> dict[str, Any]:
        value = np.require(x.value, numpy_dtype(x.dtype), "C")
        return tensor(x) | {"stored": list(value.shape), "at": place(x, value)}

    def instruction(it: Instruction) -> dict[str, Any]:
        match it:
            case Launch(name, slots, nests, numbers, device, note):
                given = {"nests": plain(nests)} if nests else {"numbers": plain(numbers)}
                return {"do": "launch", "kernel": name, "slots": list(slots), "device": device, "note": note} | given
            case Copy(to, source, size):
                return {"do": "copy", "to": to, "from": source, "bytes": plain(size)}
            case CheckShapes(op):
                rule = {"op": op.name, "attributes": {name: plain(value) for name, value in op.attributes.items()}}
                shapes = {"operands": [plain(x.shape) for x in op.inputs], "result": tensor(op.output)}
                return {"do": "check_shapes"} | rule | shapes
            case CheckSize(size, message):
                return {"do": "check_size", "size": plain(size), "message": message}
            case CheckFlag(slot, messages):
                return {"do": "check_flag", "slot": slot, "messages": list(messages)}
            case ReadSizes(slot, names):
                return {"do": "read_sizes", "slot": slot, "names": list(names)}
            case SetSizes(names, values):
                return {"do": "set_sizes", "names": list(names), "sizes": plain(values)}
            case Require(excess, message):
                return {"do": "require", "size": plain(excess), "message": message}
            case Jump(target, unless):
                return {"do": "jump", "to": target, "unless": plain(unless)}
            case Reserve(slot, size):
                return {"do": "reserve", "slot": slot, "bytes": plain(size)}
            case CopyRow(to, source, size, row):
                return {"do": "copy_row", "to": to, "from": source, "bytes": plain(size), "row": plain(row)}

    return {
        "sizes": sizes,
        "inputs": list(map(tensor, plan.inputs)),
        "outputs": list(map(tensor, plan.outputs)),
        "constants": list(map(constant, plan.constants)),
        "temporaries": plain(plan.temporaries),
        "assigned": sorted(plan.assigned),
        "placeholders": sorted(plan.placeholders),
        "kernels": {name: plain(nests) for name, nests in plan.kernels.items()},
        "shares": list(plan.shares),
        "instructions": list(map(instruction, plan.instructions)),
        "notes": plan.notes,
    }


def read(document: Any, fetch: Fetch) -> Plan:
    """The plan in a document. Its constants are views of what is fetched. Raises one of `MALFORMED`."""
    return _Reader(document, fetch).plan()


def from_version_1(document: Any) -> Any:
    """Today's document for that of a bundle of version 1, which has a list for each kind of instruction."""
    checks = [{"do": "check_shapes", **it} for it in document["checks"]]
    launches = [{"do": "launch", **it} for it in document["launches"]]
    copies = [{"do": "copy", "to": to, "from": source, "bytes": size} for to, source, size in document["copies"]]
    return document | {"instructions": [*checks, *launches, *copies]}


def exactly(kind: type[T], value: Any) -> T:
    """A value of a document, which must be of this type."""
    if type(value) is not kind:
        raise TypeError(f"{value!r:.40} is not of type {kind.__name__}")
    return value


def _below(count: int, numbers: Iterable[Any]) -> tuple[int, ...]:
    for number in numbers:
        if type(number) is not int or not 0 <= number < count:
            exactly(int, number)
            raise IndexError(f"one of {numbers!r:.40} is not below {count}")
    return tuple(numbers)


def _shares(stated: Any) -> tuple[int, ...]:
    """A plan for one device has none."""
    shares = _below(2**31, stated)
    if len(shares) > MOST_DEVICES:
        raise ValueError(f"the plan has shares for {len(shares)} devices; the limit is {MOST_DEVICES}")
    if 0 in shares:
        raise ValueError(f"device {shares.index(0)} has a share of 0; each needs 1 or more")
    return shares


class _Reader:
    def __init__(self, document: Any, fetch: Fetch) -> None:
        self._document, self._fetch = document, fetch
        self._slots = sum(len(document[part]) for part in ("inputs", "outputs", "constants", "temporaries"))
        self._slots += sum(it["do"] == "check_flag" for it in document["instructions"])
        self._names: set[str] = set()
        self._late: set[str] = set()
        self._dynamic: list[Dynamic] = []
        for coefficient, factors in document["sizes"]:
            self._dynamic.append(Dynamic(exactly(int, coefficient), tuple(self._symbol(*it) for it in factors)))

    def plan(self) -> Plan:
        document = self._document
        plan = Plan(
            instructions=tuple(map(self._instruction, document["instructions"])),
            inputs=tuple(map(self._tensor, document["inputs"])),
            outputs=tuple(map(self._tensor, document["outputs"])),
            constants=tuple(map(self._constant, document["constants"])),
            temporaries=self._sizes(document["temporaries"]),
            assigned=frozenset(_below(len(document["inputs"]), document["assigned"])),
            placeholders=frozenset(_below(len(document["outputs"]), document["placeholders"])),
            kernels={name: self._value(nests) for name, nests in document["kernels"].items()},
            shares=_shares(document["shares"]),
            notes=exactly(str, document.get("notes", "")),
        )
        given = {str(size) for x in (*plan.inputs, *plan.constants) for size in x.shape}
        if unknown := self._names - given - self._late:
            raise ValueError(f"no input has the dimension {min(unknown)!r}")
        fixed = (CheckShapes, CheckSize, CheckFlag) if plan.has_control else ORDER
        if (ranks := [ORDER.index(type(it) if type(it) in fixed else Launch) for it in plan.instructions]) != sorted(
            ranks
        ):
            raise ValueError("the instructions are out of order")
        for slot, check in enumerate(plan.only(CheckFlag), len(plan.inputs) + len(plan.outputs)):
            if check.slot != slot:
                raise ValueError(f"slot {check.slot} is not the next flag")
        return plan

    def _instruction(self, stated: Any) -> Instruction:
        match stated["do"]:
            case "launch":
                return self._launch(stated)
            case "copy":
                to, source = _below(self._slots, [stated["to"], stated["from"]])
                return Copy(to, source, *self._sizes([stated["bytes"]]))
            case "check_shapes":
                return CheckShapes(self._op(stated))
            case "check_size":
                return CheckSize(self._sizes([stated["size"]])[0], exactly(str, stated["message"]))
            case "check_flag":
                return CheckFlag(exactly(int, stated["slot"]), tuple(exactly(str, it) for it in stated["messages"]))
        return self._control(stated)

    def _control(self, stated: Any) -> Instruction:
        match stated["do"]:
            case "read_sizes":
                return ReadSizes(_below(self._slots, [stated["slot"]])[0], self._late_names(stated["names"]))
            case "set_sizes":
                return SetSizes(self._late_names(stated["names"]), self._sizes(stated["sizes"]))
            case "require":
                return Require(self._sizes([stated["size"]])[0], exactly(str, stated["message"]))
            case "jump":
                [target] = _below(len(self._document["instructions"]) + 1, [stated["to"]])
                return Jump(target, *self._sizes([stated["unless"]]))
            case "reserve":
                return Reserve(_below(self._slots, [stated["slot"]])[0], *self._sizes([stated["bytes"]]))
            case "copy_row":
                to, source = _below(self._slots, [stated["to"], stated["from"]])
                return CopyRow(to, source, *self._sizes([stated["bytes"], stated["row"]]))
        raise ValueError(f"there is no instruction {stated['do']!r:.40}")

    def _late_names(self, names: Any) -> tuple[str, ...]:
        if not all(Symbol(exactly(str, name)).is_late for name in exactly(list, names)):
            raise ValueError(f"one of {names!r:.40} is not the name of a late size")
        self._late.update(names)
        return tuple(names)

    def _symbol(self, spelling: Any, function: Any, arguments: Any) -> Symbol:
        if function == "":
            self._names.add(exactly(str, spelling))
        elif function not in FUNCTIONS or len(arguments) < 2:
            raise ValueError(f"the size {spelling!r:.40} cannot be computed")
        return Symbol(exactly(str, spelling), function, self._sizes(arguments))

    def _sizes(self, sizes: Any) -> tuple[Size, ...]:
        return tuple([size if type(size) is int else self._dynamic[size["size"]] for size in exactly(list, sizes)])

    def _value(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self._value, value))
        if not isinstance(value, dict):
            return value
        if "size" in value:
            return self._dynamic[value["size"]]
        return _RECORDS[value["record"]](**{name: self._value(field) for name, field in value["fields"].items()})

    def _tensor(self, stated: Any, value: Array | None = None) -> Tensor:
        return Tensor(exactly(str, stated["name"]), stated["dtype"], self._sizes(stated["shape"]), value)

    def _constant(self, stated: Any) -> Tensor:
        if stated["dtype"] not in STORABLE:
            raise KeyError(stated["dtype"])
        value: Array = np.ndarray(stated["stored"], numpy_dtype(stated["dtype"]), self._fetch(stated["at"]))
        constant = self._tensor(stated, value)
        if value.ndim and value.shape != constant.shape:
            pairs = zip(value.shape, constant.shape, strict=True)
            if any(isinstance(size, int) and size != stored for stored, size in pairs):
                raise ValueError(f"constant {constant.name!r} is stored in another shape")
        return constant

    def _launch(self, stated: Any) -> Launch:
        name, device = exactly(str, stated["kernel"]), stated["device"]
        nests, numbers = (
            (self._value(stated["nests"]), ()) if "nests" in stated else ((), self._sizes(stated["numbers"]))
        )
        if device is not None:
            _below(len(self._document["shares"]), [device])
        return Launch(name, _below(self._slots, stated["slots"]), nests, numbers, device, stated.get("note"))

    def _op(self, stated: Any) -> Op:
        result = self._tensor(stated["result"])
        operands = tuple(Tensor("", "bool", self._sizes(shape)) for shape in stated["operands"])
        attributes = {name: self._value(value) for name, value in stated["attributes"].items()}
        PRIMITIVES[stated["op"]].shape(*[x.shape for x in operands], **attributes)
        return Op(stated["op"], operands, attributes, result)
