"""Recognises an attention that a model spells out: a product, a scale, a mask, a softmax and another product."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from kernelyard.backends.ir.dtypes import HALVES
from kernelyard.backends.ir.evaluate import fold
from kernelyard.backends.ir.graph import Op, Tensor
from kernelyard.backends.ir.ops import Kind
from kernelyard.backends.ir.sizes import broadcast_sources, product
from kernelyard.backends.loops.roots import behind_reshapes
from kernelyard.orchestrator.ops.expression import Value, Writer

_FLOATS = HALVES | {"float32"}
_DEEPEST_FOLD = 8
_WIDEST = 512
"""With more features than this, the products' own kernels do better."""


class Spelled(NamedTuple):
    """The operands of the primitive, and its attributes."""

    query: Value
    key: Value
    value: Value
    mask: Value | None
    attributes: dict[str, Any]


class _Scores(NamedTuple):
    product: Op
    attributes: dict[str, Any]
    ops: Sequence[Op]
    """Those from the product on."""
    masking: Op | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    """A second term that is added, after the mask."""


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

    def _masked(self, x: Tensor, outermost: bool = True) -> _Scores | None:
        ops: list[Op] = []
        op = self._before_renaming(x, ops)
        if not op or op.name not in ("Add", "Select"):
            return self._scaled(x)
        for scores, other in op.inputs[-2:], op.inputs[:-3:-1]:
            if not (found := self._scaled(scores)):
                inner = self._masked(scores, False) if outermost and op.name == "Add" else None
                masking = inner and inner.masking
                if inner and masking and masking.name == "Add" and masking.output.shape == op.output.shape:
                    return inner._replace(ops=[*ops, op, *inner.ops], bias=other)
                continue
            found = found._replace(ops=[*ops, op, *found.ops], masking=op, mask=other)
            if op.name == "Add":
                return found
            if (fill := self._float(other)) is not None:
                filled = found.attributes | {"fill": None if fill == -math.inf else fill}
                return found._replace(attributes=filled, mask=op.inputs[0])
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
        first, masking = found.product, found.masking
        if first.attributes["panel"] or any(self._is_shared(x, op) for op in (first, last) for x in op.inputs):
            return None
        query, query_scale = self._operand(g, first.inputs[0], first.attributes["transpose_a"])
        key, key_scale = self._operand(g, first.inputs[1], not first.attributes["transpose_b"])
        value = _turned(g, last.inputs[1], last.attributes["transpose_b"])
        if any(isinstance(x.shape[-1], int) and x.shape[-1] > _WIDEST for x in (query, value)):
            return None
        mask, batch = Value(g, found.mask) if found.mask else None, (masking or last).output.shape[:-2]
        if masking and mask is not None:
            scores = next(op.output for op in found.ops if op.output in masking.inputs[-2:])
            query, key = (
                g.expand(g.reshape(x, [*scores.shape[:-2], *x.shape[-2:]]), [*batch, 1, 1]) for x in (query, key)
            )
            mask = g.LogicalNot(mask) if masking.name == "Select" and masking.inputs[2] is scores else mask
            mask = g.widened(mask) + g.widened(Value(g, found.bias)) if found.bias else mask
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
        scale = found.attributes["scale"] * query_scale * key_scale
        return Spelled(query, key, value, mask, found.attributes | {"scale": scale})


def _turned(g: Writer, x: Tensor, transposed: bool) -> Any:
    rank = len(x.shape)
    return g.transpose(Value(g, x), [*range(rank - 2), rank - 1, rank - 2]) if transposed else Value(g, x)


def _same_matrices(a: Tensor, b: Tensor) -> bool:
    pairs = zip(a.shape[:-3:-1], b.shape[:-3:-1], strict=False)
    return min(len(a.shape), len(b.shape)) > 1 and all(broadcast_sources(x) & broadcast_sources(y) for x, y in pairs)
