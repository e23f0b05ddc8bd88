"""Recognises an attention that a model spells out: a product, a scale, a mask, a softmax and another product."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from kernelyard.backends.ir.dtypes import HALVES
from kernelyard.backends.ir.evaluate import fold
from kernelyard.backends.ir.graph import Op, Tensor
from kernelyard.backends.ir.ops import Kind
from kernelyard.backends.ir.sizes import broadcast_sources, product
from kernelyard.backends.loops.roots import behind_reshapes
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.ops.expression import Value, Writer

_FLOATS = HALVES | {"float32"}
_DEEPEST_FOLD = 8
_WIDEST = 512
"""With more features than this, the products' own kernels do better."""
_MOST_STEPS = 4
_VAST, _HIDING = -(2.0**100), -(2.0**80)
"""A fill as low as the first is below the second even when scaled. Adding a score to either leaves it as it is."""


class Spelled(NamedTuple):
    """The operands of the primitive, and its attributes."""

    query: Value
    key: Value
    value: Value
    mask: Value | None
    attributes: dict[str, Any]


class _Step(NamedTuple):
    """An op that masks scores, or scales masked ones."""

    op: Op
    scores: Tensor
    mask: Tensor | None
    number: float = 0
    """A factor, or what a `Select` puts in the place of hidden scores."""


class _Scores(NamedTuple):
    product: Op
    attributes: dict[str, Any]
    ops: Sequence[Op]
    """Those from the product on."""
    steps: Sequence[_Step] = ()


class Patterns:
    """Finds them in a graph whose softmaxes are still whole."""

    def __init__(self, ops: Sequence[Op], results: Sequence[Tensor]) -> None:
        self._makers, self._results = {op.output: op for op in ops}, set(results)
        self._readers: defaultdict[Tensor, list[Op]] = defaultdict(list)
        for op in ops:
            for x in op.inputs:
                self._readers[x].append(op)

    def ending_in(self, last: Op, g: Writer) -> Spelled | None:
        """The attention whose second product this is, if nothing else needs its scores or weights."""
        if last.attributes["transpose_a"] or last.attributes["panel"]:
            return None
        ops, zeroed = [last], "none"
        softmax = self._before_renaming(last.inputs[0], ops)
        if softmax and softmax.name == "Select" and self._clears_nans(softmax):
            ops += softmax, self._makers[softmax.inputs[0]]
            softmax, zeroed = self._before_renaming(softmax.inputs[2], ops), "nan"
        if not softmax or softmax.name != "Softmax":
            return None
        axis, rank = softmax.attributes["axis"], len(softmax.output.shape)
        if rank < 2 or axis not in (-1, rank - 1, (-1,), (rank - 1,)) or not (found := self._masked(softmax.inputs[0])):
            return None
        inside = {*ops, softmax, *found.ops}
        if any(op.output in self._results or not inside.issuperset(self._readers[op.output]) for op in inside - {last}):
            return None
        zeroed = "hidden" if softmax.attributes["masked"] and zeroed == "none" else zeroed
        return self._operands(g, found._replace(attributes=found.attributes | {"zeroed": zeroed}), last)

    def _number(self, x: Tensor, depth: int = 0) -> Tensor | None:
        if x.value is not None:
            return x if x.is_scalar else None
        op = self._makers.get(x)
        if not op or op.kind not in (Kind.ELEMENTWISE, Kind.VIEW) or depth > _DEEPEST_FOLD:
            return None
        inputs = []
        for operand in op.inputs:
            if not (known := self._number(operand, depth + 1)):
                return None
            inputs.append(known)
        return fold(replace(op, inputs=tuple(inputs)))

    def _float(self, x: Tensor) -> float | None:
        """The value of a constant that is the same throughout."""
        known = self._number(x)
        return float(known.value) if known and known.value is not None else None

    def _before_renaming(self, x: Tensor, ops: list[Op]) -> Op | None:
        """The op behind casts, and behind reshapes that keep each matrix. Those are added to `ops`."""
        while (op := self._makers.get(x)) and op.name in ("Cast", "Reshape"):
            x = op.inputs[0]
            if x.dtype not in _FLOATS or op.output.dtype not in _FLOATS or not _same_matrices(x, op.output):
                return None
            ops.append(op)
        return op

    def _clears_nans(self, select: Op) -> bool:
        test, (_, zero, weights) = self._makers.get(select.inputs[0]), select.inputs
        if not test or test.name not in ("IsNan", "NotEqual") or set(test.inputs) != {weights}:
            return False
        return self._float(zero) == 0 and select.output.shape == weights.shape

    def _factor(self, op: Op | None) -> tuple[Tensor, float] | None:
        """What an op scales by an ordinary number, and that number."""
        if not op or op.name not in ("Mul", "Div"):
            return None
        for x, other in (op.inputs, op.inputs[::-1])[: 1 + (op.name == "Mul")]:
            if x.shape == op.output.shape and (number := self._float(other)) and 2**-16 <= abs(number) <= 2**16:
                return x, number if op.name == "Mul" else 1 / number
        return None

    def _scaled(self, x: Tensor) -> _Scores | None:
        """A product, scaled and perhaps capped."""
        ops, scale, softcap = list[Op](), 1.0, 0.0
        while (op := self._before_renaming(x, ops)) and op.name != "MatMul":
            if factor := self._factor(op):
                x, scale = factor[0], scale * factor[1]
            elif op.name == "Tanh" and not softcap:
                x, softcap = op.inputs[0], scale
            else:
                return None
            ops.append(op)
        return _Scores(op, {"scale": scale, "softcap": softcap}, [*ops, op]) if op else None

    def _steps(self, op: Op) -> Iterator[_Step]:
        """The ways to read an op as a step."""
        if (factor := self._factor(op)) and factor[1] > 0:
            yield _Step(op, factor[0], None, factor[1])
        for scores, other in (op.inputs[-2:], op.inputs[:-3:-1]) if op.name in ("Add", "Select") else ():
            if op.name == "Add":
                yield _Step(op, scores, other)
            elif (fill := self._float(other)) is not None:
                yield _Step(op, scores, op.inputs[0], fill)

    def _masked(self, x: Tensor, room: int = _MOST_STEPS) -> _Scores | None:
        if (found := self._scaled(x)) or not room:
            return found
        ops: list[Op] = []
        op = self._before_renaming(x, ops)
        for step in self._steps(op) if op else ():
            if not (found := self._masked(step.scores, room - 1)):
                continue
            # The masks are combined as they are, so no reshape may come between them.
            if not found.steps or found.steps[-1].op.output.shape == step.scores.shape:
                return found._replace(ops=[*ops, step.op, *found.ops], steps=[*found.steps, step])
        return None

    def _operand(self, g: Writer, x: Tensor, transposed: bool) -> tuple[Value, float]:
        """With its positions before its features, and without its scale."""
        scale, shape = 1.0, (*x.shape[:-2], *x.shape[:-3:-1]) if transposed else x.shape
        while op := self._makers.get(x):
            rank = len(x.shape)
            if factor := self._factor(op):
                x, scale = factor[0], scale * factor[1]
            elif op.name == "Reshape" and op.inputs[0].shape[-2:] == x.shape[-2:]:
                x = op.inputs[0]
            elif op.name == "Transpose" and op.attributes["perm"] == (*range(rank - 2), rank - 1, rank - 2):
                x, transposed = op.inputs[0], not transposed
            else:
                break
        return g.reshape(_turned(g, x, transposed), shape), scale

    def _is_shared(self, x: Tensor, op: Op) -> bool:
        """Whether a product's operand serves its whole batch, or is a layer's weights, which may be kept packed."""
        if len(x.shape) > 2:
            return False
        while (maker := self._makers.get(x)) and (maker.kind is Kind.VIEW or maker.name == "Cast"):
            x = maker.inputs[0]
        return len(op.output.shape) > 2 or x.value is not None or bool(maker and maker.name == "nn.Dequantize")

    def _operands(self, g: Writer, found: _Scores, last: Op) -> Spelled | None:
        first, steps = found.product, found.steps
        if not _can_combine(steps):
            return None
        if first.attributes["panel"] or any(self._is_shared(x, op) for op in (first, last) for x in op.inputs):
            return None
        query, query_scale = self._operand(g, first.inputs[0], first.attributes["transpose_a"])
        key, key_scale = self._operand(g, first.inputs[1], not first.attributes["transpose_b"])
        value = _turned(g, last.inputs[1], last.attributes["transpose_b"])
        if any(isinstance(x.shape[-1], int) and x.shape[-1] > _WIDEST for x in (query, value)):
            return None
        (mask, fill), batch = _combined(g, steps), (steps[-1].op if steps else last).output.shape[:-2]
        if steps:
            scores = steps[0].scores
            query, key = (
                g.expand(g.reshape(x, [*scores.shape[:-2], *x.shape[-2:]]), [*batch, 1, 1]) for x in (query, key)
            )
            outer = mask.shape[:-3]
            if len(batch) > 2 and outer:
                mask = mask if product(outer) == 1 else g.expand(mask, [*batch[:-1], 1, 1, 1])
                mask = g.reshape(mask, [product(mask.shape[:-3]), *mask.shape[-3:]])
        # Heads that were merged with the batch are parted again, so that each has its own stride.
        if len(batch) < 2 and (mask is None or product(mask.shape[:-2]) == 1):
            source = behind_reshapes(first.inputs[0], self._makers).shape
            batch = source[:2] if len(source) == 4 and product(source[:2]) == product(batch) else batch
        heads = (product(batch[:-1]), product(batch[-1:]))
        dtype = query.dtype if query.dtype == value.dtype else "float32"
        query, key, value = (g.cast(g.reshape(x, [*heads, *x.shape[-2:]]), dtype) for x in (query, key, value))
        later = math.prod(step.number for step in steps if not step.mask)
        scale, softcap = (
            found.attributes["scale"] * query_scale * key_scale * later,
            found.attributes["softcap"] * later,
        )
        return Spelled(query, key, value, mask, found.attributes | {"scale": scale, "softcap": softcap, "fill": fill})


def _can_combine(steps: Sequence[_Step]) -> bool:
    """Among several masks, a fill must be so low that no score would change it."""
    masks = [step for step in steps if step.mask]
    return len(masks) < 2 or all(step.number <= _VAST for step in masks if step.op.name == "Select")


def _combined(g: Writer, steps: Sequence[_Step]) -> tuple[Any, float | None]:
    """One mask for all the steps, and the primitive's `fill`."""
    mask: Any = None
    fill, alone = None, sum(bool(step.mask) for step in steps) == 1
    for op, scores, given, number in steps:
        if not given and alone and fill is not None:
            with np.errstate(over="ignore"):
                fill = float(np.float32(fill * number))
        elif not given:
            mask = g.widened(mask) * number
        elif op.name == "Add":
            mask = Value(g, given) if mask is None else g.widened(mask) + g.widened(Value(g, given))
        else:
            seen = g.LogicalNot(Value(g, given)) if op.inputs[2] is scores else Value(g, given)
            so_far = g.constant(0, "float32") if mask is None else g.widened(mask)
            mask, fill = (seen, number) if alone else (g.Select(seen, so_far, number), _HIDING)
    return mask, None if fill == -math.inf else fill


def _turned(g: Writer, x: Tensor, transposed: bool) -> Any:
    rank = len(x.shape)
    return g.transpose(Value(g, x), [*range(rank - 2), rank - 1, rank - 2]) if transposed else Value(g, x)


def _same_matrices(a: Tensor, b: Tensor) -> bool:
    pairs = zip(a.shape[:-3:-1], b.shape[:-3:-1], strict=False)
    return min(len(a.shape), len(b.shape)) > 1 and all(broadcast_sources(x) & broadcast_sources(y) for x, y in pairs)
