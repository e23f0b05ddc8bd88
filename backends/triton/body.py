"""Writes a nest's values and stores as Triton statements, on one tile."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from kernelyard.backends.loops.kernel import Nest, Store, Value, combiner
from kernelyard.backends.triton.spellings import TYPES, decoded, encoded, spell
from kernelyard.backends.triton.sweeps import varying
from kernelyard.backends.triton.tiling import Tiling


class Body:
    """Value 3 is `v3`, the index along axis 1 is `i1`, and `m1` masks what overhangs the tile's dimension 1."""

    def __init__(self, nest: Nest, tiling: Tiling, shape: Sequence[int], dimensions: dict[int, int]) -> None:
        """`dimensions` says along which of the tile's dimensions each axis runs; along the others, it is a scalar."""
        self.nest, self.tiling, self.shape, self.dimensions = nest, tiling, list(shape), dimensions
        self.lines: list[str] = []
        self._indent = ""
        self._defined: set[str] = set()

    @classmethod
    def tiled(cls, nest: Nest, tiling: Tiling) -> Self:
        """The tile has a dimension for each axis whose block is longer than 1."""
        axes = [axis for axis, block in enumerate(tiling.blocks) if block > 1]
        return cls(nest, tiling, [tiling.blocks[axis] for axis in axes], {axis: d for d, axis in enumerate(axes)})

    def write(self, *lines: str) -> None:
        self.lines += [self._indent + line for line in lines]

    def define(self, name: str, expression: str) -> str:
        """Assign a variable, unless it is in scope already."""
        if name not in self._defined:
            self._defined.add(name)
            self.write(f"{name} = {expression}")
        return name

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        """What is defined in a loop is forgotten after it."""
        self.write(f"{head}:")
        outer, self._defined = (self._indent, self._defined), set(self._defined)
        self._indent += "    "
        yield
        self._indent, self._defined = outer

    def lanes(self, dimension: int) -> str:
        """The numbers from 0 along one of the tile's dimensions."""
        spread = ", ".join(":" if other == dimension else "None" for other in range(len(self.shape)))
        return f"tl.arange(0, {self.shape[dimension]})" + (f"[{spread}]" if len(self.shape) > 1 else "")

    def locate(self, axes: Sequence[int], count: str) -> None:
        """Define the indices along these axes, in the tile that has this number among theirs."""
        for axis, tile in digits(count, {axis: f"tiles{axis}" for axis in axes}).items():
            block = self.tiling.blocks[axis]
            self.index(axis, f"{tile} * {block} + {self.lanes(self.dimensions[axis])}" if block > 1 else tile)

    def index(self, axis: int, expression: str) -> None:
        """Define the index along an axis, and its mask."""
        self.define(f"i{axis}", expression)
        if axis in self.dimensions:
            self.define(f"m{self.dimensions[axis]}", f"i{axis} < n{axis}")

    def spanned(self, axes: Iterable[int]) -> list[int]:
        """The tile's dimensions along which these axes run."""
        return sorted({self.dimensions[axis] for axis in axes if axis in self.dimensions})

    def needed(self, numbers: Iterable[int]) -> list[int]:
        """These values and all that they wait for, in order, less those in scope."""
        wanted, found = set(numbers), []
        for number in range(max(wanted, default=-1), -1, -1):
            if number in wanted and f"v{number}" not in self._defined:
                found.append(number)
                if not combiner(self.nest.values[number].op):
                    wanted.update(self.nest.values[number].operands)
        return found[::-1]

    def compute(self, numbers: Iterable[int]) -> None:
        """Define these values. The reductions and scans among what they need must be in scope."""
        for number in self.needed(numbers):
            value = self.nest.values[number]
            self.define(f"v{number}", _SOURCES.get(value.op, Body._computed)(self, value))

    def hoist(self, numbers: Iterable[int]) -> None:
        """Define as much of what these values need as is the same in every step of a loop."""
        varies = varying(self.nest)
        self.compute(number for number in self.needed(numbers) if not varies[number])

    def store(self, stores: Sequence[Store]) -> None:
        """Every load comes first, since an output may be given the memory of an input."""
        self.compute(store.value for store in stores)
        if self._may_race(stores):
            self.write("tl.debug_barrier()")
        for access, value, kept in stores:
            reduced = self.spanned(axis for axis, letter in enumerate(self.nest.axes) if kept and letter == "r")
            covered = [dimension for dimension in range(len(self.shape)) if dimension not in reduced]
            pointer = self.position(access)
            if not covered or self._moves(access) != covered:
                shape = [1 if dimension in reduced else size for dimension, size in enumerate(self.shape)]
                pointer = f"tl.broadcast_to({pointer}, {shape})"
            data = encoded(f"v{value}", self.nest.accesses[access].dtype)
            self.write(f"tl.store({pointer}, {data}{masked(masks(covered))})")

    def _may_race(self, stores: Sequence[Store]) -> bool:
        """Whether one thread could overwrite what another has yet to load. A lone store waits for its loads anyway."""
        if len(self.nest.stores) == 1 and "r" not in self.nest.axes:
            return False
        kinds = [(access.dtype, layout) for access, layout in zip(self.nest.accesses, self.tiling.layouts, strict=True)]
        loaded = {kinds[value.source] for value in self.nest.values if value.op == "load"}
        return any(kinds[store.access] in loaded for store in stores)

    def _moves(self, access: int) -> list[int]:
        return self.spanned(axis for axis, step in enumerate(self.nest.accesses[access].steps) if step != "0")

    def position(self, access: int) -> str:
        """Where an access is, at each point of the tile."""
        layout = self.tiling.layouts[access]
        terms = [
            f"i{axis}" if step == "1" else f"i{axis} * s{layout}_{axis}"
            for axis, step in enumerate(self.nest.accesses[access].steps)
            if step != "0"
        ]
        offset = " + ".join(terms)
        if " " in offset:
            offset = self.define(f"at{layout}", offset)
        return f"p{access} + {offset}" if offset else f"p{access}"

    def _computed(self, value: Value) -> str:
        names = [f"v{operand}" for operand in value.operands]
        return spell(value.op, names, self.nest.values[value.operands[-1]].dtype, value.dtype)

    def _scalar(self, value: Value) -> str:
        return decoded(f"c{value.source}", value.dtype)

    def _load(self, value: Value) -> str:
        load = f"tl.load({self.position(value.source)}{masked(masks(self._moves(value.source)))})"
        return decoded(load, self.nest.accesses[value.source].dtype)

    def _position(self, value: Value) -> str:
        return f"({self.position(value.source)}).to({TYPES[value.dtype]})"

    def _product(self, value: Value) -> str:
        return "product"

    def _gather(self, value: Value) -> str:
        index, length, stride = (f"v{operand}" for operand in value.operands)
        choice = self.define(f"{index}_of_{length}", f"tl.where({index} < 0, {index} + {length}, {index})")
        inside = [f"({choice} >= 0)", f"({choice} < {length})", *masks(self._moves(value.source))]
        load = f"tl.load({self.position(value.source)} + {choice} * {stride}{masked(inside)}, other=0)"
        return decoded(load, self.nest.accesses[value.source].dtype)


def masks(dimensions: Iterable[int]) -> list[str]:
    """The names of these dimensions' masks."""
    return [f"m{dimension}" for dimension in dimensions]


def masked(conditions: Sequence[str]) -> str:
    """The mask argument of a load or store, with its comma; empty if there is no condition."""
    return f", mask={' & '.join(conditions)}" if conditions else ""


def digits(count: str, bases: dict[int, str]) -> dict[int, str]:
    """Each axis's digit of a count, given each axis's base, outermost first."""
    found = {}
    for place, axis in reversed(list(enumerate(bases))):
        found[axis] = f"{count} % {bases[axis]}" if place else count
        count = f"{count} // {bases[axis]}"
    return dict(reversed(found.items()))


_SOURCES = {
    "scalar": Body._scalar,
    "load": Body._load,
    "position": Body._position,
    "product": Body._product,
    "gather": Body._gather,
}
