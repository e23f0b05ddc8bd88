"""Chooses the ops whose shapes a plan checks. A first call reads and applies each check, so the fewer the better."""

import math
from collections.abc import Iterable
from contextlib import suppress

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir import shapes
from kernelyard.backends.ir.demands import RULES
from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.ir.graph import Op
from kernelyard.backends.ir.ops import PRIMITIVES
from kernelyard.backends.ir.sizes import Dynamic
from kernelyard.backends.plan.frame import varies

# Each of these refuses some sizes exactly when one of its demands is not met.
_EXACT = {
    *(shapes.broadcast, shapes.broadcast_to, shapes.reshape, shapes.concat, shapes.matmul, shapes.conv2d),
    *(shapes.cast, shapes.transpose, shapes.reduction, shapes.pad, shapes.gather),
}


def ops_to_check(ops: Iterable[Op]) -> list[Op]:
    """Those that could be the first to refuse a call's sizes."""
    chosen, seen, met = list[Op](), set[object](), set[object]()
    extents: dict[tuple[int, ...], int] = {}
    for op in ops:
        given = (tuple([x.shape for x in op.inputs]), tuple(op.attributes.items()))
        question, y = (PRIMITIVES[op.name].shape, given), op.output
        if (question, ITEMSIZE[y.dtype]) in seen or not varies(given):
            continue
        seen.add((question, ITEMSIZE[y.dtype]))
        # A result is within the limits if an earlier one had the same dynamic sizes, and as many bytes for each.
        dynamic = tuple(sorted([id(size) for size in y.shape if isinstance(size, Dynamic)]))
        extent = ITEMSIZE[y.dtype] * math.prod([size or 1 for size in y.shape if isinstance(size, int)])
        demands = _demands(op, question)
        if demands - met or (dynamic and extent > extents.get(dynamic, 0)):
            chosen.append(op)
            met |= demands
            extents[dynamic] = max(extent * (0 not in y.shape), extents.get(dynamic, 0))
    return chosen


def _demands(op: Op, question: object) -> set[object]:
    """The whole `question` is the one demand of an op whose rule is not exact, or has one too long to write."""
    if (rule := PRIMITIVES[op.name].shape) in _EXACT:
        with suppress(InputError):
            excesses = RULES[rule](op.output.shape, *[x.shape for x in op.inputs], **op.attributes)
            return {it for it in excesses if isinstance(it, Dynamic) or it > 0}
    return {question}
