"""Puts a graph together from named statements, in whatever order a file gives them."""

from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import NamedTuple

from kernelyard.backends.errors import InputError
from kernelyard.backends.ir.dtypes import FLOATS
from kernelyard.backends.ir.graph import Graph, Op, Tensor, apply, fused_nodes
from kernelyard.backends.ir.shapes import agree
from kernelyard.orchestrator.importers.call import Call, Literal
from kernelyard.orchestrator.importers.order import topological
from kernelyard.orchestrator.importers.vocabulary import VOCABULARY


class Statement(NamedTuple):
    """An op of node number `node`. Its inputs are the names of tensors, or literals."""

    op: str
    inputs: Sequence[str | Literal]
    output: str
    node: int = 0

    def __str__(self) -> str:
        return f"{self.op:.60} {self.output!r:.80}"


class Assembly:
    """`tensors` holds what has been defined so far, by name."""

    def __init__(self, inputs: Iterable[Tensor], nodes: Sequence[str]) -> None:
        self.tensors: dict[str, Tensor] = {}
        for tensor in inputs:
            if self.tensors.setdefault(tensor.name, tensor) is not tensor:
                raise InputError(f"two inputs are called {tensor.name!r}")
        self._inputs = dict.fromkeys(self.tensors.values())
        self._nodes = nodes
        self._ops: list[list[Op]] = [[] for _ in nodes]
        self._order: Sequence[int] = range(len(nodes))
        self._assignments: dict[int, tuple[Tensor, Tensor]] = {}
        self._homes: dict[Tensor, int] = {}

    def add_all(
        self, statements: Sequence[Statement], outputs: Sequence[str], translate: Callable[[int, Call], Tensor]
    ) -> None:
        """Define each statement's result, in topological order, as `translate` makes it from the statement's number."""
        for number in self._sorted(statements, outputs):
            statement = statements[number]
            operands = [self.tensors[x] if isinstance(x, str) else x for x in statement.inputs]
            call = Call(operands, {}, statement.output)
            try:
                self.tensors[statement.output] = result = translate(number, call)
                if call.assignment:
                    self._assign(number, *call.assignment)
            except InputError as error:
                raise InputError(f"{statement}: {error}") from None
            self._ops[statement.node] += call.ops
            self._homes[result] = statement.node

    def _assign(self, number: int, target: Tensor, value: Tensor) -> None:
        if target not in self._inputs:
            raise InputError(f"it assigns to {target.name!r}, which is not an input")
        self._assignments[number] = target, value

    def _sorted(self, statements: Sequence[Statement], outputs: Sequence[str]) -> list[int]:
        makers: dict[str, int] = {}
        for number, statement in enumerate(statements):
            _check_known(statement)
            if statement.output in self.tensors or makers.setdefault(statement.output, number) != number:
                raise InputError(f"{statement}: the tensor {statement.output!r} is defined twice")
        needs = []
        between: list[list[int]] = [[] for _ in self._nodes]
        for statement in statements:
            names = [x for x in statement.inputs if isinstance(x, str) and x not in self.tensors]
            if missing := [name for name in names if name not in makers]:
                raise InputError(f"{statement}: it reads the tensor {missing[0]!r}, which nothing defines")
            needs.append([makers[name] for name in names])
            between[statement.node] += {statements[other].node for other in needs[-1]} - {statement.node}
        if missing := [name for name in outputs if name not in makers and name not in self.tensors]:
            raise InputError(f"the output {missing[0]!r} is a tensor that nothing defines")
        last = [makers[name] for name in outputs if name in makers]
        order = topological(needs, last, lambda number: str(statements[number]))
        self._order = topological(between, (), lambda number: f"node {self._nodes[number]!r}")
        return order

    def finish(self, outputs: Sequence[Tensor], placeholders: frozenset[Tensor] = frozenset()) -> Graph:
        """An output that is an input, a constant or a repeat is a copy. An input's last assignment in the file wins."""
        results: dict[Tensor, None] = {}
        for tensor in outputs:
            if tensor in results or tensor in self._inputs or tensor.value is not None:
                copy = apply("Reshape", [tensor], tensor.name, shape=tensor.shape)
                self._ops[self._homes.get(tensor, self._order[-1])].append(copy)
                tensor = copy.output
            results[tensor] = None
        updates = dict(self._assignments[number] for number in sorted(self._assignments))
        final = set(updates.values())
        assigned = [value for _, value in self._assignments.values() if value in final]
        groups = [(self._nodes[number], self._ops[number]) for number in self._order]
        nodes = fused_nodes(groups, [*results, *assigned])
        return Graph(tuple(self._inputs), tuple(nodes), tuple(results), updates, placeholders)


def _check_known(statement: Statement) -> None:
    if statement.op == "Custom":
        raise InputError(f"{statement}: Custom ops carry source code, which is never run")
    if statement.op not in VOCABULARY:
        advice = "".join(f"; did you mean {name}?" for name in get_close_matches(statement.op[:60], VOCABULARY, 1, 0.8))
        raise InputError(f"{statement}: the op {statement.op!r:.60} is not supported{advice}")


def as_declared(call: Call, result: Tensor) -> Tensor:
    """A result in the call's declared dtype and shape, which may differ in a float's width and in leading ones."""
    if call.dtype and call.dtype != result.dtype:
        if result.dtype != "bool" and not {call.dtype, result.dtype} <= FLOATS:
            raise InputError(f"its result is {result.dtype}, but is declared {call.dtype:.40}")
        result = call.cast(result, call.dtype)
    if call.shape is None or call.shape == result.shape:
        return result
    extra = len(call.shape) - len(result.shape)
    shape = (1,) * extra + result.shape[max(-extra, 0) :]
    declared = tuple(size if stated is None else stated for size, stated in zip(shape, call.shape, strict=True))
    if not agree(shape, declared) or any(size != 1 for size in result.shape[: max(-extra, 0)]):
        stated = [-1 if size is None else size for size in call.shape]
        raise InputError(f"its result has shape {list(result.shape)}, but is declared {stated}")
    return call.emit("Reshape", result, shape=shape) if extra else result
