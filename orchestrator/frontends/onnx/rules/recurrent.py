"""Recurrent layers: the library's op for each direction."""

from collections.abc import Callable, Sequence
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.orchestrator.frontends.onnx.rules.table import rule
from kernelyard.orchestrator.frontends.onnx.tracing.writer import ModelWriter
from kernelyard.orchestrator.ops.expression import Value
from kernelyard.orchestrator.ops.recurrent import weight_rows
from kernelyard.orchestrator.ops.slicing import Cut, cut

Given = Value | None
_REVERSED = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
_DEFAULTS = {
    "affine": (1.0, 0.0),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "elu": (1.0,),
}
"""The alpha and beta of the activations that take them."""


def _activations(names: Sequence[str | bytes], *lists: Sequence[float]) -> list[tuple[Any, ...]]:
    """Each takes the next alpha and beta only if it uses them."""
    stated, found = [iter(it) for it in lists], []
    for name in ((it.decode(errors="replace") if isinstance(it, bytes) else it).lower() for it in names):
        numbers = [next(its, default) for its, default in zip(stated, _DEFAULTS.get(name, ()), strict=False)]
        found.append((name, *numbers, 0.0, 0.0)[:3])
    return found


def part(g: ModelWriter, x: Value, axis: int, place: int) -> Any:
    taken = cut(g, x, {axis: Cut(place, 1)}) if axis else weight_rows(g, x, place, 1)
    return g.reshape(taken, x.shape[:axis] + x.shape[axis + 1 :])


def recurrent_layer(
    g: ModelWriter,
    write: Callable[..., tuple[Value, ...]],
    usual: Sequence[str],
    inputs: Sequence[Any],
    states: Sequence[Given],
    *,
    direction: str,
    layout: int = 0,
    hidden_size: int | None = None,
    clip: float | None = None,
    activations: Sequence[bytes] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> Any:
    """`write` is given a direction's number, its input and matrices, two biases, its states, and the lengths."""
    x, weights, recurrence, bias, lengths = inputs
    if direction not in _REVERSED:
        raise InputError(f"its direction must be one of {', '.join(_REVERSED)}, not {direction!r:.40}")
    x, count = g.transpose(x, [1, 0, 2]) if layout else x, len(_REVERSED[direction])
    steps, batch, _ = x.shape
    _, units, hidden = recurrence.shape
    weights, recurrence = (g.reshape(it, [count, units, it.shape[2]]) for it in (weights, recurrence))
    zero, functions = (
        g.constant(0, x.dtype),
        _activations(activations or [*usual] * count, activation_alpha, activation_beta),
    )
    bias = g.expand(zero, [count, 2, units]) if bias is None else g.reshape(bias, [count, 2, units])
    shape = [batch, count, hidden] if layout else [count, batch, hidden]
    states = [g.expand(zero, shape) if it is None else g.reshape(it, shape) for it in states]
    if lengths is not None:
        g.guards.between(lengths, 0, steps, f"a length is out of range for a size of {steps!s:.80}")
    made = []
    for number, reverse in enumerate(_REVERSED[direction]):
        *matrices, both = (part(g, it, 0, number) for it in (weights, recurrence, bias))
        biases, firsts = [part(g, both, 0, half) for half in (0, 1)], [part(g, it, layout, number) for it in states]
        own = functions[number * len(usual) :][: len(usual)]
        made.append(write(number, [x, *matrices], biases, firsts, lengths, activations=own, clip=clip, reverse=reverse))

    def stacked(parts: Sequence[Any], axis: int) -> Any:
        return g.Concat(*(g.reshape(it, [*it.shape[:axis], 1, *it.shape[axis:]]) for it in parts), axis=axis)

    outputs, *lasts = zip(*made, strict=True)
    if lengths is not None:  # as in ONNX Runtime, an empty sequence ends in zeros
        lasts = [tuple(g.Select(g.on_axis(lengths, 0, 2) > 0, it, 0) for it in parts) for parts in lasts]
    y = stacked(outputs, 1)
    return g.transpose(y, [2, 0, 1, 3]) if layout else y, *(stacked(parts, layout) for parts in lasts)


@rule("RNN", widen=True, also=recurrent_layer)
def rnn(
    g: ModelWriter, x: Value, w: Value, r: Value, b: Given = None, lengths: Given = None, h: Given = None, **stated: Any
) -> Any:
    def write(_: int, operands: Any, biases: Any, states: Any, lengths: Given, **attributes: Any) -> Any:
        return g.nn.RNN(*operands, g.Add(*biases), *states, lengths, **attributes)

    return recurrent_layer(g, write, ["tanh"], [x, w, r, b, lengths], [h], **stated)


@rule("GRU", widen=True, also=recurrent_layer)
def gru(
    g: ModelWriter,
    x: Value,
    w: Value,
    r: Value,
    b: Given = None,
    lengths: Given = None,
    h: Given = None,
    *,
    linear_before_reset: int = 0,
    **stated: Any,
) -> Any:
    def write(_: int, operands: Any, biases: Any, states: Any, lengths: Given, **attributes: Any) -> Any:
        return g.nn.GRU(
            *operands, *biases, *states, lengths, linear_before_reset=bool(linear_before_reset), **attributes
        )

    return recurrent_layer(g, write, ["sigmoid", "tanh"], [x, w, r, b, lengths], [h], **stated)


@rule("LSTM", widen=True, also=recurrent_layer)
def lstm(
    g: ModelWriter,
    x: Value,
    w: Value,
    r: Value,
    b: Given = None,
    lengths: Given = None,
    h: Given = None,
    c: Given = None,
    peepholes: Given = None,
    *,
    input_forget: int,
    **stated: Any,
) -> Any:
    def write(number: int, operands: Any, biases: Any, states: Any, lengths: Given, **attributes: Any) -> Any:
        more = [lengths]
        if peepholes is not None:
            whole = g.Position(shape=operands[0].shape[1:2], offset=operands[0].shape[0])
            more = [whole if lengths is None else lengths, part(g, peepholes, 0, number)]
        return g.nn.LSTM(*operands, g.Add(*biases), *states, *more, coupled=bool(input_forget), **attributes)

    return recurrent_layer(g, write, ["sigmoid", "tanh", "tanh"], [x, w, r, b, lengths], [h, c], **stated)
