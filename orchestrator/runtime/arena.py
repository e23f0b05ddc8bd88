"""Places temporaries in one block of memory, by when they are alive."""

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence

from kernelyard.backends.devices import stages
from kernelyard.backends.ir.graph import Tensor

_ALIGNMENT = 64

Block = tuple[int, int]
"""A size and an offset."""


def pack(
    launches: Sequence[tuple[Sequence[Tensor], int | None]], sizes: Mapping[Tensor, int], last_use: Mapping[Tensor, int]
) -> tuple[dict[Tensor, int], int]:
    """Each temporary's offset, in the smallest block that is free by then, and the arena's size.

    A launch is its buffers and its device. Blocks are reused whole, so a temporary owns all up to the next offset.
    """
    blocks: dict[Tensor, Block] = {}
    free: list[Block] = []
    end = 0
    for stage in stages([device for _, device in launches] if sizes else ()):
        # Until the stage ends, a device may reuse only what it alone has used: another may be anywhere in its work.
        later: list[Block] = []
        for device, numbers in stage.items():
            own_free = free if device is None else []
            own: set[Tensor] = set()
            for number in numbers:
                used = [tensor for tensor in launches[number][0] if tensor in sizes]
                for tensor in (tensor for tensor in used if tensor not in blocks):
                    size = -(-max(sizes[tensor], 1) // _ALIGNMENT) * _ALIGNMENT
                    if not (block := _take(own_free, size) or _take(free, size)):
                        block, end = (size, end), end + size
                    blocks[tensor] = block
                    own.add(tensor)
                for tensor in used:
                    if last_use[tensor] == number:
                        insort(own_free if device is None or tensor in own else later, blocks[tensor])
            later += () if device is None else own_free
        for block in later:
            insort(free, block)
    return {tensor: offset for tensor, (_, offset) in blocks.items()}, end


def _take(free: list[Block], size: int) -> Block | None:
    place = bisect_left(free, (size, 0))
    return free.pop(place) if place < len(free) else None
