"""Branches and loops over whatever a model's names can stand for."""

from collections.abc import Callable, Sequence
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.graph import Op
from kernelyard.backends.ir.sizes import Size
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.frontends.onnx.tracing.containers import (
    Form,
    Held,
    RanksDifferError,
    flattened,
    form_of,
    merged,
    rebuilt,
)
from kernelyard.orchestrator.frontends.onnx.tracing.writer import ModelWriter, NeedsDecision, NeedsValues, PastLimit
from kernelyard.orchestrator.ops import control
from kernelyard.orchestrator.ops.algebra import minus
from kernelyard.orchestrator.ops.expression import Value

Write = Callable[[], Sequence[Any]]


class _Side(NamedTuple):
    ops: list[Op]
    outputs: Sequence[Any]
    error: InputError | None = None


def _side(g: ModelWriter, truth: Size, holds: bool, write: Write) -> _Side:
    try:
        with g.body() as ops:
            g.decided[truth] = holds
            outputs = write()
    except (NeedsValues, PastLimit):
        raise
    except InputError as error:
        return _Side([], (), error)
    return _Side(ops, outputs)


def either(
    g: ModelWriter, truth: Size, then: Write, otherwise: Write, ranks: Sequence[int | None] = ()
) -> Sequence[Any]:
    """What one function gives or the other, by a size that is 0 or 1.

    Exporters write branches that the model's shapes make impossible, so a side that cannot be written is an error only
    for a call that takes it. If the sides differ in rank, so is one that lacks the outputs' declared `ranks`.
    """
    if (known := g.decision(truth)) is not None:
        return then() if known else otherwise()
    sides = [_side(g, truth, True, then), _side(g, truth, False, otherwise)]
    if not any(it.error for it in sides):
        try:
            return _joined(g, truth, sides)
        except RanksDifferError as error:
            sides = [it._replace(error=_rank_error(it.outputs, ranks)) for it in sides]
            if bool(sides[0].error) == bool(sides[1].error):
                raise NeedsDecision(f"{error}; export with fixed shapes", truth) from None
    if sides[0].error and sides[1].error:
        raise sides[0].error
    holds = sides[0].error is None
    g.guards.require(minus(1, truth) if holds else truth, str(sides[holds].error))
    g.decided[truth] = holds
    g.add(*sides[not holds].ops)
    return sides[not holds].outputs


def _rank_error(outputs: Sequence[Any], ranks: Sequence[int | None]) -> InputError | None:
    for place, (y, rank) in enumerate(zip(outputs, ranks, strict=False)):
        if isinstance(y, Value) and rank not in (None, len(y.shape)):
            return InputError(
                f"at these sizes, output {place} would have {len(y.shape)} axes, but is declared with {rank}"
            )
    return None


def _joined(g: ModelWriter, truth: Size, sides: Sequence[_Side]) -> list[Any]:
    pairs = list(zip(sides[0].outputs, sides[1].outputs, strict=True))
    # What both sides only pass on needs no copy, and all that is known of it stays known.
    forms = {place: merged(form_of(a), form_of(b)) for place, (a, b) in enumerate(pairs) if a is not b}
    bodies = []
    for side in sides:
        with g.body() as ops:
            flat = [x for place, form in forms.items() for x in flattened(g, side.outputs[place], form)]
        bodies.append(control.Body(side.ops + ops, flat))
    tensors = iter(control.join(g, truth, *bodies))
    return [rebuilt(g, tensors, forms[place]) if place in forms else a for place, (a, _) in enumerate(pairs)]


class _OtherFormsError(Exception):
    """A loop's body must be written again, for a state in wider forms."""

    def __init__(self, forms: list[Form]) -> None:
        self.forms = forms


def repeat(
    g: ModelWriter,
    body: Callable[[Size, Sequence[Held]], tuple[Sequence[Held], Sequence[Value]]],
    state: Sequence[Held],
    trips: Size | None,
    conditional: bool = False,
) -> tuple[list[Held], Sequence[Value]]:
    """As `control.loop`. If it is `conditional`, the state starts with the bool that keeps it going."""
    forms = [form_of(it) for it in state]

    def flat(held: Sequence[Held]) -> list[Value]:
        return [x for it, form in zip(held, forms, strict=True) for x in flattened(g, it, form)]

    def whole(tensors: Sequence[Value]) -> list[Held]:
        remaining = iter(tensors)
        return [rebuilt(g, remaining, form) for form in forms]

    def trip(number: Size, tensors: Sequence[Value]) -> control.Trip:
        g.trips = (*g.trips, number)
        following, rows = body(number, whole(tensors))
        # `control.loop` follows a tensor's sizes by itself.
        made = zip(forms, map(form_of, following), strict=True)
        wider = [old if (new := merged(old, other)).kind is Value else new for old, other in made]
        if wider != forms:
            raise _OtherFormsError(wider)
        return flat(following), rows

    while True:
        first = flat(state)
        try:
            last, stacks = control.loop(g, trip, first[conditional:], trips, first[0] if conditional else None)
        except _OtherFormsError as other:
            forms = other.forms
        else:
            return whole(last), stacks
