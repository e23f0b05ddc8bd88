"""Branches and loops. What can be settled while the model is read, is: one branch is taken, or a loop is unrolled."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.sizes import Size, is_late
from kernelyard.orchestrator.frontends.onnx.package import ValueInfoProto
from kernelyard.orchestrator.frontends.onnx.rules.layout import concat, unsqueeze
from kernelyard.orchestrator.frontends.onnx.rules.table import rule
from kernelyard.orchestrator.frontends.onnx.tracing.containers import Held
from kernelyard.orchestrator.frontends.onnx.tracing.dtypes import dtype_of
from kernelyard.orchestrator.frontends.onnx.tracing.flow import either, repeat
from kernelyard.orchestrator.frontends.onnx.tracing.writer import ModelWriter, Subgraph
from kernelyard.orchestrator.ops import control
from kernelyard.orchestrator.ops.call import axis_of
from kernelyard.orchestrator.ops.expression import Value
from kernelyard.orchestrator.ops.slicing import Cut, cut, flipped

MOST_TRIPS = 1024
"""That are unrolled."""


@rule("If")
def branch(g: ModelWriter, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Any:
    [truth] = g.sizes(condition) if g.control else g.numbers(condition)
    return list(either(g, truth, then_branch.write, else_branch.write))


def _stacked(g: ModelWriter, parts: Sequence[Value], axis: int) -> Any:
    return concat(g, *(unsqueeze(g, part, [axis]) for part in parts), axis=axis)


def _no_rows(g: ModelWriter, body: Subgraph, inputs: Sequence[Held], axes: Sequence[int]) -> list[Value]:
    """A body's last outputs, stacked along these axes after no trip. It is written only to learn their shapes."""
    if not axes:
        return []
    try:
        with g.body(), g.guards.suspended():
            rows = body.write(*inputs)[-len(axes) :]
    except InputError:  # a trip that is never taken need not be possible
        rows = [_as_declared(g, it) for it in body.outputs[-len(axes) :]]
    stacks = []
    for row, axis in zip(rows, axes, strict=True):
        place, shape = axis_of(axis, len(row.shape) + 1), [0 if is_late(size) else size for size in row.shape]
        stacks.append(g.expand(g.constant(0, row.dtype), [*shape[:place], 0, *shape[place:]]))
    return stacks


def _as_declared(g: ModelWriter, declared: ValueInfoProto) -> Any:
    """As in ONNX Runtime, a size that is not stated is 0."""
    stated = declared.type.tensor_type
    return g.expand(g.constant(0, dtype_of(stated.elem_type)), [max(it.dim_value, 0) for it in stated.shape.dim])


def _check_trips(g: ModelWriter, count: int) -> bool:
    """Whether so many trips are unrolled."""
    if count > MOST_TRIPS and not g.control:
        raise InputError(f"a loop is unrolled, and this one is past the limit of {MOST_TRIPS} trips")
    return count <= MOST_TRIPS


def _settled(g: ModelWriter, x: Value) -> Any:
    """A value's one element, or None if that is for each call to tell."""
    [it] = g.known(x) if g.control else g.numbers(x)
    return it if isinstance(it, int) else None


@rule("Loop")
def loop(
    g: ModelWriter, trips: Value | None = None, condition: Value | None = None, *state: Held, body: Subgraph
) -> Any:
    """Without a condition of its own, a loop ignores its body's."""
    if trips is None and condition is None:
        raise InputError("it never ends: it has neither a count nor a condition")
    unrolled = _unrolled(g, trips, condition, state, body)
    return _looped(g, trips, condition, state, body) if unrolled is None else unrolled


def _unrolled(
    g: ModelWriter, trips: Value | None, condition: Value | None, state: Sequence[Held], body: Subgraph
) -> list[Any] | None:
    limit, going = None if trips is None else _settled(g, trips), g.constant(True) if condition is None else condition
    if trips is not None and (limit is None or (limit > MOST_TRIPS and g.control)):
        return None
    rows: list[list[Value]] = []
    while limit is None or len(rows) < limit:
        if (goes_on := condition is None or _settled(g, going)) is None:
            return None
        if not goes_on:
            break
        if not _check_trips(g, len(rows) + 1):
            return None
        going, *made = body.write(g.constant(len(rows), "int64"), going, *state)
        state = made[: len(state)]
        rows.append(made[len(state) :])
    if not rows:
        axes = [0] * (len(body.outputs) - 1 - len(state))
        return [*state, *_no_rows(g, body, [g.constant(0, "int64"), going, *state], axes)]
    return [*state, *(_stacked(g, column, 0) for column in zip(*rows, strict=True))]


class _MayStopError(Exception):
    """A body's condition is not always true."""


def _looped(
    g: ModelWriter, trips: Value | None, condition: Value | None, state: Sequence[Held], body: Subgraph
) -> list[Any]:
    """Most loops that have a condition only count. Taken as such, they know the length of their stacks at once."""
    [limit] = g.sizes(trips) or [None]
    true = g.constant(True) if condition is None else g.expand(g.constant(True), condition.shape)

    def trip(number: Size, state: Sequence[Held]) -> tuple[list[Any], list[Value]]:
        going, *made = body.write(g.number(number, "int64"), true, *state)
        return [g.reshape(going, []), *made[: len(state)]], made[len(state) :]

    def counted(number: Size, state: Sequence[Held]) -> tuple[list[Any], list[Value]]:
        (going, *following), rows = trip(number, state)
        if condition is not None and _settled(g, going) != 1:
            raise _MayStopError
        return following, rows

    if limit is not None:
        with suppress(_MayStopError):
            last, stacks = repeat(g, counted, state, limit if condition is None else limit * g.sizes(condition)[0])
            return [*last, *stacks]
    assert condition is not None
    first = [g.reshape(condition, []), *state]
    last, stacks = repeat(g, lambda number, state: trip(number, state[1:]), first, limit, conditional=True)
    return [*last[1:], *stacks]


def _moved(g: ModelWriter, x: Value, source: int, place: int) -> Any:
    """With one axis in another place."""
    order = [axis for axis in range(len(x.shape)) if axis != source]
    return g.transpose(x, [*order[:place], source, *order[place:]])


def _scanned(
    g: ModelWriter,
    body: Subgraph,
    state: Sequence[Value],
    xs: Sequence[Value],
    axes: Sequence[int],
    backward: Sequence[int],
) -> list[Any]:
    """A loop along the first axis of `xs`. `axes` and `backward` are for its stacks."""
    for x in xs[1:]:
        g.guards.at_most(g.algebra.differ(x.shape[0], xs[0].shape[0]), 0, "its inputs differ in length")

    def trip(number: Size, state: Sequence[Held]) -> tuple[list[Any], list[Value]]:
        made = body.write(*state, *(control.row_of(g, x, number) for x in xs))
        return made[: len(state)], made[len(state) :]

    last, stacks = repeat(g, trip, state, xs[0].shape[0])
    zeros = [0] * len(stacks)
    stacks = [flipped(g, y, 0) if back else y for y, back in zip(stacks, backward or zeros, strict=True)]
    return [
        *last,
        *(_moved(g, y, 0, axis_of(axis, len(y.shape))) for y, axis in zip(stacks, axes or zeros, strict=True)),
    ]


def _scanned_in_batches(
    g: ModelWriter, body: Subgraph, lengths: Value | None, inputs: Sequence[Value], count: int, backward: Sequence[int]
) -> Sequence[Value]:
    """Opset 8 scans each entry of the first axis for its own length, and fills the rest of its stacks with zeros."""
    batch, longest = inputs[-1].shape[:2]
    if lengths is not None:
        g.guards.between(lengths, 0, longest, f"a length is out of range for a size of {longest!s:.80}")

    def entry(number: Size, _: Sequence[Held]) -> tuple[list[Any], list[Value]]:
        rows = [control.row_of(g, x, number) for x in inputs]
        [length] = [longest] if lengths is None else g.sizes(control.row_of(g, lengths, number))
        xs = [cut(g, x, {0: Cut(0, length)}) for x in rows[-count:]]
        xs = [flipped(g, x, 0) if back else x for x, back in zip(xs, backward or [0] * count, strict=True)]
        made, kept = _scanned(g, body, rows[:-count], xs, (), ()), len(rows) - count
        return [], [*made[:kept], *(g.Gather(stack, g.count(longest)) for stack in made[kept:])]

    return repeat(g, entry, [], batch)[1]


@rule("Scan")
def scan(
    g: ModelWriter,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    directions: Sequence[int] = (),
) -> Any:
    if g.version < 9:
        return _scanned_in_batches(g, body, inputs[0], inputs[1:], num_scan_inputs, directions)
    state, scanned, zeros = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:], [0] * num_scan_inputs
    axes = [axis_of(axis, len(x.shape)) for x, axis in zip(scanned, scan_input_axes or zeros, strict=True)]
    lengths = {x.shape[axis] for x, axis in zip(scanned, axes, strict=True)}
    if g.control and not all(isinstance(it, int) and it <= MOST_TRIPS for it in lengths):
        xs = [_moved(g, x, axis, 0) for x, axis in zip(scanned, axes, strict=True)]
        xs = [flipped(g, x, 0) if back else x for x, back in zip(xs, scan_input_directions or zeros, strict=True)]
        return _scanned(g, body, state, xs, scan_output_axes, scan_output_directions)
    [length] = {g.static(it, "the length of a scan") for it in lengths}
    _check_trips(g, length)
    if not length:
        firsts = [
            g.expand(g.constant(0, x.dtype), x.shape[:axis] + x.shape[axis + 1 :])
            for x, axis in zip(scanned, axes, strict=True)
        ]
        return [
            *state,
            *_no_rows(g, body, [*state, *firsts], scan_output_axes or [0] * (len(body.outputs) - len(state))),
        ]
    rows = []
    for trip in range(length):
        walks = zip(scanned, axes, scan_input_directions or zeros, strict=True)
        made = body.write(*state, *(g.Gather(x, ~trip if backward else trip, axis=axis) for x, axis, backward in walks))
        state = made[: len(state)]
        rows.append(made[len(state) :])
    columns = list(zip(*rows, strict=True))
    zeros = [0] * len(columns)
    stacks = zip(columns, scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    return [*state, *(_stacked(g, column[::-1] if backward else column, axis) for column, axis, backward in stacks)]
