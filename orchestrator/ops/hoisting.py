"""Moves a product out of a loop, where each trip multiplies the next step of a sequence by the same matrix."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kernelyard.backends.ir.graph import Op, Tensor, apply
from kernelyard.backends.ir.sizes import Size, dense_strides, product, quotient

# The products of all steps are held at once, so each may be only so many columns, or so many times its step.
_FEW_COLUMNS, _MOST_GROWTH = 2048, 8


def hoist_projections(
    ops: Sequence[Op], following: Mapping[Tensor, Tensor], trips: Size | None
) -> tuple[list[Op], list[Op]]:
    """The ops to run before the loop, and its body's. `following` has the next value of each tensor of the state."""
    makers = {y: op for op in ops for y in op.outputs}
    before: list[Op] = []
    body: list[Op] = []
    for op in ops:
        if not (step := _step_read_by(op, makers, following)) or not _is_worth(op, step.inputs[0], trips):
            body.append(op)
            continue
        (steps, batch, depth), name = step.inputs[0].shape, op.output.name
        columns = op.output.shape[1]
        rows = apply("Reshape", step.inputs[:1], name, op.origin, shape=(steps * batch, depth))
        whole = apply("MatMul", [rows.output, op.inputs[1]], name, op.origin, **op.attributes)
        stack = apply("Reshape", [whole.output], name, op.origin, shape=(steps, batch, columns))
        before += [rows, whole, stack]
        if step.name == "Gather":
            index = apply("Reshape", step.inputs[1:], name, op.origin, shape=())
            body += [index, replace(step, inputs=(stack.output, index.output), output=op.output)]
        else:
            place = quotient(step.attributes["offset"], batch * depth)
            assert place is not None
            window = {"shape": (batch, columns), "strides": (columns, 1), "offset": place * batch * columns}
            body.append(replace(step, inputs=(stack.output,), attributes=window, output=op.output))
    return before, body


def _is_worth(op: Op, sequence: Tensor, trips: Size | None) -> bool:
    """Not if the loop may use little of a table, such as one of positions, or the products would be large."""
    (steps, _, depth), columns = sequence.shape, op.output.shape[1]
    if not isinstance(depth, int) or not isinstance(columns, int) or columns > max(_FEW_COLUMNS, _MOST_GROWTH * depth):
        return False
    if isinstance(steps, int) and isinstance(trips, int) and 2 * trips < steps:
        return False
    return sequence.value is None or steps == trips


def _step_read_by(op: Op, makers: Mapping[Tensor, Op], following: Mapping[Tensor, Tensor]) -> Op | None:
    """The op that takes a product's left operand from a sequence of [steps, batch, depth] outside the loop."""
    if op.name != "MatMul" or op.attributes.get("transpose_a", True) or len(op.output.shape) != 2:
        return None
    left, right = op.inputs
    step = makers.get(_behind(left, makers, "Reshape"))
    if not step or step.name not in ("Gather", "Window") or len((steps := step.inputs[0]).shape) != 3:
        return None
    if any(x in makers or x in following for x in (steps, right)) or steps.shape[1:] != left.shape:
        return None
    if left.shape[1] != right.shape[op.attributes["transpose_b"]] or left.size == 0:
        return None
    if step.name == "Gather":
        counted = step.attributes["axis"] == 0 and _counts(step.inputs[1], makers, following)
        return step if counted else None
    shape, strides, offset = (step.attributes[name] for name in ("shape", "strides", "offset"))
    dense = all(size == 1 or a == b for size, a, b in zip(shape, strides, dense_strides(shape), strict=True))
    moves = not isinstance(offset, int) and quotient(offset, product(left.shape)) is not None
    return step if dense and moves else None


def _counts(index: Tensor, makers: Mapping[Tensor, Op], following: Mapping[Tensor, Tensor]) -> bool:
    """Whether it is the trip's number, or a counter in the state. Any other index may pick from a large table."""
    if index.size != 1:
        return False
    if (index := _behind(index, makers, "Reshape", "Cast")) not in following:
        return index in makers and makers[index].name == "Position"
    update = makers.get(following[index])
    return bool(update and update.name == "Add" and all(x is index or x.value is not None for x in update.inputs))


def _behind(x: Tensor, makers: Mapping[Tensor, Op], *names: str) -> Tensor:
    while (op := makers.get(x)) and op.name in names:
        x = op.inputs[0]
    return x
