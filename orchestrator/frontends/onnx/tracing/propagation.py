"""Propagates small tensors while a model is read, since they may decide shapes.

Constants go to the IR's folder. A tensor that holds dynamic sizes is an array of objects here; the ops that make one
are still recorded, and are dropped later unless data needs them. No op's rule needs to know of this.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, Self

import numpy as np

from kernelyard.backends.ir.dimensions import shape_at
from kernelyard.backends.ir.dtypes import numpy_dtype
from kernelyard.backends.ir.evaluate import compute, fold
from kernelyard.backends.ir.graph import Op, Tensor, apply
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.ir.ops import PRIMITIVES, Kind
from kernelyard.backends.ir.sizes import Dynamic, Shape, Size
from kernelyard.lazy import dataclass
from kernelyard.orchestrator.ops.algebra import Algebra, ceil_div, floor_div, minus
from kernelyard.orchestrator.ops.call import Call, from_array

_MOST_ELEMENTS, MOST_SIZES = 4096, 64
MOVES = {"Reshape", "BroadcastTo", "Transpose", "Concat", "Window", "Gather"}
_WIDE_INTEGERS, _WIDE_FLOATS = ("int32", "int64"), ("float32", "float64")
_MOST_DENOMINATOR = 256


@dataclass(frozen=True)
class Ratio:
    """A float that is a size over a whole number, as exporters make to scale or divide a size."""

    top: Size
    bottom: int

    @property
    def is_exact(self) -> bool:
        """Whether a float holds it without rounding."""
        return self.bottom <= _MOST_DENOMINATOR and self.bottom.bit_count() == 1


def _ratio(x: Any) -> Ratio:
    if isinstance(x, float):
        return Ratio(*x.as_integer_ratio()) if abs(x) < 2**24 else Ratio(0, 2**24)
    return x if isinstance(x, Ratio) else Ratio(x, 1)


_ON_INTEGERS: dict[str, Callable[..., Size]] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: minus(a, b),
    "Mul": lambda _, a, b: a * b,
    "Neg": lambda _, a: a * -1,
    "Abs": lambda on, a: on.maximum(a, a * -1),
    "Div": Algebra.truncated_div,
    "FloorDiv": lambda _, a, b: floor_div(a, b),
    "Mod": lambda on, a, b: minus(a, on.truncated_div(a, b) * b),
    "FloorMod": Algebra.remainder,
    "Maximum": Algebra.maximum,
    "Minimum": Algebra.minimum,
    "Less": Algebra.less,
    "Greater": lambda on, a, b: on.less(b, a),
    "LessEqual": lambda on, a, b: on.less(a, b + 1),
    "GreaterEqual": lambda on, a, b: on.less(b, a + 1),
    "Equal": lambda on, a, b: minus(1, on.differ(a, b)),
    "NotEqual": Algebra.differ,
    "LogicalAnd": lambda _, a, b: a * b,
    "LogicalOr": Algebra.maximum,
    "LogicalNot": lambda _, a: minus(1, a),
    "Select": Algebra.choose,
}
_ON_EXACT_RATIOS: dict[str, Callable[..., Ratio | None]] = {
    "Add": lambda a, b: Ratio(a.top * b.bottom + b.top * a.bottom, a.bottom * b.bottom),
    "Sub": lambda a, b: Ratio(minus(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom),
    "Mul": lambda a, b: Ratio(a.top * b.top, a.bottom * b.bottom),
    "Div": lambda a, b: Ratio(a.top * b.bottom, a.bottom * b.top) if isinstance(b.top, int) and b.top > 0 else None,
}
# Rounding a quotient to a float never carries it to or past a whole number.
_ON_ANY_RATIO: dict[str, Callable[[Ratio], Ratio]] = {
    "Neg": lambda a: Ratio(a.top * -1, a.bottom),
    "Floor": lambda a: Ratio(_floor(a), 1),
}


def _floor(a: Ratio) -> Size:
    negated = isinstance(a.top, Dynamic) and a.top.coefficient < 0
    return ceil_div(a.top * -1, a.bottom) * -1 if negated else floor_div(a.top, a.bottom)


@dataclass
class PropagatingCall(Call):
    """Copies of it share their ops, and all that is known."""

    sizes: dict[Tensor, Array] = field(default_factory=dict)
    folded: dict[Tensor, Tensor] = field(default_factory=dict)
    """The constants that composites come to. Their ops stay in the graph, so a quantised weight keeps its encoding."""
    makers: dict[Tensor, Op] = field(default_factory=dict)
    hidden: set[Tensor] = field(default_factory=set)
    """What the ops inside composites make."""
    in_composite: bool = False

    def contents(self, tensor: Tensor) -> Array | None:
        """A tensor's elements, if they are known before the program runs."""
        value = self.folded.get(tensor, tensor).value
        if value is None:
            return self.sizes.get(tensor)
        return value if value.shape == tensor.shape else np.broadcast_to(value, shape_at(tensor, {}))

    def emit(self, primitive: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        if PRIMITIVES[primitive].kind is Kind.ELEMENTWISE and self.algebra.unclamped:
            inputs = tuple(self.tied(x, [other.shape for other in inputs]) for x in inputs)
        op = apply(primitive, inputs, self.output, self.origin, **attributes)
        result, known = op.output, self._known(op)
        if isinstance(known, Tensor):
            if not self.in_composite and self.folded.keys().isdisjoint(inputs):
                return known
            self.folded[result] = known
        elif known is not None:
            if known.size == 1 and result.dtype in _WIDE_INTEGERS and abs(known.item().coefficient) < 2**32:
                like, strides = from_array(result.name, np.zeros((), result.dtype)), (0,) * known.ndim
                place = {"shape": result.shape, "strides": strides, "offset": known.item()}
                op = replace(op, name="Position", inputs=(like,), attributes=place)
            self.sizes[result] = known
        self.ops.append(op)
        self.makers[result] = op
        if self.in_composite:
            self.hidden.add(result)
        return result

    def emit_composite(
        self,
        name: str,
        inputs: Sequence[Tensor],
        attributes: Mapping[str, Any],
        write: Callable[[Self], Sequence[Tensor]],
    ) -> tuple[Tensor, ...]:
        return Call.emit_composite(self.changed(in_composite=True), name, inputs, attributes, write)

    def tied(self, x: Tensor, shapes: Sequence[Shape]) -> Tensor:
        """Where a slice meets the length that was asked of it, it must have that length, or the call is refused.

        Without this, `table[:n] + x` would have a size that is neither `n` nor the table's, and so would all after it.
        """
        shape = list(x.shape)
        for axis in range(-len(shape), 0):
            wanted = self.algebra.unclamped.get(shape[axis])
            if wanted is not None and any(len(other) >= -axis and other[axis] == wanted for other in shapes):
                shape[axis] = wanted
        return x if tuple(shape) == x.shape else self.emit("Reshape", x, shape=tuple(shape))

    def _known(self, op: Op) -> Tensor | Array | None:
        """The op's result: a constant, or an array with some dynamic sizes."""
        for x in op.inputs:
            if x.value is None and x not in self.sizes and x not in self.folded:
                return None
        tensors = (*op.inputs, op.output)
        if not all(isinstance(size, int) for x in tensors for size in x.shape):
            return None
        largest = max(x.size for x in tensors if isinstance(x.size, int))
        steps = (*op.attributes.get("strides", ()), op.attributes.get("offset"))
        moving = any(isinstance(step, Dynamic) for step in steps)
        if not moving and self.sizes.keys().isdisjoint(op.inputs):
            constants = tuple(self.folded.get(x, x) for x in op.inputs)
            return fold(Op(op.name, constants, op.attributes, op.output)) if largest <= _MOST_ELEMENTS else None
        if largest > MOST_SIZES or (moving and op.name != "Position"):
            return None
        operands: list[Any] = [self.contents(x) for x in op.inputs]
        value = np.asarray(self._of_sizes(op, operands), object)
        if any(it is None for it in value.flat):
            return None
        if any(isinstance(it, Dynamic | Ratio) for it in value.flat):
            return value
        with np.errstate(all="ignore"):
            return from_array(op.output.name, value.astype(numpy_dtype(op.output.dtype)))

    def _of_sizes(self, op: Op, operands: list[Array]) -> Any:
        primitive, attributes = PRIMITIVES[op.name], op.attributes
        if op.name == "Position":
            steps = zip(np.indices(attributes["shape"]).astype(object), attributes["strides"], strict=True)
            return sum((places * step for places, step in steps), np.full(attributes["shape"], attributes["offset"]))
        if op.name in MOVES:
            return (
                None
                if op.name == "Gather" and operands[1].dtype == object
                else primitive.meaning(*operands, **attributes)
            )
        operands = [(x.astype(int) if x.dtype == bool else x).astype(object) for x in operands]
        each = np.frompyfunc(
            lambda *elements: self.element(op, elements), 2 if primitive.combiner else len(operands), 1
        )
        if primitive.combiner:
            total = operands[0]
            for axis in reversed(attributes["axes"]):
                total = each.reduce(total, axis, keepdims=True)
            return total.reshape(op.output.shape)
        return each(*operands) if op.kind is Kind.ELEMENTWISE else None

    def element(self, op: Op, elements: Sequence[Any]) -> Any:
        """One element of a result, or None if it cannot be stated exactly."""
        name, given, wanted = PRIMITIVES[op.name].combiner or op.name, op.inputs[-1].dtype, op.output.dtype
        if None in elements or not {given, wanted} <= {"bool", *_WIDE_INTEGERS, *_WIDE_FLOATS}:
            return None
        if op.kind is Kind.ELEMENTWISE and not any(isinstance(it, Dynamic | Ratio) for it in elements):
            with np.errstate(all="ignore"):
                scalars = [np.array(it, numpy_dtype(x.dtype)) for it, x in zip(elements, op.inputs, strict=True)]
                result = compute(op, scalars, {}).astype(wanted).item()
            return int(result) if wanted == "bool" else result
        if name == "Cast":
            x = _ratio(elements[0])
            if wanted in _WIDE_FLOATS:
                return x
            return self.algebra.differ(x.top, 0) if wanted == "bool" else self.algebra.truncated_div(x.top, x.bottom)
        if given not in _WIDE_FLOATS:
            return _ON_INTEGERS[name](self.algebra, *elements) if name in _ON_INTEGERS else None
        ratios = list(map(_ratio, elements))
        if name in _ON_EXACT_RATIOS and all(it.is_exact for it in ratios):
            return _ON_EXACT_RATIOS[name](*ratios)
        return _ON_ANY_RATIO[name](*ratios) if name in _ON_ANY_RATIO else None
