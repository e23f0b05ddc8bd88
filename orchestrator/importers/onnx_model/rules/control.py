"""Control flow that can be settled while the model is read: one branch is taken, and loops are unrolled."""

from collections.abc import Callable, Sequence
from typing import Any

from kernelyard.backends.errors import InputError
from kernelyard.orchestrator.importers.onnx_model.rules.layout import concat, unsqueeze
from kernelyard.orchestrator.importers.onnx_model.table import rule
from kernelyard.orchestrator.importers.onnx_model.writer import ModelWriter
from kernelyard.orchestrator.vocabulary.call import axis_of
from kernelyard.orchestrator.vocabulary.expression import Value

MOST_TRIPS = 1024
Subgraph = Callable[..., list[Value]]


@rule("If")
def branch(g: ModelWriter, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> Any:
    [taken] = g.numbers(condition)
    return then_branch() if taken else else_branch()


def _stacked(g: ModelWriter, parts: Sequence[Value], axis: int) -> Any:
    return concat(g, *(unsqueeze(g, part, [axis]) for part in parts), axis=axis)


def _check_trips(count: int) -> None:
    if count > MOST_TRIPS:
        raise InputError(f"a loop is unrolled, and this one is past the limit of {MOST_TRIPS} trips")


@rule("Loop")
def loop(
    g: ModelWriter, trips: Value | None = None, condition: Value | None = None, *state: Value, body: Subgraph
) -> Any:
    """Without a condition of its own, a loop ignores its body's."""
    limit, going = g.numbers(trips), g.constant(True) if condition is None else condition
    rows: list[list[Value]] = []
    while all(len(rows) < it for it in limit) and (condition is None or all(g.numbers(going))):
        _check_trips(len(rows) + 1)
        going, *made = body(g.constant(len(rows), "int64"), going, *state)
        state = tuple(made[: len(state)])
        rows.append(made[len(state) :])
    return [*state, *(_stacked(g, column, 0) for column in zip(*rows, strict=True))]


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
) -> Any:
    if g.version < 9:
        raise InputError("it is not supported before opset 9")
    state, scanned, zeros = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:], [0] * num_scan_inputs
    axes = [axis_of(axis, len(x.shape)) for x, axis in zip(scanned, scan_input_axes or zeros, strict=True)]
    [length] = {g.static(x.shape[axis], "the length of a scan") for x, axis in zip(scanned, axes, strict=True)}
    _check_trips(length)
    rows = []
    for trip in range(length):
        walks = zip(scanned, axes, scan_input_directions or zeros, strict=True)
        made = body(*state, *(g.Gather(x, ~trip if backward else trip, axis=axis) for x, axis, backward in walks))
        state = made[: len(state)]
        rows.append(made[len(state) :])
    columns = list(zip(*rows, strict=True))
    zeros = [0] * len(columns)
    stacks = zip(columns, scan_output_axes or zeros, scan_output_directions or zeros, strict=True)
    return [*state, *(_stacked(g, column[::-1] if backward else column, axis) for column, axis, backward in stacks)]
