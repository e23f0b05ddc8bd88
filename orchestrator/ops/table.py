"""The table of the library's ops, and of those that users add."""

from collections.abc import Callable

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.graph import Tensor
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.ops.call import Call

ELEMENTWISE, STRUCTURED, PRODUCT = 0, 1, 2
"""The levels: ops that work element by element or only rename; reductions, lookups and joins; products."""


class OpDefinition(NamedTuple):
    """An op is fused with others only if its `level` is within the build's."""

    rule: Callable[[Call], Tensor | tuple[Tensor, ...]]
    level: int
    built_in: bool = True

    def results(self, call: Call) -> tuple[Tensor, ...]:
        made = self.rule(call)
        return made if isinstance(made, tuple) else (made,)


OPS: dict[str, OpDefinition] = {}


def look_up(name: str) -> OpDefinition:
    """The op of this name."""
    if name in OPS:
        return OPS[name]
    if name == "Custom":
        raise InputError("Custom ops carry source code, which is never run")
    from difflib import get_close_matches

    advice = "".join(f"; did you mean {near}?" for near in get_close_matches(name[:60], OPS, 1, 0.8))
    raise InputError(f"the op {name!r:.60} is not supported{advice}")
