"""How a nest is cut among a launch's programs. A kernel's variant is its nests' tilings, written out."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from kernelyard.backends.loops.kernel import Nest

LEAST_DOT = 16

Mode: TypeAlias = Literal["whole", "loop", "split", "sequence", "dot"]
"""A program holds all that it reduces (`whole`), or loops over it (`loop`), or over a chunk of it and leaves partial
results to a later launch (`split`); or it steps along sequential axes (`sequence`), or computes one tile of a
product (`dot`)."""


class Factor(NamedTuple):
    """How a product's operand lies in memory."""

    dense: str
    """The size along which its stride is 1: `rows`, `columns` or `depth`; `panel` if it is in panels; else empty."""
    vector: int


class Tiling(NamedTuple):
    """All that a nest's code takes from its sizes."""

    mode: Mode
    blocks: tuple[int, ...]
    """The tile's length, a power of two, along each axis; for `dot`, along rows, columns and depth."""
    wide: bool
    """Whether positions need 64 bits."""
    layouts: tuple[int, ...]
    """For each access, the first that has the same strides."""
    vectors: tuple[int, ...]
    """For each access, a power of two that divides its offset, its dense axis's size and its other strides."""
    factors: tuple[Factor, ...] = ()

    @property
    def warps(self) -> int:
        if self.mode == "dot":
            return 8 if self.blocks[0] * self.blocks[1] >= 128 * 128 else 4
        return min(max(math.prod(self.blocks) // 512, 4), 16)

    def halved(self, nest: Nest) -> Tiling:
        """The tiling with its longest side half as long, unless that is as short as it can be."""
        longest = self.blocks.index(max(self.blocks))
        if self.blocks[longest] <= (LEAST_DOT if self.mode == "dot" else 2):
            return self
        blocks = tuple(block >> (axis == longest) for axis, block in enumerate(self.blocks))
        overflows = self.mode == "whole" and nest.axes[longest] != "k"
        return self._replace(mode="loop" if overflows else self.mode, blocks=blocks)


def to_label(tilings: Sequence[Tiling]) -> str:
    """The variant that stands for these tilings."""
    return json.dumps(tilings, separators=(",", ":"))


def from_label(label: str) -> tuple[Tiling, ...]:
    """The tilings that a variant stands for."""
    return tuple(
        Tiling(mode, tuple(blocks), wide, tuple(layouts), tuple(vectors), tuple(Factor(*it) for it in factors))
        for mode, blocks, wide, layouts, vectors, factors in json.loads(label)
    )


def axes_of(nest: Nest, letter: str) -> list[int]:
    """The axes with this letter, outermost first."""
    return [axis for axis, its in enumerate(nest.axes) if its == letter]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
