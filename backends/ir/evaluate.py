"""What ops compute, in NumPy: the reference evaluator, and the constant folder."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.control import Branch, Choice, Loop, NameSize, ReadSizes, Require, has_control, operands
from kernelyard.backends.ir.dimensions import bind_dimensions, check_op, shape_at
from kernelyard.backends.ir.dtypes import FLOATS, name_of, numpy_dtype
from kernelyard.backends.ir.graph import Control, Graph, Op, Tensor, primitives
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.ir.ops import PRIMITIVES, Kind
from kernelyard.backends.ir.sizes import LARGEST_READ, Dynamic, Resolved, resolve
from kernelyard.lazy import dataclass

MOST_FOLDED = 2**16
"""Elements. A larger constant is made only from one that was as large."""

_MOST_TRIPS = 2000
_WIDEST = dict.fromkeys(FLOATS, "float64") | {"complex64": "complex128", "complex128": "complex128"}


def _widened(array: Array) -> Array:
    return array.astype(_WIDEST.get(name_of(array.dtype), array.dtype), copy=False)


def compute(op: Op, arrays: Sequence[Array], dimensions: dict[str, int]) -> Array:
    """One op's result, with floats in double precision."""
    numpy_dtype(op.output.dtype)  # from here on, NumPy takes the name
    attributes = op.attributes_at(Resolved(dimensions)) if dimensions else op.attributes
    return np.asarray(PRIMITIVES[op.name].meaning(*map(_widened, arrays), **attributes))


def fold(op: Op) -> Tensor | None:
    """A primitive's result as a constant, if its inputs are constants, no size is dynamic, and it is not too large."""
    values = [x.value for x in op.inputs if x.value is not None]
    if len(values) < len(op.inputs):
        return None
    steps = (*op.attributes.get("strides", ()), op.attributes.get("offset"))
    if any(isinstance(size, Dynamic) for size in (*op.output.shape, *steps)):
        return None
    uniform = all(value.ndim == 0 for value in values)
    if uniform and op.kind is Kind.VIEW:
        return replace(op.output, value=values[0])
    if op.name == "Reshape":
        return replace(op.output, value=values[0].reshape(op.attributes["shape"]))
    if not (uniform and op.kind is Kind.ELEMENTWISE):
        most = max(MOST_FOLDED, *(value.size for value in values))
        if any(isinstance(x.size, Dynamic) or x.size > most for x in (*op.inputs, op.output)):
            return None
        values = [np.broadcast_to(value, shape_at(x, {})) for value, x in zip(values, op.inputs, strict=True)]
    with np.errstate(all="ignore"):
        value = compute(op, values, {}).astype(op.output.dtype, order="C")
    return replace(op.output, value=value.reshape(()) if value.size == 1 else value)


class TooMuchWorkError(Exception):
    """Data asks the evaluator for more than it was told to do."""


def evaluate(
    graph: Graph, arguments: Sequence[Array], *, rounding: bool = True, most: int | None = None
) -> dict[Tensor, Array]:
    """The value of each of the graph's `results`. The arguments are not changed.

    Each op works in double precision. With `rounding` its result is then rounded to its dtype; without, only casts
    round. Where data decides the work, `most` limits a tensor's elements, and loops are limited too.
    """
    dimensions = bind_dimensions(graph, [argument.shape for argument in arguments])
    evaluator = _Evaluator(dimensions, rounding, has_control(graph), most)
    with np.errstate(all="ignore"):
        values = evaluator.graph(graph, dict(zip(graph.inputs, arguments, strict=True)))
        return {tensor: value.astype(tensor.dtype) for tensor, value in zip(graph.results, values, strict=True)}


@dataclass
class _Evaluator:
    """`dimensions` gains the late sizes as they become known."""

    dimensions: dict[str, int]
    rounding: bool
    checking: bool
    most: int | None
    trips: int = 0

    def graph(self, graph: Graph, given: Mapping[Tensor, Array]) -> list[Array]:
        ops, results, values = list(primitives(graph.ops)), graph.results, dict(given)
        uses = Counter([*results, *(tensor for op in ops for tensor in op.inputs)])

        def take(tensor: Tensor) -> Array:
            if tensor.value is not None:
                return np.broadcast_to(tensor.value, shape_at(tensor, self.dimensions))
            uses[tensor] -= 1
            return values[tensor] if uses[tensor] else values.pop(tensor)

        for op in ops:
            if isinstance(op, Control):
                values.update(zip(op.results, self._control(op, {x: take(x) for x in op.inputs}), strict=True))
                continue
            if self.checking:
                check_op(op, Resolved(self.dimensions))
                if self.most is not None and resolve(op.output.size, self.dimensions) > self.most:
                    raise TooMuchWorkError
            value = compute(op, [take(tensor) for tensor in op.inputs], self.dimensions)
            exact = not self.rounding and value.dtype.name in _WIDEST
            values[op.output] = value if exact else value.astype(op.output.dtype, copy=False)
        return [values[tensor] for tensor in results]

    def _control(self, op: Control, given: Mapping[Tensor, Array]) -> Sequence[Array]:
        if isinstance(op, ReadSizes):
            sizes = np.clip(given[op.inputs[0]], -LARGEST_READ, LARGEST_READ).ravel().tolist()
            self.dimensions.update(zip(op.names, sizes, strict=True))
        elif isinstance(op, NameSize):
            self.dimensions[op.names[0]] = resolve(op.size, self.dimensions)
        elif isinstance(op, Require) and resolve(op.excess, self.dimensions) > 0:
            raise InputError(op.message)
        elif isinstance(op, Branch):
            second = resolve(op.condition, self.dimensions) <= 0
            results = self.graph(op.bodies[second], given)
            self._choose(op.choices, second)
            return results
        return self._loop(op, given) if isinstance(op, Loop) else ()

    def _choose(self, choices: Sequence[Choice], second: bool) -> None:
        self.dimensions |= {it.name: resolve(it.second if second else it.first, self.dimensions) for it in choices}

    def _loop(self, op: Loop, given: Mapping[Tensor, Array]) -> Sequence[Array]:
        [body], state, rows = op.bodies, [given[x] for x in operands(op)], []
        self._choose(op.choices, second=False)
        while resolve(op.condition, self.dimensions) > 0:
            self.trips += 1
            if self.most is not None and self.trips > _MOST_TRIPS:
                raise TooMuchWorkError
            made = self.graph(body, {**given, **dict(zip(body.inputs, state, strict=True))})
            state = made[: len(state)]
            rows.append(made[len(state) :])
            self._choose(op.choices, second=True)
        empty = (np.zeros(shape_at(y, self.dimensions), numpy_dtype(y.dtype)) for y in op.results[len(state) :])
        return [*state, *(map(np.stack, zip(*rows, strict=True)) if rows else empty)]
