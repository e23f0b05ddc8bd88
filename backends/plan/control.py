"""Writes the instructions of a graph that has control ops. Branches and loops become jumps."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from kernelyard.backends.ir import control
from kernelyard.backends.ir.demands import demands
from kernelyard.backends.ir.dimensions import has_late_sizes
from kernelyard.backends.ir.graph import Control, Graph, Node, Op, Tensor
from kernelyard.backends.ir.sizes import Size, is_late, symbol
from kernelyard.backends.plan.instructions import (
    Copy,
    CopyRow,
    Instruction,
    Jump,
    Launch,
    ReadSizes,
    Require,
    Reserve,
    SetSizes,
    nbytes,
)

Piece = tuple[Node, Sequence[Tensor], Callable[[Mapping[Tensor, int]], Launch]]
"""A kernel's node, its buffers, and what gives its launch once those have slots."""


class ControlWriter:
    """The `given` tensors have the first slots, and the rest are numbered as they come. `tensors` has each slot's."""

    def __init__(self, instructions: list[Instruction], given: Sequence[Tensor], pieces: Iterable[Piece]) -> None:
        self.instructions, self.tensors = instructions, list(given)
        self.slots = {tensor: slot for slot, tensor in enumerate(given)}
        self._written: set[Tensor] = set()
        self._pieces = list(pieces)[::-1]

    def graph(self, graph: Graph, checked: set[Size] | None = None) -> None:
        """`checked` is given for a body, and holds the demands that have been met by then."""
        nested, checked = checked is not None, set(checked or ())
        for node in graph.nodes:
            if isinstance(op := node.ops[0], Control):
                self._control(op, checked)
                continue
            # A node whose kernel failed has become several.
            unmade = set(node.outputs)
            while unmade:
                piece, buffers, launch = self._pieces.pop()
                unmade.difference_update(piece.outputs)
                self._check([it for it in piece.ops if nested or has_late_sizes(it)], checked)
                for tensor in buffers:
                    if tensor not in self.slots or (tensor in piece.outputs and tensor not in self._written):
                        self._reserve_if_late(tensor)
                self.instructions.append(launch(self.slots))

    def copy(self, to: Tensor, source: Tensor) -> None:
        if source.size != 0:
            self.instructions.append(Copy(self._slot(to), self._slot(source), nbytes(source)))

    def _slot(self, tensor: Tensor) -> int:
        if tensor not in self.slots:
            self.slots[tensor] = len(self.tensors)
            self.tensors.append(tensor)
        return self.slots[tensor]

    def _reserve_if_late(self, tensor: Tensor) -> None:
        slot = self._slot(tensor)
        self._written.add(tensor)
        if is_late(tensor.size):
            self.instructions.append(Reserve(slot, nbytes(tensor)))

    def _check(self, ops: Iterable[Op], checked: set[Size]) -> None:
        for excess, message in (demand for op in ops for demand in demands(op)):
            if excess not in checked:
                checked.add(excess)
                self.instructions.append(Require(excess, message))

    def _assign(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        for to, source in zip(targets, sources, strict=True):
            self.instructions.append(Reserve(self._slot(to), nbytes(source)))
            self.copy(to, source)

    def _set(self, choices: Sequence[control.Choice], second: bool) -> None:
        if choices:
            sizes = [it.second if second else it.first for it in choices]
            self.instructions.append(SetSizes(tuple(it.name for it in choices), tuple(sizes)))

    def _jump_ahead(self, unless: Size) -> Callable[[], None]:
        """Gives what lands the jump on the instruction that is written next."""
        place = len(self.instructions)
        self.instructions.append(Jump(place, unless))

        def land() -> None:
            self.instructions[place] = Jump(len(self.instructions), unless)

        return land

    def _control(self, op: Control, checked: set[Size]) -> None:
        if isinstance(op, control.ReadSizes):
            self.instructions.append(ReadSizes(self._slot(op.inputs[0]), op.names))
        elif isinstance(op, control.NameSize):
            self.instructions.append(SetSizes(op.names, (op.size,)))
        elif isinstance(op, control.Require):
            self.instructions.append(Require(op.excess, op.message))
        elif isinstance(op, control.Branch):
            self._branch(op, checked)
        elif isinstance(op, control.Loop):
            self._loop(op, checked)

    def _branch(self, op: control.Branch, checked: set[Size]) -> None:
        def write(second: bool) -> None:
            self.graph(op.bodies[second], checked)
            self._assign(op.results, op.bodies[second].outputs)
            self._set(op.choices, second)

        otherwise = self._jump_ahead(op.condition)
        write(second=False)
        end = self._jump_ahead(0)
        otherwise()
        write(second=True)
        end()

    def _loop(self, op: control.Loop, checked: set[Size]) -> None:
        [body], trip = op.bodies, symbol(op.choices[0].name)
        count = len(body.inputs)
        state, stacks = op.results[:count], op.results[count:]
        self.slots |= {inner: self._slot(result) for inner, result in zip(body.inputs, state, strict=True)}
        self._set(op.choices, second=False)
        self._assign(state, control.operands(op))
        self.instructions += [Reserve(self._slot(stack), nbytes(stack)) for stack in stacks]
        start, end = len(self.instructions), self._jump_ahead(op.condition)
        self.graph(body, checked)
        for stack, row in zip(stacks, body.outputs[count:], strict=True):
            if row.size != 0:
                self.instructions.append(Reserve(self._slot(stack), (trip + 1) * nbytes(row)))
                self.instructions.append(CopyRow(self._slot(stack), self._slot(row), nbytes(row), trip))
        self._assign(state, body.outputs[:count])
        self._set(op.choices, second=True)
        self.instructions.append(Jump(start, 0))
        end()
