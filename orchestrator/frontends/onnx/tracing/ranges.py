"""The least and the greatest element that an integer tensor can hold, so that an index may need no check."""

from collections.abc import Callable, Mapping
from functools import reduce

import numpy as np

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import INTEGERS
from kernelyard.backends.ir.graph import Op, Tensor
from kernelyard.backends.ir.sizes import Size
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.ops.algebra import Algebra, floor_div, minus

_DEEPEST, _ABOVE_ANY_SIZE = 32, 2**49
# Each is monotonic in either operand while the other is held, so its extremes lie at the corners.
_MONOTONIC: dict[str, Callable[[Algebra, Size, Size], Size]] = {
    "Mul": lambda _, a, b: a * b,
    "Div": Algebra.truncated_div,
    "FloorDiv": lambda _, a, b: floor_div(a, b),
}
_INCREASING: dict[str, Callable[[Algebra, Size, Size], Size]] = {
    "Add": lambda _, a, b: a + b,
    "Maximum": Algebra.maximum,
    "Minimum": Algebra.minimum,
}


class Range(NamedTuple):
    """If it is `exact`, the tensor holds both ends, unless it is empty."""

    low: Size
    high: Size
    exact: bool = False


class Ranges:
    """A rule may add to `known` what the primitives do not show."""

    def __init__(self, algebra: Algebra, makers: Mapping[Tensor, Op]) -> None:
        self._on, self._makers = algebra, makers
        self.known: dict[Tensor, Range] = {}

    def of(self, x: Tensor, depth: int = 0) -> Range:
        """For an integer or bool tensor."""
        if x not in self.known:
            least, most = (0, 1) if x.dtype == "bool" else (int(np.iinfo(x.dtype).min), int(np.iinfo(x.dtype).max))
            found = None
            if x.value is not None and x.value.size:
                found = Range(int(x.value.min()), int(x.value.max()), True)
            elif x in self._makers and depth < _DEEPEST:
                found = self._if_not_too_long(self._makers[x], depth + 1)
            self.known[x] = found if found and self._fits(found, least, most) else Range(least, most)
        return self.known[x]

    def _fits(self, found: Range, least: int, most: int) -> bool:
        """Whether nothing wraps round. As elsewhere, a dynamic size is taken to fit 32 bits."""
        sizes = found.exact and not (isinstance(found.low, int) and isinstance(found.high, int))
        if sizes and most == 2**31 - 1:
            least, most = -_ABOVE_ANY_SIZE, _ABOVE_ANY_SIZE
        return least <= self._on.bounds(found.low)[0] and self._on.bounds(found.high)[1] <= most

    def _if_not_too_long(self, op: Op, depth: int) -> Range | None:
        try:
            return self._result(op, depth)
        except InputError:
            return None

    def _result(self, op: Op, depth: int) -> Range | None:
        on, name = self._on, op.name
        if name == "Position":
            offset, steps = op.attributes["offset"], zip(op.attributes["shape"], op.attributes["strides"], strict=True)
            reaches = [(size + -1, stride) for size, stride in steps]
            low, high = (sum(n * end(step, 0) for n, step in reaches) + offset for end in (on.minimum, on.maximum))
            return Range(low, high, True)
        if op.inputs[0].dtype not in (*INTEGERS, "bool"):
            return None
        first, *rest = (self.of(x, depth) for x in op.inputs)
        if name in ("Reshape", "BroadcastTo", "Transpose", "Cast"):
            return first if op.output.dtype != "bool" else None
        if name in ("Window", "Gather"):
            return self._union([first, *[Range(0, 0)] * (name == "Gather")], exact=False)
        if name == "Concat":
            return self._union([first, *rest], all(isinstance(x.size, int) and x.size for x in op.inputs))
        if name == "Select":
            return self._union(rest, exact=False)
        return self._arithmetic(name, first, *rest) if len(rest) == 1 else None

    def _arithmetic(self, name: str, a: Range, b: Range) -> Range | None:
        on, exact = self._on, a.exact and b.exact and (a.low == a.high or b.low == b.high)
        if name == "Sub":
            return Range(minus(a.low, b.high), minus(a.high, b.low), exact)
        if step := _INCREASING.get(name):
            return Range(step(on, a.low, b.low), step(on, a.high, b.high), exact)
        if name != "Mul" and not on.at_least(b.low, 1):
            return None
        if step := _MONOTONIC.get(name):
            corners = [step(on, x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
            return Range(reduce(on.minimum, corners), reduce(on.maximum, corners), exact)
        if name in ("Mod", "FloorMod"):
            signed = name == "Mod" and not on.at_least(a.low, 0)
            return Range(minus(1, b.high) if signed else 0, b.high + -1)
        return None

    def _union(self, parts: list[Range], exact: bool) -> Range:
        low, high = (
            reduce(self._on.minimum, (it.low for it in parts)),
            reduce(self._on.maximum, (it.high for it in parts)),
        )
        return Range(low, high, exact and all(it.exact for it in parts))
