"""What the rule of an ONNX op writes with: the op library, and the values that are known before a run."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import FLOATS, computed_in
from kernelyard.backends.ir.graph import Op, Origin, Tensor
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.ir.randomness import KEY
from kernelyard.backends.ir.sizes import Dynamic, Size, is_late
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.frontends.onnx.package import ValueInfoProto
from kernelyard.orchestrator.frontends.onnx.tracing.guards import GuardWriter
from kernelyard.orchestrator.frontends.onnx.tracing.propagation import PropagatingCall
from kernelyard.orchestrator.frontends.onnx.tracing.ranges import Range
from kernelyard.orchestrator.frontends.onnx.tracing.unread import Unread, elements
from kernelyard.orchestrator.ops.call import axis_of
from kernelyard.orchestrator.ops.control import name_size, read_sizes, true_places
from kernelyard.orchestrator.ops.expression import Value, Writer

Listed = Value | Sequence[Any] | int | None
"""An input that older opsets give as an attribute."""

_LONGEST_LATE_SIZE = 100
MOST_AXIS_CHOICES = 64


class NeedsValues(InputError):
    """The model can be built only for given values of the `inputs`."""

    def __init__(self, message: str, inputs: frozenset[str]) -> None:
        super().__init__(message)
        self.inputs = inputs


class NeedsDecision(NeedsValues):
    """A rank depends on this truth, so what follows must be written once for each answer."""

    def __init__(self, message: str, truth: Size) -> None:
        super().__init__(message, frozenset())
        self.truth = truth
        self.nested = False
        """Whether it has left the graph in which it came up."""


class NeedsAxis(NeedsValues):
    """An axis depends on this truth, so its node must be written once for each answer."""

    def __init__(self, unknown: NeedsValues, truth: Size) -> None:
        super().__init__(str(unknown), unknown.inputs)
        self.truth = truth


class PastLimit(InputError):
    """The model is too large to read."""


class Subgraph(NamedTuple):
    """`write` takes its inputs and gives its outputs, which the model declares as `outputs`."""

    write: Callable[..., list[Any]]
    outputs: Sequence[ValueInfoProto]


class ModelWriter(Writer):
    """One serves a whole model. `version` and `results` are those of the node at hand.

    What decides a shape or a branch is left to each call, unless the caller can build it in: that goes for the values
    of the inputs in `fixable`, and without `control` for everything.
    """

    def __init__(self, inputs: Collection[Tensor] = (), fixable: Collection[str] = (), control: bool = True) -> None:
        self._inputs, self._fixable, self.control = set(inputs), set(fixable), control
        self.decided: dict[Size, bool] = {}
        """The truths whose answers are known here."""
        self.trips: tuple[Size, ...] = ()
        """The trip's number in each loop that is being written, and is not unrolled."""
        self.read: set[Size] = set()
        """The sizes that have been read from data, and may be anything."""
        self._sizes_in: dict[Tensor, list[Size]] = {}
        self._names: dict[Size, Size] = {}
        self._places: dict[Tensor, Value] = {}
        self.call = PropagatingCall([], {}, "")
        super().__init__(self.call)
        self.guards = GuardWriter(self, self.call)
        self.node = ""
        """The name of the node at hand."""
        self.version = 0
        """The opset that last changed the op."""
        self.results = 0
        """How many outputs the node has."""
        self.draws = 0
        """How many nodes have asked for the random key."""

    def random_key(self) -> Value:
        self.draws += 1
        return Value(self, KEY)

    def op(self, name: str, /, *operands: Any, **attributes: Any) -> Any:
        self.call.origin = Origin(name, self.node)
        return super().op(name, *operands, **attributes)

    @contextmanager
    def body(self) -> Iterator[list[Op]]:
        """What is learnt meanwhile is forgotten after."""
        outer = self.decided, self._sizes_in, self._names, self._places, self.trips
        self.decided, self._sizes_in = dict(self.decided), dict(self._sizes_in)
        self._names, self._places = dict(self._names), dict(self._places)
        try:
            with super().body() as ops, self.guards.body():
                yield ops
        finally:
            self.decided, self._sizes_in, self._names, self._places, self.trips = outer

    def decision(self, truth: Size) -> bool | None:
        """A truth's answer, if it is known here."""
        return bool(truth) if isinstance(truth, int) else self.decided.get(truth)

    def peek(self, x: Value) -> Array | None:
        """The numbers in a value, if they are the same in every run."""
        contents = self.call.contents(x.tensor)
        return None if contents is None or contents.dtype == object else contents

    def known(self, x: Listed) -> list[Any]:
        """The elements of a value that decides a shape: numbers, dynamic sizes, and `Unread`s for what data decides."""
        if not isinstance(x, Value):
            return [] if x is None else [x] if isinstance(x, int) else list(x)
        contents = np.zeros(0) if x.tensor.size == 0 else self.call.contents(x.tensor)
        if contents is not None and contents.dtype != object:
            return list(contents.ravel().tolist())
        if not all(isinstance(size, int) for size in x.shape):
            raise self._unknown(x.tensor)
        found = elements(self.call, x.tensor)
        if any(isinstance(it, Unread) for it in found) and (self._fixable or not self.control):
            error = self._unknown(x.tensor)
            if not self.control or (isinstance(error, NeedsValues) and error.inputs and error.inputs <= self._fixable):
                raise error
        return found

    def sizes(self, x: Listed) -> list[Any]:
        """As `known`, with late sizes for what data decides. A float among those is truncated."""
        return [self._read(it.tensor)[it.place] if isinstance(it, Unread) else it for it in self.known(x)]

    def lengths(self, x: Value) -> list[Size]:
        """The elements of integers that cannot be negative."""
        return self.sizes(x) if self.call.contents(x.tensor) is not None else read_sizes(self, x)

    def _read(self, tensor: Tensor) -> list[Size]:
        if tensor not in self._sizes_in:
            signed = tensor.dtype in FLOATS or (
                tensor.dtype != "bool" and not self.algebra.at_least(self.guards.ranges.of(tensor).low, 0)
            )
            self._sizes_in[tensor] = read_sizes(self, Value(self, tensor), signed)
            self.read.update(self._sizes_in[tensor])
        return self._sizes_in[tensor]

    def numbers(self, x: Listed) -> list[Any]:
        """The elements of a value that must be the same in every run."""
        found = self.known(x)
        if isinstance(x, Value) and any(isinstance(it, Dynamic | Unread) for it in found):
            raise self._unknown(x.tensor)
        return found

    def axes(self, x: Listed, rank: int) -> list[int]:
        """The axes that a value lists, counted from 0."""
        found = self.known(x)
        left_open = sum(isinstance(it, Dynamic | Unread) for it in found)
        if not left_open or not isinstance(x, Value):
            return [axis_of(axis, rank) for axis in found]
        unknown = self._unknown(x.tensor)
        if not self.control or rank**left_open > MOST_AXIS_CHOICES or not isinstance(unknown, NeedsValues):
            raise unknown
        axes = [self._axis(stated, rank, unknown) for stated in self.sizes(x)]
        if len(set(axes)) < len(axes):
            raise InputError("an axis is listed twice")
        return axes

    def _axis(self, stated: Size, rank: int, unknown: NeedsValues) -> int:
        place = stated + rank * self.algebra.less(stated, 0)
        for axis in range(rank):
            if (differs := self.decision(truth := self.algebra.differ(place, axis))) is None:
                raise NeedsAxis(unknown, truth)
            if not differs:
                return axis
        raise InputError(f"an axis is out of range for {rank} axes")

    def true_places(self, x: Value) -> Value:
        """The flat places of the elements that are not zero. One mask gives one size, however often it is used."""
        if (known := self.peek(x)) is not None:
            return self.constant(np.flatnonzero(known), "int64")
        if x.tensor not in self._places:
            flat = self.reshape(x, [x.tensor.size])
            places = self._places[x.tensor] = true_places(self, flat if x.dtype == "bool" else flat != 0)
            self.guards.ranges.known[places.tensor] = Range(0, x.tensor.size + -1)
        return self._places[x.tensor]

    def shortened(self, x: Value) -> Any:
        """With a name in place of each long late size. Otherwise each slice of a slice would multiply its length."""
        for size in x.shape:
            if is_late(size) and size not in self._names and len(str(size)) > _LONGEST_LATE_SIZE:
                self._names[size] = name_size(self, size)
        return self.reshape(x, [self._names.get(size, size) for size in x.shape]) if self._names else x

    def vector(self, sizes: Sequence[Size]) -> Any:
        """Sizes as int64 data."""
        if not any(isinstance(size, Dynamic) for size in sizes):
            return self.constant(sizes, "int64")
        return self.Concat(*(self.count(1, size) for size in sizes))

    def joined(self, parts: Sequence[Value], axis: int = 0) -> Any:
        filled = [x for x in parts if x.shape[axis] != 0] or [parts[0]]
        return self.Concat(*filled, axis=axis) if len(filled) > 1 else filled[0]

    def static(self, size: Size, what: str) -> int:
        if isinstance(size, Dynamic):
            raise NeedsValues(f"{what} must be static, but is {size!s:.80}; export with that axis fixed", frozenset())
        return size

    def _unknown(self, tensor: Tensor) -> InputError:
        sources = {tensor}
        for op in reversed(self.call.makers.values()):
            if op.output in sources:
                sources.update(op.inputs)
        if KEY in sources:
            return InputError(f"{tensor.name!r:.80} must be known to build it, but is random")
        names = frozenset(x.name for x in sources if x in self._inputs)
        cause = (
            f"the data in {', '.join(map(repr, sorted(names)[:4]))}"
            if names
            else "a dynamic size, a loop or a large tensor"
        )
        advice = "make it a constant" if names else "export with fixed shapes"
        return NeedsValues(f"{tensor.name!r:.80} must be known to build it, but depends on {cause}; {advice}", names)

    def before_casts(self, tensor: Tensor) -> Tensor:
        """The tensor that only went to and from a 16-bit float to give this one."""
        op = self.call.makers.get(tensor)
        if op and op.name == "Cast" and computed_in(op.inputs[0].dtype) == computed_in(tensor.dtype):
            return self.before_casts(op.inputs[0])
        return tensor

    def maker(self, tensor: Tensor, primitive: str) -> Op | None:
        """The op that made a tensor, if it is that primitive."""
        op = self.call.makers.get(self.before_casts(tensor))
        return op if op and op.name == primitive else None

    def number(self, size: Size, dtype: str) -> Any:
        """A size as a scalar."""
        return self.cast(self.Position(shape=[], offset=size), dtype)

    def expand(self, x: Value, shape: Sequence[Size]) -> Any:
        return super().expand(Value(self, self.call.tied(x.tensor, [tuple(shape)])), shape)
