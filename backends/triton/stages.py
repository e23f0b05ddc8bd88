"""Writes a plain or reducing nest: the statements of one program, for each launch that the nest takes."""

import math
from collections.abc import Iterable, Sequence

from kernelyard.backends.loops.kernel import Nest, Store, combiner
from kernelyard.backends.triton.body import Body, masks
from kernelyard.backends.triton.spellings import TYPES, decoded, encoded, identity_literal, reduced, spell
from kernelyard.backends.triton.sweeps import Sweep, sweeps
from kernelyard.backends.triton.tiling import Tiling, axes_of


def stages(nest: Nest, tiling: Tiling) -> list[list[str]]:
    """A split nest takes a launch for each sweep, and one more to store its results; any other takes one."""
    passes, results = sweeps(nest), [store for store in nest.stores if store.kept]
    if tiling.mode == "whole":
        return [_Stage.tiled(nest, tiling).whole()]
    if tiling.mode == "loop":
        return [_Stage.tiled(nest, tiling).looped(passes, results)]
    chunked = [_Stage.tiled(nest, tiling).chunk(sweep) for sweep in passes]
    return [*chunked, _Stage.tiled(nest, tiling).finish(results)] if results else chunked


class _Stage(Body):
    """`program` counts the tiles along the kept axes, and in a split nest the chunks of each."""

    @property
    def _kept(self) -> list[int]:
        return axes_of(self.nest, "k")

    @property
    def _reduced(self) -> list[int]:
        return axes_of(self.nest, "r")

    def whole(self) -> list[str]:
        self.locate(self._kept, "program")
        for axis in self._reduced:
            self.index(axis, self.lanes(self.dimensions[axis]))
        for number in (number for sweep in sweeps(self.nest) for number in sweep.reductions):
            term = self.nest.values[number].operands[0]
            self.compute([term])
            inside = " & ".join(masks(self.spanned(self._reduced)))
            self._collapse(number, f"tl.where({inside}, v{term}, {self._identity(number)})")
        self.store(self.nest.stores)
        return self.lines

    def looped(self, passes: Sequence[Sweep], results: Sequence[Store]) -> list[str]:
        self.locate(self._kept, "program")
        for sweep in passes:
            self._sweep(sweep, "range(steps)")
        self.store(results)
        return self.lines

    def chunk(self, sweep: Sweep) -> list[str]:
        self.write("tile = program % programs", "chunk = program // programs")
        self.locate(self._kept, "tile")
        self._recall(self._wanted(sweep))
        self._sweep(sweep, "range(chunk, steps, chunks)")
        for number in sweep.reductions:
            shape = [size if d in self.spanned(self._kept) else 1 for d, size in enumerate(self.shape)]
            pointer = f"tl.broadcast_to({self._partial(number, 'chunk')}, {shape})"
            self.write(f"tl.store({pointer}, {encoded(f'v{number}', self.nest.values[number].dtype)})")
        return self.lines

    def finish(self, results: Sequence[Store]) -> list[str]:
        self.write("tile = program")
        self.locate(self._kept, "tile")
        self._recall(store.value for store in results)
        self.store(results)
        return self.lines

    def _wanted(self, sweep: Sweep) -> list[int]:
        terms = [self.nest.values[number].operands[0] for number in sweep.reductions]
        return [*terms, *(store.value for store in sweep.stores)]

    def _sweep(self, sweep: Sweep, steps: str) -> None:
        self.hoist(self._wanted(sweep))
        for number in sweep.reductions:
            self._start(number)
        with self.block(f"for step in {steps}"):
            self.locate(self._reduced, "step")
            self.compute(self._wanted(sweep))
            for number in sweep.reductions:
                inside = " & ".join(masks(self.spanned(self._reduced)))
                self._accumulate(number, f"v{self.nest.values[number].operands[0]}", inside)
            self.store(sweep.stores)
        for number in sweep.reductions:
            self._collapse(number, f"total{number}")

    def _recall(self, numbers: Iterable[int]) -> None:
        """Finish the reductions that these values need, from every chunk's partial result, in a fixed order."""
        reductions = [number for number in self.needed(numbers) if combiner(self.nest.values[number].op)]
        if not reductions:
            return
        along = max(self.spanned(self._reduced), key=self.shape.__getitem__)
        shape = [size if d == along or d in self.spanned(self._kept) else 1 for d, size in enumerate(self.shape)]
        for number in reductions:
            self._start(number, shape)
        with self.block(f"for first in range(0, chunks, {self.shape[along]})"):
            self.write(f"each = first + {self.lanes(along)}")
            for number in reductions:
                load = f"tl.load({self._partial(number, 'each')}, mask=each < chunks)"
                partial = self.define(f"partial{number}", decoded(load, self.nest.values[number].dtype))
                self._accumulate(number, partial, "each < chunks")
        for number in reductions:
            self._collapse(number, f"total{number}", [along])

    def _partial(self, number: int, chunk: str) -> str:
        kept = self.spanned(self._kept)
        sizes = [self.shape[dimension] for dimension in kept]
        lanes = [f"{self.lanes(dimension)} * {math.prod(sizes[place + 1 :])}" for place, dimension in enumerate(kept)]
        terms = [f"(tile * chunks + {chunk}) * {math.prod(sizes)}", *lanes]
        return " + ".join([f"partials{number}", *(term.removesuffix(" * 1") for term in terms)])

    def _combiner(self, number: int) -> str:
        return combiner(self.nest.values[number].op) or ""

    def _total_dtype(self, number: int) -> str:
        """A loop of unknown length could add more to one lane than float32 can take accurately."""
        dtype, endless = self.nest.values[number].dtype, self.tiling.mode == "loop" and self.tiling.wide
        return "float64" if endless and dtype == "float32" and self._combiner(number) == "Add" else dtype

    def _identity(self, number: int) -> str:
        return identity_literal(self._combiner(number), self.nest.values[number].dtype)

    def _start(self, number: int, shape: list[int] | None = None) -> None:
        dtype = TYPES[self._total_dtype(number)]
        self.write(f"total{number} = tl.full({shape or self.shape}, {self._identity(number)}, {dtype})")

    def _accumulate(self, number: int, term: str, inside: str) -> None:
        total, dtype = f"total{number}", self._total_dtype(number)
        self.write(
            f"{total} = tl.where({inside}, {spell(self._combiner(number), [total, term], dtype, dtype)}, {total})"
        )

    def _collapse(self, number: int, tile: str, dimensions: Sequence[int] = ()) -> None:
        dtype, own = self._total_dtype(number), self.nest.values[number].dtype
        for dimension in dimensions or self.spanned(self._reduced):
            tile = reduced(self._combiner(number), tile, dimension, dtype)
        self.define(f"v{number}", tile if dtype == own else spell("Cast", [tile], dtype, own))
