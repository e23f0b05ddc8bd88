"""A kernel that is specialised to its sizes: they go into the variant, and from there into the code."""

import json

from kernelyard.backends.loops.kernel import Binding, Kernel
from kernelyard.lazy import NamedTuple

_TILE = 8192  # as in native/runtime.h


class FixedNumbers(NamedTuple):
    """What one nest is always called with."""

    sizes: list[int]
    strides: list[list[int]]

    @property
    def width(self) -> int:
        """The columns that most tiles will have. Other widths take the general loop."""
        columns = self.sizes[-1]
        if columns <= _TILE:
            return columns
        return -(-columns // -(-columns // _TILE) // 16) * 16


def variant(binding: Binding) -> str:
    """A nest with a dynamic size stays generic. Scalars stay arguments: they may be weights, and code is shared."""
    nests = []
    for nest in binding.nests:
        strides = [placement[1:] for placement in nest.placements]
        static = all(isinstance(number, int) for row in (nest.sizes, *strides) for number in row)
        nests.append((nest.sizes, strides) if static else None)
    return json.dumps(nests, separators=(",", ":"))


def fixed_numbers(kernel: Kernel) -> list[FixedNumbers | None]:
    """For each nest."""
    if kernel.basic or not kernel.variant.startswith("["):
        return [None] * len(kernel.nests)
    # A history of 0.1.0 lists each nest's scalars too.
    return [FixedNumbers(*numbers[:2]) if numbers else None for numbers in json.loads(kernel.variant)]
