"""How a nest is cut among a launch's programs. A kernel's variant is its nests' tilings, written out."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.ir.sizes import Size
from kernelyard.backends.loops.kernel import Nest

LEAST_DOT = 16
_GUESS = 1024

Mode: TypeAlias = Literal["whole", "loop", "split", "sequence", "dot", "grouped", "attention"]
"""A program holds all that it reduces (`whole`), or loops over it (`loop`), or over a chunk of it and leaves partial
results to a later launch (`split`); or it steps along sequential axes (`sequence`), or computes one tile of a
product (`dot`), of a convolution with many narrow groups (`grouped`) or of an `attention`."""

DOTS = ("dot", "attention")


class Factor(NamedTuple):
    """How a product's operand lies in memory."""

    dense: str
    """The size along which its stride is 1: `rows`, `columns` or `depth`; `panel` if it is in panels; else empty.

    In an attention it is `places` or `features`, or `row` for a mask that is one dense row for each of the batch."""
    vector: int


class Tiling(NamedTuple):
    """All that a nest's code takes from its sizes."""

    mode: Mode
    blocks: tuple[int, ...]
    """The tile's length, a power of two, along each axis; for a product, along rows, columns and depth; for an
    attention, along queries, the values' features, keys and the keys' features."""
    wide: bool = False
    """Whether positions need 64 bits."""
    layouts: tuple[int, ...] = ()
    """For each access, the first that has the same strides."""
    vectors: tuple[int, ...] = ()
    """For each access, a power of two that divides its offset, its dense axis's size and its other strides."""
    factors: tuple[Factor, ...] = ()
    warps: int = 4
    stages: int = 3
    """How many steps of a product's loop are in flight at once."""
    even: bool = False
    """Whether a product's steps divide its depth, or in a convolution each group's channels; whether an
    attention's features fill its tiles."""
    chunks: int = 1
    """How many programs share the depth of each of a product's tiles."""

    @property
    def summed_rows(self) -> int:
        """The rows of a tile in the launch that adds up a product's chunks."""
        return max(128 * self.warps // self.blocks[1], 2)

    def halved(self, nest: Nest) -> Tiling:
        """The tiling with its longest side, or an attention's step, half as long, if that can be shorter."""
        longest = self.blocks.index(max(self.blocks))
        if self.mode == "attention":  # a head's features must all be in the tile
            longest = 2 if self.blocks[2] > LEAST_DOT else 0
        if self.blocks[longest] <= (LEAST_DOT if self.mode in DOTS else 2):
            return self
        blocks = tuple(block >> (axis == longest) for axis, block in enumerate(self.blocks))
        overflows = self.mode == "whole" and nest.axes[longest] != "k"
        return self._replace(mode="loop" if overflows else self.mode, blocks=blocks, stages=2)


def to_label(tilings: Sequence[Tiling]) -> str:
    """The variant that stands for these tilings."""
    return json.dumps(tilings, separators=(",", ":"))


@lru_cache(4096)
def from_label(label: str) -> tuple[Tiling, ...]:
    """The tilings that a variant stands for."""
    return tuple(
        Tiling(mode, tuple(blocks), wide, tuple(layouts), tuple(vectors), tuple(Factor(*it) for it in factors), *rest)
        for mode, blocks, wide, layouts, vectors, factors, *rest in json.loads(label)
    )


def axes_of(nest: Nest, letter: str) -> list[int]:
    """The axes with this letter, outermost first."""
    return [axis for axis, its in enumerate(nest.axes) if its == letter]


def guess(size: Size) -> int:
    """A guess at a dynamic size steers a choice, but is never relied on."""
    return abs(size) if isinstance(size, int) else abs(size.coefficient) * _GUESS


def power_above(size: Size) -> int:
    return 1 << max(guess(size) - 1, 0).bit_length()


def vector(dtype: str, multiples: Sequence[Size]) -> int:
    """How many elements one instruction can move, if each of these numbers must be a multiple of that."""
    most = min(16 // ITEMSIZE[dtype], 8)
    common = math.gcd(most, *(size if isinstance(size, int) else size.coefficient for size in multiples))
    return common if common >= min(most, 4) else 1


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
