"""Ops under the names and attributes that files use, so that reading them again gives the same ops."""

from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np

from kernelyard.backends.ir.graph import Graph, Op, Tensor
from kernelyard.backends.ir.ops import PREFIXED, Kind
from kernelyard.backends.ir.sizes import Dynamic
from kernelyard.lazy import NamedTuple


class SerialisedOp(NamedTuple):
    name: str
    inputs: tuple[Tensor, ...]
    attributes: dict[str, Any]


def plain(value: Any) -> Any:
    """A value in JSON's types. Dynamic sizes, and numbers that JSON lacks, become text."""
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, tuple | list | range):
        return [plain(item) for item in value]
    spelled = isinstance(value, Dynamic | complex) or (isinstance(value, float) and not np.isfinite(value))
    return repr(value) if spelled else value


def _reduction(op: Op) -> SerialisedOp:
    axes, keep_dims = op.attributes["axes"], op.attributes["keep_dims"]
    return SerialisedOp(
        op.name, op.inputs, {"axis": axes, "keep_dims": keep_dims} | ({} if axes else {"skip_mode": True})
    )


def _convolution(op: Op) -> SerialisedOp:
    attributes = dict(op.attributes)
    attributes["pad_list"] = attributes.pop("pads")
    return SerialisedOp(op.name, op.inputs, attributes)


_RULES: dict[str, Callable[[Op], SerialisedOp]] = {
    "Pad": lambda op: SerialisedOp("PadAkg", op.inputs[:1], {**op.attributes, "pad_val": op.inputs[1].value}),
    "UnPad": lambda op: SerialisedOp("UnPadAkg", op.inputs, dict(op.attributes)),
    "Position": lambda op: SerialisedOp(op.name, (), {**op.attributes, "dtype": op.output.dtype}),
    "Conv2D": _convolution,
}


def serialise(op: Op) -> SerialisedOp:
    """The op's name, inputs and attributes for a file."""
    rule = _reduction if op.kind is Kind.REDUCTION else _RULES.get(op.name)
    name, inputs, attributes = rule(op) if rule else (op.name, op.inputs, op.attributes)
    return SerialisedOp(
        "math." * (name in PREFIXED) + name, inputs, {key: plain(value) for key, value in attributes.items()}
    )


def unique_names(graph: Graph) -> dict[Tensor, str]:
    """A name for each tensor that is not a constant. Where several want one, inputs and then outputs come first."""
    names: dict[Tensor, str] = {}
    tensors = dict.fromkeys([*graph.inputs, *graph.outputs, *(y for op in reversed(graph.ops) for y in op.outputs)])
    taken, numbers = {tensor.name for tensor in tensors}, count(1)
    claimed: set[str] = set()
    for tensor in tensors:
        name = tensor.name
        while name in claimed or (name != tensor.name and name in taken):
            name = f"{tensor.name}_{next(numbers)}"
        claimed.add(name)
        names[tensor] = name
    return names
