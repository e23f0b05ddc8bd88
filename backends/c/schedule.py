"""Orders a nest's work into passes. See native/nest.h for how the runtime runs them."""

from __future__ import annotations

from kernelyard.backends.costs import COSTS
from kernelyard.backends.loops.kernel import SCATTERING, Nest, Store, combiner
from kernelyard.lazy import dataclass

NO_AXIS = -1
ACCESSING = ("load", "gather", "position")
_WORTH_PARKING = 16


@dataclass(frozen=True)
class Pass:
    """One sweep over a nest's points or, if `kept`, over its kept points only. Values go by their numbers."""

    kept: bool
    values: tuple[int, ...]
    """What it needs, in order. A reduction among them is finished here, from its partial results."""
    recalled: frozenset[int]
    """Those of them that an earlier pass saved."""
    accumulated: tuple[int, ...]
    saved: tuple[int, ...]
    stores: tuple[Store, ...]
    parked: Store | None = None
    """A value that it reads from an output, where the pass before left it."""


@dataclass(frozen=True)
class Schedule:
    """A tile's columns are the nest's last axis, and its rows `row_axis`."""

    row_axis: int
    kept_axis: int
    passes: tuple[Pass, ...]


def schedule(nest: Nest, staged: bool = False) -> Schedule:
    """Reductions that do not depend on one another share a pass, and a kept pass then finishes them.

    An output may be the memory of an input, so no store comes before the last load that it could overwrite. If the
    outputs are `staged`, they are too dear to park a value in.
    """
    if "s" in nest.axes:
        return _sequential(nest)
    plain = _in_passes(nest, None)
    if not staged and (parked := _worth_parking(nest, plain)):
        thrifty = _in_passes(nest, parked)
        loads = {number for sweep in thrifty.passes if sweep.parked for number in sweep.values}
        read = [nest.accesses[nest.values[number].source] for number in loads if nest.values[number].op == "load"]
        if ("float32", nest.accesses[parked.access].steps) not in {(it.dtype, it.steps) for it in read}:
            return thrifty
    return plain


def _worth_parking(nest: Nest, plain: Schedule) -> Store | None:
    """A costly value that the last two passes both compute, such as a softmax's powers, and an output to hold it."""
    sweeps = [sweep for sweep in plain.passes if not sweep.kept]
    if len(sweeps) < 2:
        return None
    both = set(sweeps[-2].values) & set(sweeps[-1].values) - sweeps[-1].recalled
    costly = [
        n for n in both if nest.values[n].dtype == "float32" and COSTS.get(nest.values[n].op, 1) >= _WORTH_PARKING
    ]
    places = [store.access for store in sweeps[-1].stores if nest.accesses[store.access].dtype == "float32"]
    return Store(places[0], max(costly), False) if costly and places else None


def _in_passes(nest: Nest, parked: Store | None) -> Schedule:
    levels, from_results = _levels(nest)
    stages = max(levels, default=0)
    everywhere = tuple(store for store in nest.stores if not store.kept)
    once = tuple(store for store in nest.stores if store.kept)
    storing = max([stages - 1, 0, *(levels[store.value] for store in everywhere)])

    wanted: set[int] = set()

    def sweep(kept: bool, level: int, stores: tuple[Store, ...], parked: Store | None = None) -> Pass:
        """The pass whose reductions are of `level`. Passes are made last first, so it is known what to save."""
        own = [number for number, its in enumerate(levels) if its == level]
        accumulated = () if kept else tuple(number for number in own if combiner(nest.values[number].op))
        saved = tuple(number for number in own if kept and number in wanted)
        needed = {*saved, *(store.value for store in stores), *(nest.values[n].operands[0] for n in accumulated)}
        recalled = set()
        for number in reversed(range(len(levels))):
            if parked and number == parked.value:
                continue
            if number in needed and from_results[number] and not (kept and levels[number] == level):
                recalled.add(number)
            elif number in needed and not combiner(nest.values[number].op):
                needed.update(nest.values[number].operands)
        wanted.update(recalled)
        return Pass(kept, tuple(sorted(needed)), frozenset(recalled), accumulated, saved, stores, parked)

    passes = []
    for stage in reversed(range(storing + 1)):
        if stage < stages or once:
            passes.append(sweep(True, stage + 1, once if stage == storing else ()))
        if stage == storing:
            passes.append(sweep(False, stage + 1, everywhere, parked))
        else:
            passes.append(sweep(False, stage + 1, (parked,) if parked and stage == storing - 1 else ()))
    return Schedule(_row_axis(nest), nest.axes.rfind("k"), tuple(reversed(passes)))


def _sequential(nest: Nest) -> Schedule:
    """One pass down the rows; before it, a kept pass with a scatter's store does the zeroing. A sort is a kept pass."""
    if (first := nest.values[nest.stores[0].value]).op == "sort":
        sorting = Pass(True, first.operands[1:], frozenset(), (), (), nest.stores)
        return Schedule(nest.axes.rindex("s"), len(nest.axes) - 1, (sorting,))
    passes = [Pass(False, tuple(range(len(nest.values))), frozenset(), (), (), nest.stores)]
    for store in nest.stores:
        if (value := nest.values[store.value]).op in SCATTERING:
            passes.insert(0, Pass(True, value.operands[2:], frozenset(), (), (), (store,)))
    return Schedule(nest.axes.rindex("s"), len(nest.axes) - 1, tuple(passes))


def _levels(nest: Nest) -> tuple[list[int], list[bool]]:
    """For each value: how many reductions in a row it follows, and whether it is a kept value that follows any."""
    levels: list[int] = []
    varying: list[bool] = []
    for value in nest.values:
        reduces = bool(combiner(value.op))
        steps = nest.accesses[value.source].steps if value.op in ACCESSING else ""
        moves = any(letter == "r" and step != "0" for letter, step in zip(nest.axes, steps, strict=False))
        levels.append(reduces + max((levels[operand] for operand in value.operands), default=0))
        varying.append(not reduces and (moves or any(varying[operand] for operand in value.operands)))
    return levels, [level > 0 and not varies for level, varies in zip(levels, varying, strict=True)]


def _row_axis(nest: Nest) -> int:
    if "k" not in nest.axes:
        return len(nest.axes) - 2
    if "r" in nest.axes:
        return nest.axes.rfind("r" if nest.axes[-1] == "k" else "k")
    if not nest.product:
        for access in nest.accesses:
            if access.steps[-1] == "n" and "1" in access.steps:
                # The runtime transposes such an operand in registers when its dense axis is the tile's rows.
                return access.steps.index("1")
    return len(nest.axes) - 2
