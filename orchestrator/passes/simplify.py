"""Folds constants, shares common subexpressions, applies exact algebra and drops dead code, in one pass.

No rewrite changes a result, even for NaN, an infinity or a negative zero. So `x + 0`, `x * 0` and `x - x` stay.
"""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace

import numpy as np

from kernelyard.backends.ir.dtypes import FLOATS, HALVES, REALS, numpy_dtype
from kernelyard.backends.ir.evaluate import MOST_FOLDED, fold
from kernelyard.backends.ir.graph import Graph, Op, Tensor, apply, fused_nodes
from kernelyard.backends.ir.ops import Kind
from kernelyard.backends.loops.roots import behind_reshapes

Producers = Mapping[Tensor, Op]


def simplify(graph: Graph) -> Graph:
    """The same results from fewer ops, as one node."""
    stands_for: dict[Tensor, Tensor] = {}
    producers: dict[Tensor, Op] = {}
    seen: dict[Hashable, Tensor] = {}
    in_place, results = _read_in_place(graph), set(graph.results)
    last = {op.output: op for op in graph.ops}
    scattered = _scattered_updates(graph, last)
    filters = {behind_reshapes(op.inputs[1], last) for op in graph.ops if op.name == "Conv2D"}
    for stated in graph.ops:
        folded = _keep if stated.output in in_place else _folded_filters if stated.output in filters else _folded
        # What stands for an input has its dtype and shape. A result's own tensor is kept for its copy.
        inputs = tuple(map(stands_for.get, stated.inputs, stated.inputs))
        output = replace(stated.output) if stated.output in results else stated.output
        op: Op | Tensor = Op(stated.name, inputs, stated.attributes, scattered.get(stated, output), stated.origin)
        while isinstance(op, Op) and (simpler := folded(op, producers) or _RULES.get(op.name, _keep)(op, producers)):
            op = simpler
        if isinstance(op, Op):
            key = (op.name, tuple(map(_identity, op.inputs)), tuple(op.attributes.items()))
            if seen.setdefault(key, op.output) is op.output:
                producers[op.output] = op
            op = seen[key]
        stands_for[stated.output] = op

    # Each result stays a tensor of its own, under its own name; such a copy costs nothing once it is fused.
    copied = (y for y in graph.results if y not in producers)
    copies = [Op("Reshape", (stands_for[y],), {"shape": y.shape}, y, last[y].origin) for y in copied]
    ops = [*producers.values(), *copies]
    return replace(graph, nodes=tuple(fused_nodes([("graph", ops)], graph.results)))


def _scattered_updates(graph: Graph, producers: Producers) -> dict[Op, Tensor]:
    """The ops that give an input new rows. Each makes the update itself, so that later ops read it in that input."""
    makers = ((producers.get(behind_reshapes(y, producers)), y) for y in graph.updates.values())
    return {op: y for op, y in makers if op and op.name == "SegmentPut" and op.output.shape == y.shape}


def _read_in_place(graph: Graph) -> set[Tensor]:
    """The transposed weights of products. Those read them where they lie, and folding would copy a mapped file."""
    factors = {x for op in graph.ops if op.kind is Kind.PRODUCT for x in op.inputs}
    transposes = (op for op in graph.ops if op.name == "Transpose" and op.output in factors)
    return {op.output for op in transposes if op.attributes["perm"] in ((1, 0), (0, 2, 3, 1))}


def _with(op: Op, *inputs: Tensor, name: str | None = None, **attributes: object) -> Op:
    """An op like this one, with a new result."""
    kept = op.attributes if name is None else {}
    return apply(name or op.name, inputs, op.output.name, op.origin, **{**kept, **attributes})


def _identity(tensor: Tensor) -> Hashable:
    if tensor.value is None or tensor.value.size > MOST_FOLDED:
        return tensor
    return tensor.dtype, tensor.shape, tensor.value.tobytes()


def _folded(op: Op, producers: Producers) -> Tensor | None:
    """Positions and windows cost a kernel less than a table of them would."""
    return None if op.inputs[0].value is None or op.name in ("Position", "Window") else fold(op)


def _folded_filters(op: Op, producers: Producers) -> Tensor | None:
    """Even a window, such as a transposed convolution takes: only constant filters can be packed ahead of time."""
    return fold(op)


def _keep(op: Op, producers: Producers) -> None:
    return None


def _number(tensor: Tensor) -> float | None:
    return tensor.value.item() if tensor.value is not None and tensor.is_scalar and tensor.dtype in REALS else None


def _becomes(op: Op, tensor: Tensor) -> Op | Tensor:
    """The op's result is this operand, broadcast if need be."""
    return tensor if tensor.shape == op.output.shape else _with(op, tensor, name="BroadcastTo", shape=op.output.shape)


def _neutral(element: float, commutes: bool) -> Callable[[Op, Producers], Op | Tensor | None]:
    def rule(op: Op, producers: Producers) -> Op | Tensor | None:
        for x, other in (op.inputs, op.inputs[::-1])[: 1 + commutes]:
            number = _number(other)
            if number == element and (x.dtype not in FLOATS or math.copysign(1, number) == math.copysign(1, element)):
                return _becomes(op, x) if x.shape == op.output.shape or other.size == 1 else None
        return None

    return rule


def _division(op: Op, producers: Producers) -> Op | Tensor | None:
    x, divisor = op.inputs
    number = _number(divisor)
    if number and x.dtype in FLOATS and abs(math.frexp(number)[0]) == 0.5 and 2**-14 <= abs(number) <= 2**14:
        return _with(op, x, replace(divisor, value=np.array(1 / number, x.dtype)), name="Mul")
    return _neutral(1, commutes=False)(op, producers)


def _involution(op: Op, producers: Producers) -> Tensor | None:
    inner = producers.get(op.inputs[0])
    return inner.inputs[0] if inner and inner.name == op.name else None


def _idempotent(op: Op, producers: Producers) -> Tensor | None:
    return op.inputs[0] if op.inputs[0] is op.inputs[1] else None


def _select(op: Op, producers: Producers) -> Op | Tensor | None:
    condition, yes, no = op.inputs
    if condition.is_scalar and (chosen := yes if condition.value else no).shape == op.output.shape:
        return chosen
    return None


def _cast(op: Op, producers: Producers) -> Tensor | None:
    """A round trip through a wider dtype goes. A cast to a 16-bit float stays, as it is where a kernel rounds."""
    inner = producers.get(op.inputs[0])
    if inner and inner.name == "Cast" and (x := inner.inputs[0]).dtype == op.output.dtype:
        narrow, wide = numpy_dtype(x.dtype), numpy_dtype(inner.output.dtype)
        alike = narrow.kind == wide.kind or {narrow.name, wide.name} <= FLOATS
        wider = narrow == wide or (alike and narrow.itemsize < wide.itemsize)
        return x if wider and (x.dtype not in HALVES or x not in producers) else None
    return None


def _reshaping(op: Op, producers: Producers) -> Op | Tensor | None:
    inner = producers.get(op.inputs[0])
    if op.inputs[0].shape == op.output.shape:
        return op.inputs[0]
    return _with(op, *inner.inputs) if inner and inner.name == op.name else None


def _transpose(op: Op, producers: Producers) -> Op | Tensor | None:
    perm, inner = op.attributes["perm"], producers.get(op.inputs[0])
    if list(perm) == sorted(perm):
        return op.inputs[0]
    if inner and inner.name == "Transpose":
        return _with(op, *inner.inputs, perm=tuple(inner.attributes["perm"][axis] for axis in perm))
    return None


def _matmul(op: Op, producers: Producers) -> Op | None:
    """A product reads a transposed matrix where it lies."""
    for place, flag in enumerate(("transpose_a", "transpose_b")[: 1 if op.attributes["panel"] else 2]):
        inner, rank = producers.get(op.inputs[place]), len(op.inputs[place].shape)
        if inner and inner.name == "Transpose" and inner.attributes["perm"] == (*range(rank - 2), rank - 1, rank - 2):
            inputs = (*op.inputs[:place], *inner.inputs, *op.inputs[place + 1 :])
            return apply(op.name, inputs, op.output.name, op.origin, **{**op.attributes, flag: not op.attributes[flag]})
    return None


_RULES: dict[str, Callable[[Op, Producers], Op | Tensor | None]] = {
    "Add": _neutral(-0.0, commutes=True),
    "Sub": _neutral(0.0, commutes=False),
    "Mul": _neutral(1, commutes=True),
    "Pow": _neutral(1, commutes=False),
    "Div": _division,
    "Neg": _involution,
    "LogicalNot": _involution,
    "Maximum": _idempotent,
    "Minimum": _idempotent,
    "LogicalAnd": _idempotent,
    "LogicalOr": _idempotent,
    "Select": _select,
    "Cast": _cast,
    "Reshape": _reshaping,
    "BroadcastTo": _reshaping,
    "Transpose": _transpose,
    "MatMul": _matmul,
}
