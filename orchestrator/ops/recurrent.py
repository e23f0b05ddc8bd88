"""Recurrent layers, in one direction each. The inputs of all steps are projected first, as one product.

`x` is [steps, batch, features], and a state [batch, hidden]. Weights have a row for each gate's each unit, and the
gates are in ONNX's order.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal

from kernelyard.backends.base.errors import InputError
from kernelyard.orchestrator.ops.control import Values, scan
from kernelyard.orchestrator.ops.expanders import Indices, composite
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.maths import clamped
from kernelyard.orchestrator.ops.products import matmul
from kernelyard.orchestrator.ops.slicing import Cut, cut
from kernelyard.orchestrator.ops.table import PRODUCT

Activations = tuple[tuple[str, float, float] | Literal["sigmoid", "tanh", "relu"], ...]
"""Each is a name, or a name with its alpha and beta."""
Function = Callable[[Any], Any]

_ACTIVATIONS: dict[str, Callable[[Writer, Value, float, float], Any]] = {
    "sigmoid": lambda g, x, a, b: g.Sigmoid(x),
    "tanh": lambda g, x, a, b: g.Tanh(x),
    "relu": lambda g, x, a, b: g.ReLU(x),
    "affine": lambda g, x, a, b: x * a + b,
    "leakyrelu": lambda g, x, a, b: g.nn.LeakyReLU(x, a),
    "thresholdedrelu": lambda g, x, a, b: g.Select(x > a, x, 0),
    "scaledtanh": lambda g, x, a, b: g.Tanh(x * b) * a,
    "hardsigmoid": lambda g, x, a, b: clamped(g, x * a + b, 0, 1),
    "elu": lambda g, x, a, b: g.nn.Elu(x, a),
    "softsign": lambda g, x, a, b: x / (1 + g.Abs(x)),
    "softplus": lambda g, x, a, b: g.nn.Softplus(x),
}


def _functions(g: Writer, activations: Activations, count: int, clip: float | None) -> list[Function]:
    def function(name: str, alpha: float = 0, beta: float = 0) -> Function:
        if name not in _ACTIVATIONS:
            raise InputError(f"the activation {name!r:.40} is not one of {', '.join(_ACTIVATIONS)}")
        return lambda x: _ACTIVATIONS[name](g, x if clip is None else clamped(g, x, -clip, clip), alpha, beta)

    if len(activations) != count:
        raise InputError(f"it takes {count} activation(s) for a direction, not {len(activations)}")
    return [function(it) if isinstance(it, str) else function(*it) for it in activations]


def _agreeing(g: Writer, gates: int, x: Value, weights: Value, recurrence: Value, *state: Value) -> tuple[Any, ...]:
    """The operands, with sizes that are known to agree."""
    if (len(x.shape), len(weights.shape), len(recurrence.shape)) != (3, 2, 2):
        raise InputError(f"{x.tensor}, {weights.tensor} and {recurrence.tensor} are not steps and two matrices")
    batch, hidden = x.shape[1], recurrence.shape[1]
    matrices = (g.reshape(it, [gates * hidden, it.shape[1]]) for it in (weights, recurrence))
    return *matrices, *(g.reshape(it, [batch, hidden]) for it in state)


def weight_rows(g: Writer, weights: Value, first: Any, count: Any) -> Any:
    """Some of the first axis. Those of a constant are a constant, which a product can pack."""
    known = weights.tensor.value
    if known is not None and known.shape == weights.shape:
        return g.constant(known[first : first + count], weights.dtype)
    return cut(g, weights, {0: Cut(first, count)})


def _linear(g: Writer, x: Value, weights: Value) -> Any:
    return matmul(g, x, g.transpose(weights, [1, 0]))


def _gates(g: Writer, x: Value, count: int, hidden: Any) -> list[Any]:
    return [cut(g, x, {len(x.shape) - 1: Cut(hidden * gate, hidden)}) for gate in range(count)]


def _stepped(
    g: Writer, cell: Callable[..., Sequence[Any]], inputs: Values, state: Values, lengths: Value | None, reverse: bool
) -> tuple[Value, ...]:
    """Every step's output, and the last state. Past its length a sequence keeps its state, and gives zeros."""

    def step(old: Values, rows: Values) -> tuple[Values, Values]:
        new = cell(*rows[: len(inputs)], *old)
        if lengths is None:
            return new, new[:1]
        return [g.Select(rows[-1], *pair) for pair in zip(new, old, strict=True)], [g.Select(rows[-1], new[0], 0)]

    steps, batch, _ = inputs[0].shape
    xs = list(inputs)
    if lengths is not None:
        xs.append(g.on_axis(g.count(steps), 0, 3) < g.reshape(g.cast(lengths, "int64"), [batch, 1]))
    last, [outputs] = scan(g, step, state, xs, reverse)
    return outputs, *last


@composite("nn.RNN", level=PRODUCT)
def rnn(
    g: Writer,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value,
    h: Value,
    lengths: Indices = None,  # type: ignore[assignment]
    *,
    activations: Activations = ("tanh",),
    clip: float | None = None,
    reverse: bool = False,
) -> Any:
    weights, recurrence, h = _agreeing(g, 1, x, weights, recurrence, h)
    [f] = _functions(g, activations, 1, clip)

    def cell(given: Value, h: Value) -> list[Any]:
        return [f(given + _linear(g, h, recurrence))]

    return _stepped(g, cell, [_linear(g, x, weights) + bias], [h], lengths, reverse)


@composite("nn.GRU", level=PRODUCT)
def gru(
    g: Writer,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value,
    recurrence_bias: Value,
    h: Value,
    lengths: Indices = None,  # type: ignore[assignment]
    *,
    activations: Activations = ("sigmoid", "tanh"),
    clip: float | None = None,
    reverse: bool = False,
    linear_before_reset: bool = True,
) -> Any:
    """The gates are update, reset and new."""
    weights, recurrence, h = _agreeing(g, 3, x, weights, recurrence, h)
    (f, squash), hidden = _functions(g, activations, 2, clip), h.shape[1]
    first, last = weight_rows(g, recurrence, 0, hidden * 2), weight_rows(g, recurrence, hidden * 2, hidden)
    given = _linear(g, x, weights) + bias

    def cell(update: Value, reset: Value, new: Value, h: Value) -> list[Any]:
        if linear_before_reset:
            own = _gates(g, _linear(g, h, recurrence) + recurrence_bias, 3, hidden)
            new = new + f(reset + own[1]) * own[2]
        else:
            own = _gates(g, _linear(g, h, first), 2, hidden)
            new = new + _linear(g, f(reset + own[1]) * h, last)
        kept = f(update + own[0])
        return [(1 - kept) * squash(new) + kept * h]

    # The gates are cut once: a cut of a step, which is a cut itself, would take a kernel at every step.
    gates = _gates(g, given if linear_before_reset else given + recurrence_bias, 3, hidden)
    return _stepped(g, cell, gates, [h], lengths, reverse)


@composite("nn.LSTM", level=PRODUCT)
def lstm(
    g: Writer,
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value,
    h: Value,
    c: Value,
    lengths: Indices = None,  # type: ignore[assignment]
    peepholes: Value | None = None,
    *,
    activations: Activations = ("sigmoid", "tanh", "tanh"),
    clip: float | None = None,
    reverse: bool = False,
    coupled: bool = False,
    order: tuple[int, ...] = (0, 1, 2, 3),
) -> Any:
    """`order` has the places of the input, output, forget and cell gates. The cell's state is not clipped."""
    if sorted(order) != [0, 1, 2, 3]:
        raise InputError(f"the order {list(order)} must give each of four gates a place")
    weights, recurrence, h, c = _agreeing(g, 4, x, weights, recurrence, h, c)
    given, how = _linear(g, x, weights) + bias, (activations, clip, reverse, coupled, order)
    return lstm_steps(g, given, lambda h: _linear(g, h, recurrence), [h, c], lengths, peepholes, *how)


def lstm_steps(
    g: Writer,
    inputs: Value,
    recur: Function,
    state: Values,
    lengths: Value | None,
    peepholes: Value | None,
    activations: Activations,
    clip: float | None,
    reverse: bool,
    coupled: bool,
    order: Sequence[int] = range(4),
) -> Any:
    """`inputs` are already projected, and `recur` projects a step's last output."""
    (f, squash, _), emit = _functions(g, activations, 3, clip), _functions(g, activations, 3, None)[2]
    hidden = state[0].shape[1]
    peeps = None if peepholes is None else _gates(g, g.reshape(peepholes, [hidden * 3]), 3, hidden)

    def cell(given: Value, h: Value, c: Value) -> list[Any]:
        stored = _gates(g, recur(h) + given, 4, hidden)
        gates = [stored[place] for place in order]

        def gate(number: int, c: Value) -> Any:
            return f(gates[number] + peeps[number] * c if peeps else gates[number])

        taken = gate(0, c)
        c = (1 - taken if coupled else gate(2, c)) * c + taken * squash(gates[3])
        return [gate(1, c) * emit(c), c]

    return _stepped(g, cell, [inputs], state, lengths, reverse)
