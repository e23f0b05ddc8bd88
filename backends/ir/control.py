"""The ops by which data decides sizes, and what runs: reading and naming sizes, demands, branches and loops.

A size is a truth where one is needed, and counts as true if it is positive. A body reads the tensors around it as they
are, and its op lists them among its inputs.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from kernelyard.backends.ir.graph import Control, Graph, Node, Op, Tensor
from kernelyard.backends.ir.sizes import Size
from kernelyard.lazy import NamedTuple, dataclass

C = TypeVar("C", bound=Control)


class Choice(NamedTuple):
    """A late size with two sources: a branch's two bodies, or the start of a loop and the end of each trip."""

    name: str
    first: Size
    second: Size


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class ReadSizes(Control):
    """Names each element of its int64 operand. One that is past `LARGEST_READ` counts as that."""

    names: tuple[str, ...]


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class NameSize(Control):
    """Gives a short name to a size, so that those derived from it stay short."""

    names: tuple[str]
    size: Size


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Require(Control):
    """The call fails here if the size is positive."""

    excess: Size
    message: str


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Branch(Control):
    """Runs its first body if the condition holds, and otherwise its second. Its results are that body's outputs."""

    condition: Size
    choices: tuple[Choice, ...]


@dataclass(frozen=True, eq=False, slots=True, kw_only=True)
class Loop(Control):
    """Runs its body while the condition holds. The first of the choices counts the trips.

    The operands are the first state, and the body's inputs the present one. The body's outputs are the next state and
    then some rows. The results are the last state, and then a stack of each row. The choices keep their last values.
    """

    condition: Size
    choices: tuple[Choice, ...]


def defined_names(op: Control) -> Sequence[str]:
    """The late sizes that an op gives values to."""
    if isinstance(op, Branch | Loop):
        return [it.name for it in op.choices]
    return op.names if isinstance(op, ReadSizes | NameSize) else ()


def stated_sizes(op: Control) -> Sequence[Size]:
    """The sizes that an op itself computes with."""
    if isinstance(op, Branch | Loop):
        return [op.condition, *(size for it in op.choices for size in (it.first, it.second))]
    return [op.excess] if isinstance(op, Require) else [op.size] if isinstance(op, NameSize) else ()


def operands(op: Control) -> tuple[Tensor, ...]:
    """The inputs that the op itself reads. The rest are for its bodies."""
    return op.inputs[: len(op.bodies[0].inputs)] if op.bodies else op.inputs


def with_bodies(op: C, bodies: Sequence[Graph]) -> C:
    """The op with these bodies, and with what they read among its inputs."""
    outer = dict.fromkeys(x for body in bodies for x in outer_tensors(body))
    return replace(op, inputs=(*operands(op), *outer), bodies=tuple(bodies))


def outer_tensors(graph: Graph) -> list[Tensor]:
    """What a graph's ops read that is neither its own nor a constant."""
    ops = graph.ops
    own = {*graph.inputs, *(y for op in ops for y in op.outputs)}
    return list(dict.fromkeys(x for op in ops for x in op.inputs if x.value is None and x not in own))


def all_ops(graph: Graph) -> Iterator[Op]:
    """The graph's ops, with those of each body in place of its control op."""
    for op in graph.ops:
        if isinstance(op, Control):
            yield from (inner for body in op.bodies for inner in all_ops(body))
        else:
            yield op


def has_control(graph: Graph) -> bool:
    return any(isinstance(op, Control) for node in graph.nodes for op in node.ops)


def control_needs(graph: Graph) -> str:
    """Some of a graph's control ops, by name and by what they were written for. Empty if it has none."""
    ops = [op for op in graph.ops if isinstance(op, Control)]
    return ", ".join(list(dict.fromkeys(f"{op.name} for {op.output.name!r:.80}" for op in ops))[:4])


def kernel_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes of a fused graph that become kernels, with those of each body in its op's place."""
    for node in nodes:
        if isinstance(op := node.ops[0], Control):
            for body in op.bodies:
                yield from kernel_nodes(body.nodes)
        else:
            yield node
