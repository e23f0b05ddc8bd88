"""Tensors, ops, fused nodes and graphs. All are immutable, and compare by identity."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import field
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import ITEMSIZE, numpy_dtype
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.ir.ops import PRIMITIVES, ROLE_DTYPES, Kind
from kernelyard.backends.ir.sizes import Resolved, Shape, Size
from kernelyard.lazy import NamedTuple, dataclass

MAX_RANK = 16
MAX_BYTES = 2**48


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    """A dense row-major array. A constant has a `value`: of its shape, or without axes if all elements are alike."""

    name: str
    dtype: str
    shape: Shape
    value: Array | None = None
    size: Size = field(init=False)

    def __post_init__(self) -> None:
        shape = self.shape
        object.__setattr__(self, "size", size := math.prod(shape))
        is_usual = type(size) is int and 0 < size * ITEMSIZE[self.dtype] <= MAX_BYTES and len(shape) <= MAX_RANK
        if not is_usual or (shape and min(shape) < 0):  # type: ignore[operator, type-var]
            check_limits(self.dtype, shape)
        if self.dtype == "bfloat16":
            numpy_dtype(self.dtype)  # from here on, NumPy takes the name

    @property
    def is_scalar(self) -> bool:
        """Whether this is a constant with one value throughout."""
        return self.value is not None and self.value.ndim == 0

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def check_limits(dtype: str, shape: Shape) -> None:
    """Refuse a tensor whose offsets might not fit in 64 bits."""
    if len(shape) > MAX_RANK:
        raise InputError(f"a tensor has {len(shape)} axes; the limit is {MAX_RANK}")
    extent = ITEMSIZE[dtype]
    for size in shape:
        extent *= max((size if isinstance(size, int) else size.coefficient) or 1, 0)
    if not 0 < extent <= MAX_BYTES:
        raise InputError(f"a tensor of {dtype}{list(shape)} has a negative size or is past the limit of 2^48 bytes")


@dataclass(frozen=True, eq=False, slots=True)
class Origin:
    """An op as the user stated it, which may have become many primitives."""

    name: str
    node: str = ""
    """The model's name for it, unless that is the name of its results."""


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """One application of a primitive."""

    name: str
    inputs: tuple[Tensor, ...]
    attributes: Mapping[str, Any]
    output: Tensor
    origin: Origin | None = None

    @property
    def kind(self) -> Kind:
        return PRIMITIVES[self.name].kind

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (self.output,)

    def attributes_at(self, sizes: Resolved) -> Mapping[str, Any]:
        """The attributes, with dynamic sizes resolved."""
        return {name: sizes.within(value) for name, value in self.attributes.items()}


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Composite(Op):
    """A library op that is still whole. Its `body` is what it means: ops that make its outputs from its inputs."""

    body: tuple[Op, ...]
    more_outputs: tuple[Tensor, ...] = ()

    @property
    def kind(self) -> Kind:
        return Kind.COMPOSITE

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.output, *self.more_outputs


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Control(Op):
    """An op that the plan carries out, with no kernel; `control.py` has them. Its `output` is only a name.

    These ops keep their order. An op that uses a late size comes after the one that defines it.
    """

    results: tuple[Tensor, ...] = ()
    bodies: tuple[Graph, ...] = ()

    @property
    def kind(self) -> Kind:
        return Kind.CONTROL

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return self.results


def primitives(ops: Iterable[Op]) -> Iterator[Op]:
    """The ops, with each composite's body in its place."""
    for op in ops:
        if isinstance(op, Composite):
            yield from primitives(op.body)
        else:
            yield op


def apply(name: str, inputs: Sequence[Tensor], output: str, origin: Origin | None = None, **attributes: Any) -> Op:
    """The op `name` on `inputs`, with its result's dtype and shape worked out and checked."""
    primitive = PRIMITIVES[name]
    roles = "x" * max(len(inputs), 1) if primitive.operands == "*" else primitive.operands
    if primitive.quantised and len(inputs) == len(primitive.quantised):
        roles = primitive.quantised
    if len(inputs) != len(roles):
        raise InputError(f"it takes {len(roles)} input(s), not {len(inputs)}")
    data = inputs[roles.index("x")].dtype
    for role, tensor in zip(roles, inputs, strict=True):
        if tensor.dtype not in ROLE_DTYPES.get(role, primitive.dtypes):
            raise InputError(f"it does not take {tensor.dtype} for its input {tensor.name!r}")
        if role == "x" and tensor.dtype != data:
            raise InputError(f"its inputs mix {data} and {tensor.dtype}; cast one to the other")
    shape = primitive.shape(*[tensor.shape for tensor in inputs], **attributes)
    dtype = primitive.result or attributes.get("dtype", data)
    if "dtype" in attributes and dtype not in primitive.dtypes:
        raise InputError(f"it does not give {dtype}")
    return Op(name, tuple(inputs), attributes, Tensor(output, dtype, shape), origin)


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """A fused node: ops in topological order, meant to become one kernel. It never changes its inputs."""

    name: str
    ops: tuple[Op, ...]
    outputs: tuple[Tensor, ...]
    device: int | None = None
    """Its place among the graph's `shares`, if it is one part of some work that devices do at the same time."""


def fused_nodes(groups: Sequence[tuple[str, Sequence[Op]]], results: Iterable[Tensor]) -> list[Node]:
    """Nodes from named groups of ops, all in topological order, without the ops that no result needs."""
    wanted = {tensor: rank for rank, tensor in enumerate(results)}
    nodes = []
    for name, ops in reversed(groups):
        outputs = tuple(sorted((y for op in ops for y in op.outputs if y in wanted), key=wanted.__getitem__))
        live = []
        for op in reversed(ops):
            if not wanted.keys().isdisjoint(op.outputs) or isinstance(op, Control):
                live.append(op)
                for tensor in op.inputs:
                    wanted.setdefault(tensor, len(wanted))
        if live:
            nodes.append(Node(name, tuple(reversed(live)), outputs))
    return nodes[::-1]


class Guards(NamedTuple):
    """What makes a call an error, though its arguments have the right shapes."""

    limits: tuple[tuple[Size, str], ...] = ()
    """Sizes that must not be positive, each with its error."""
    flag: Tensor | None = None
    """An int32 scalar that a node makes: 0, or which of the `messages` is the error, counting from 1."""
    messages: tuple[str, ...] = ()

    @property
    def flags(self) -> tuple[Tensor, ...]:
        """The flag, if there is one."""
        return (self.flag,) if self.flag else ()


@dataclass(frozen=True, eq=False)
class Graph:
    """Fused nodes in topological order.

    `updates` gives the new value of each input that is assigned. Every op sees the old value, so ops can be reordered
    and nodes split freely. Each output and update is a tensor of its own, made by a node, except the `placeholders`:
    outputs that hold a place and mean nothing.
    """

    inputs: tuple[Tensor, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Tensor, ...]
    updates: Mapping[Tensor, Tensor]
    placeholders: frozenset[Tensor] = frozenset()
    fused: bool = True
    """False if the nodes mean nothing yet, and it is for us to decide what is fused."""
    shares: tuple[int, ...] = ()
    """Each device's share of the machine, if nodes are placed on devices."""
    guards: Guards = field(default_factory=Guards)

    @property
    def ops(self) -> list[Op]:
        return [op for node in self.nodes for op in node.ops]

    @property
    def results(self) -> list[Tensor]:
        """What the nodes must make: the outputs, placeholders aside, the updates and the flag."""
        stated = (*self.outputs, *self.updates.values(), *self.guards.flags)
        return [tensor for tensor in stated if tensor not in self.placeholders]
