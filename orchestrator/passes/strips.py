"""Decides whether one device should run a chain strip by strip, so that its intermediates stay in cache."""

import math
from itertools import pairwise

from kernelyard.backends.costs import Demand, Machine
from kernelyard.backends.ir.dtypes import ITEMSIZE
from kernelyard.backends.ir.graph import Tensor
from kernelyard.lazy import dataclass
from kernelyard.orchestrator.passes.epilogues import Chain
from kernelyard.orchestrator.passes.parts import ROWS, Indivisible, Part, by_rows, static

_MOST_STRIPS = 64


@dataclass(frozen=True)
class Strips:
    """When a chain runs in strips. With `least_bytes` and `margin` 0, any does that is larger than one strip."""

    strip_bytes: int = 2**20
    """What a strip's largest intermediate should take: about a core's L2 cache."""
    least_bytes: int = 2**24
    """Smaller intermediates are left to the caches as they are."""
    margin: float = 2
    """How many times its cost the saving must be."""

    def divide(self, chain: Chain, machine: Machine) -> list[Part]:
        if len(chain) < 2:
            raise Indivisible("there is one device")
        between = [_bytes(link[-1].output) for link in chain[:-1]]
        if max(between) < self.least_bytes:
            raise Indivisible("there is one device, and its intermediates are too small for strips")
        rows = static(chain[-1][0].output.shape[ROWS], "its height")
        count = min(math.ceil(max(between) / self.strip_bytes), rows, _MOST_STRIPS)
        saved = machine.seconds(Demand(bytes=2 * sum(size for size in between if size >= self.least_bytes)))
        # Fewer strips repeat less. They still pay while each is well below the size that counts as out of cache.
        while count > 1 and 4 * max(between) / count <= (self.least_bytes or math.inf):
            parts = by_rows(chain, [1] * count)
            if saved >= self.margin * machine.seconds(_overhead(chain, parts)):
                return parts
            count //= 2
        raise Indivisible("there is one device, and strips would cost more than they save")


def _size(x: Tensor) -> int:
    return static(x.size, "there is one device, and its size")


def _bytes(x: Tensor) -> int:
    return _size(x) * ITEMSIZE[x.dtype]


def _overhead(chain: Chain, parts: list[Part]) -> Demand:
    """Copying the strips in and out, reading the weights for each, and making the halos more than once."""

    def times_read(number: int) -> float:
        height = static(chain[number][0].inputs[0].shape[ROWS], "its height")
        return sum(len(part.reaches[number].rows) for part in parts) / height

    image = chain[0][0].inputs[0]
    # The rows of a single image are read in place.
    copied = (times_read(0) - (image.shape[0] == 1)) * _bytes(image) + _bytes(chain[-1][-1].output)
    weights = (len(parts) - 1) * sum(_bytes(link[0].inputs[1]) for link in chain)
    work = multiplications = 0.0
    for number, (link, _) in enumerate(pairwise(chain), 1):
        result = link[0].output
        repeated = max(times_read(number) - 1, 0) * _size(result)
        work += repeated * len(link)
        multiplications += repeated * _size(link[0].inputs[1]) / static(result.shape[-1], "its width")
    launches = len(parts) * (len(chain) + 2)
    return Demand(launches, launches, 2 * copied + weights, work, multiplications)
