"""Expanders: Python functions that write a high-level op as other ops."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, TypeVar

from kernelyard.backends.base.errors import InputError, UsageError
from kernelyard.backends.ir.dtypes import FLOATS, HALVES, INTEGERS
from kernelyard.backends.ir.graph import Tensor
from kernelyard.orchestrator.ops.call import REQUIRED, Call
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.table import ELEMENTWISE, OPS, STRUCTURED, OpDefinition

F = TypeVar("F", bound=Callable[..., Any])
Axes = tuple[int, ...] | int
Sizes = Annotated[list[Any], "sizes"]
"""An attribute whose entries may be dynamic."""
OneSize = Annotated[Any, "size"]
"""An attribute that may be dynamic."""
Indices = Annotated[Value, "indices"]
"""An input that, as a bare constant, does not take the dtype of the others."""

_LIBRARY = f"{__name__.rpartition('.')[0]}."


def expander(name: str, *, level: int = ELEMENTWISE, widen: bool = True) -> Callable[[F], F]:
    """Register `function(g, *inputs, **attributes)` as the op `name`. It returns a value, or a tuple of them.

    Its keyword-only parameters are the op's attributes, checked against their annotations. With `widen` it sees
    float16 inputs as float32, and its results are rounded back, so that no split can round or overflow midway.
    """
    return partial(_register, name, level, widen, whole=False)


def composite(name: str, *, level: int = STRUCTURED, widen: bool = True) -> Callable[[F], F]:
    """As `expander`, for an op that stays whole in the graph until the expand pass. It must assign to nothing."""
    return partial(_register, name, level, widen, whole=True)


def _register(name: str, level: int, widen: bool, function: F, *, whole: bool) -> F:
    if name in OPS and OPS[name].built_in:
        raise UsageError(f"the op {name!r} is built in, and cannot be replaced")
    rule = _Expansion(name if whole else None, function, widen)
    built_in = function.__module__.startswith(_LIBRARY)
    if not built_in:
        rule.read_signature()
    OPS[name] = OpDefinition(rule, level, built_in)
    return function


def is_expanded(name: str) -> bool:
    """Whether an op is written by an expander."""
    return name in OPS and isinstance(OPS[name].rule, _Expansion)


class _Expansion:
    def __init__(self, composite: str | None, function: Callable[..., Any], widen: bool) -> None:
        self._composite, self._function, self._widen = composite, function, widen
        self._is_read = False

    def read_signature(self) -> None:
        """For the library's ops this waits for the first use, as a model uses few of them."""
        parameters = list(inspect.signature(self._function, eval_str=True).parameters.values())[1:]
        self._attributes = [it for it in parameters if it.kind is it.KEYWORD_ONLY]
        inputs = [it for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]
        self._counts = range(sum(it.default is it.empty for it in inputs), len(inputs) + 1)
        self._indices = {position for position, it in enumerate(inputs) if it.annotation == Indices}
        self._sizes = [it.name for it in self._attributes if it.annotation == Sizes]
        self._one_size = [it.name for it in self._attributes if it.annotation == OneSize]
        self._variadic = any(it.kind is it.VAR_POSITIONAL for it in parameters)
        self._is_read = True

    def __call__(self, call: Call) -> tuple[Tensor, ...]:
        if not self._is_read:
            self.read_signature()
        most = self._counts[-1]
        if not self._variadic or len(call.operands) < most:
            for position in reversed(range(most, min(len(call.operands), most + len(self._attributes)))):
                call.lift(self._attributes[position - most].name, position, position + 1)
            call.expect(*self._counts)
        attributes = {
            it.name: call.attribute(
                it.name.rstrip("_"),
                Any if it.annotation is it.empty else it.annotation,
                REQUIRED if it.default is it.empty else it.default,
            )
            for it in self._attributes
        }
        attributes |= {name: tuple(map(call.size, attributes[name])) for name in self._sizes}
        attributes |= {name: call.size(attributes[name]) for name in self._one_size if attributes[name] is not None}
        data = [x.dtype for position, x in enumerate(call.operands) if position not in self._indices]
        leading = next((dtype for kind in (FLOATS, INTEGERS) for dtype in data if dtype in kind), None)
        narrow = leading if self._widen and leading in HALVES else None
        given = [
            call.tensor(position, None if position in self._indices else "float32" if narrow else leading)
            for position in range(len(call.operands))
        ]
        inputs = [call.cast(x, "float32") if self._widen and x.dtype in HALVES else x for x in given]

        def write(within: Call) -> list[Tensor]:
            g = Writer(within)
            made = self._function(g, *map(partial(Value, g), inputs, given), **attributes)
            values = made if isinstance(made, tuple | list) else (made,)
            if not values or not all(isinstance(value, Value) for value in values):
                raise InputError(f"its expander must return values, not {made!r:.60}")
            return [value.tensor for value in values]

        results = call.emit_composite(self._composite, inputs, attributes, write) if self._composite else write(call)
        # Where a file declares the results' dtypes, those rule.
        rounded = narrow if narrow and call.dtype is None else "float32"
        return tuple(call.cast(y, rounded) if y.dtype == "float32" else y for y in results)
