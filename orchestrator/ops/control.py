"""Writing sizes, branches and loops that depend on data. A body is a function that writes with the same writer."""

from collections.abc import Callable, Sequence
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.control import Branch, Choice, Loop, NameSize, ReadSizes, Require, with_bodies
from kernelyard.backends.ir.graph import Graph, Op, Tensor, apply, fused_nodes
from kernelyard.backends.ir.sizes import Size, late_names
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.ops.algebra import minus
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.hoisting import hoist_projections
from kernelyard.orchestrator.ops.slicing import Cut, cut, flipped

Values = Sequence[Value]
Trip = tuple[Values, Values]
"""A state, and some rows or their stacks."""

MOST_UNROLLED = 8


class Body(NamedTuple):
    """Ops that are not yet part of a graph."""

    ops: list[Op]
    outputs: Values

    def graph(self, inputs: Sequence[Tensor] = ()) -> Graph:
        """Each output is a copy, so none is an input, a constant or a repeat."""
        copies = [apply("Reshape", [y.tensor], y.tensor.name, shape=y.shape) for y in self.outputs]
        outputs = tuple(op.output for op in copies)
        return Graph(
            tuple(inputs), tuple(fused_nodes([("graph", self.ops + copies)], outputs)), outputs, {}, fused=False
        )


def _no_tensor(g: Writer) -> Tensor:
    """For the `output` of a control op."""
    return Tensor(g.result_name, "bool", (0,))


def read_sizes(g: Writer, x: Value, signed: bool = False) -> list[Size]:
    """The elements of a tensor of a static shape. Unless they are `signed`, none may be negative."""
    if not isinstance(count := x.tensor.size, int):
        raise InputError(f"the number of sizes in {x.tensor.name!r:.80} must be static")
    sizes: list[Size] = [g.algebra.late_size(signed) for _ in range(count)]
    if sizes:
        g.add(ReadSizes("ReadSizes", (g.cast(x, "int64").tensor,), {}, _no_tensor(g), names=tuple(map(str, sizes))))
    return sizes


def name_size(g: Writer, size: Size) -> Size:
    """The same size, in a short form. It is that of an axis, so it is not negative."""
    named = g.algebra.late_size()
    g.add(NameSize("NameSize", (), {}, _no_tensor(g), names=(str(named),), size=size))
    return named


def require(g: Writer, excess: Size, message: str) -> None:
    """Make the call fail, if it comes this way while the size is positive."""
    if not g.algebra.at_least(0, excess):
        g.add(Require("Require", (), {}, _no_tensor(g), excess=excess, message=message))


def true_places(g: Writer, mask: Value) -> Any:
    """The places in a vector of bools that are set, in order."""
    [count] = read_sizes(g, g.ReduceSum(g.cast(mask, "int64"), axis=0))
    return g.primitive("TruePlaces", mask, count=count)


def write_body(g: Writer, write: Callable[[], Values]) -> Body:
    with g.body() as ops:
        outputs = write()
    return Body(ops, outputs)


def branch(g: Writer, condition: Size, then: Callable[[], Values], otherwise: Callable[[], Values]) -> Values:
    """What `then` gives if the condition is positive, or else what `otherwise` does. Their sizes may differ."""
    if isinstance(condition, int):
        return then() if condition > 0 else otherwise()
    return join(g, condition, write_body(g, then), write_body(g, otherwise))


def join(g: Writer, condition: Size, then: Body, otherwise: Body) -> Values:
    """A branch between two bodies that have been written."""
    _check_alike(then.outputs, otherwise.outputs, "one branch gives {}, and the other {}")
    chosen: dict[tuple[Size, Size], Size] = {}
    results = []
    for a, b in zip(then.outputs, otherwise.outputs, strict=True):
        pairs = list(zip(a.shape, b.shape, strict=True))
        for pair in pairs:
            if pair[0] != pair[1] and pair not in chosen:
                chosen[pair] = g.algebra.late_size()
        results.append(Tensor(a.tensor.name, a.dtype, tuple(chosen.get(pair, pair[0]) for pair in pairs)))
    choices, bodies = (
        tuple(Choice(str(size), *pair) for pair, size in chosen.items()),
        (then.graph(), otherwise.graph()),
    )
    op = Branch("Branch", (), {}, _no_tensor(g), results=tuple(results), condition=condition, choices=choices)
    g.add(with_bodies(op, bodies))
    return [Value(g, y) for y in results]


def _check_alike(a: Values, b: Values, message: str) -> None:
    if [(x.dtype, len(x.shape)) for x in a] != [(x.dtype, len(x.shape)) for x in b]:
        listed = [", ".join(f"{x.tensor!s:.80}" for x in side[:8]) for side in (a, b)]
        raise InputError(f"{message.format(*listed)}; dtypes and numbers of axes cannot depend on data")


def loop(
    g: Writer, body: Callable[[Size, Values], Trip], state: Values, trips: Size | None, going: Value | None = None
) -> Trip:
    """The last state, and each row stacked on a new first axis. `body` takes the trip's number and the state.

    With `going`, the state starts with that bool, and the loop stops once it is false. The state's sizes may change
    from trip to trip, in which case the body is written again with those left open.
    """
    state = list(state) if going is None else [going, *state]
    open_axes: set[tuple[int, int]] = set()
    while True:
        attempt = _Attempt(g, body, state, open_axes, conditional=going is not None)
        if not (changed := attempt.changed_axes() - open_axes):
            return attempt.finish(trips)
        open_axes |= changed


class _Attempt:
    """A loop's body, written on the guess that only the `open_axes` of the state change."""

    def __init__(
        self,
        g: Writer,
        write: Callable[[Size, Values], Trip],
        state: Values,
        open_axes: set[tuple[int, int]],
        conditional: bool,
    ) -> None:
        self._g, self._first, self._trip = g, state, g.algebra.late_size()
        self._open = {place: g.algebra.late_size() for place in sorted(open_axes)}
        shapes = [[self._open.get((n, axis), it) for axis, it in enumerate(x.shape)] for n, x in enumerate(state)]
        self._inputs = [Tensor(x.tensor.name, x.dtype, tuple(it)) for x, it in zip(state, shapes, strict=True)]
        self._choices = [Choice(str(self._trip), 0, self._trip + 1)]
        outer = g.algebra.late_sizes
        with g.body() as self._ops:
            self._next, rows = write(self._trip, [Value(g, x) for x in self._inputs])
            _check_alike(state, self._next, "a loop's state is {}, and then {}")
            self._going = read_sizes(g, self._next[0])[0] if conditional else None
            inner = {str(it) for it in (self._trip, *self._open.values())} | (g.algebra.late_sizes - outer)
            self._rows, self._row_shapes = rows, [[self._steady(it, inner) for it in row.shape] for row in rows]

    def _steady(self, size: Size, inner: set[str]) -> Size:
        """A row's size, as it is known after the loop. It is 0 if it is the body's to say, and there is no trip."""
        if inner.isdisjoint(late_names(size)):
            return size
        g, last = self._g, self._g.algebra.late_size()
        self._choices.append(Choice(str(last), 0, size))
        require(g, self._trip * g.algebra.differ(last, size), "the rows that a loop stacks differ in shape")
        return last

    def changed_axes(self) -> set[tuple[int, int]]:
        pairs = enumerate(zip(self._inputs, self._next, strict=True))
        return {(n, axis) for n, (x, y) in pairs for axis, size in enumerate(x.shape) if size != y.shape[axis]}

    def finish(self, trips: Size | None) -> Trip:
        g, choices = self._g, self._choices
        for (n, axis), size in self._open.items():
            choices.append(Choice(str(size), self._first[n].shape[axis], self._next[n].shape[axis]))
        condition: Size = 1 if trips is None else minus(trips, self._trip)
        length: Size = self._trip if trips is None else g.algebra.maximum(trips, 0)
        if self._going is not None:
            going, length = g.algebra.late_size(), self._trip
            choices.append(Choice(str(going), read_sizes(g, self._first[0])[0], self._going))
            condition = going * condition
        stacks = [
            Tensor(row.tensor.name, row.dtype, (length, *shape))
            for row, shape in zip(self._rows, self._row_shapes, strict=True)
        ]
        carried = self._without_steady_state()
        inputs, following = [self._inputs[n] for n in carried], [self._next[n] for n in carried]
        updates = {x: y.tensor for x, y in zip(inputs, following, strict=True)}
        before, ops = hoist_projections(self._ops, updates, trips)
        g.add(*before)
        results = (*(Tensor(x.name, x.dtype, x.shape) for x in inputs), *stacks)
        bodies = (Body(ops, [*following, *self._rows]).graph(inputs),)
        op = Loop(
            "Loop",
            tuple(self._first[n].tensor for n in carried),
            {},
            _no_tensor(g),
            results=results,
            bodies=bodies,
            condition=condition,
            choices=tuple(choices),
        )
        g.add(with_bodies(op, bodies))
        last = {n: Value(g, y) for n, y in zip(carried, results, strict=False)}
        return [last.get(n, x) for n, x in enumerate(self._first)], [Value(g, y) for y in stacks]

    def _without_steady_state(self) -> list[int]:
        """The places of the state that changes. What is only passed on, such as weights, is made before the loop."""
        carried = []
        for n, (x, first, following) in enumerate(zip(self._inputs, self._first, self._next, strict=True)):
            if following.tensor is x and x.shape == first.shape:
                self._g.add(Op("Reshape", (first.tensor,), {"shape": x.shape}, x))
            else:
                carried.append(n)
        return carried


def row_of(g: Writer, x: Value, place: Size) -> Any:
    """One entry of the first axis."""
    return g.reshape(cut(g, x, {0: Cut(place, 1)}), x.shape[1:])


def repeat(g: Writer, body: Callable[[Size, Values], Trip], state: Values, trips: Size) -> Trip:
    """A counted loop. A few trips are written out, which any target can run."""
    if not (isinstance(trips, int) and 0 < trips <= MOST_UNROLLED):
        return loop(g, body, state, trips)
    made = []
    for number in range(trips):
        state, rows = body(number, state)
        made.append([g.reshape(row, [1, *row.shape]) for row in rows])
    return state, [g.Concat(*rows) if trips > 1 else rows[0] for rows in zip(*made, strict=True)]


def scan(g: Writer, body: Callable[[Values, Values], Trip], state: Values, xs: Values, reverse: bool = False) -> Trip:
    """A loop over the first axis of `xs`. `body` takes the state and a row of each. Stacks are in the order of `xs`."""
    length = xs[0].shape[0]

    def trip(number: Size, state: Values) -> Trip:
        place = minus(length + -1, number) if reverse else number
        return body(state, [row_of(g, x, place) for x in xs])

    state, stacks = repeat(g, trip, state, length)
    return state, [flipped(g, stack, 0) for stack in stacks] if reverse else stacks
