"""Places temporaries in one block of memory, by when they are alive."""

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence

from kernelyard.backends.ir.graph import Tensor

_ALIGNMENT = 64


def pack(
    launches: Sequence[tuple[Sequence[Tensor], int | None]], sizes: Mapping[Tensor, int], last_use: Mapping[Tensor, int]
) -> tuple[dict[Tensor, int], int]:
    """Each temporary's offset, in the smallest block that is free by then, and the arena's size.

    A launch is its buffers and its device.
    """
    blocks: dict[Tensor, tuple[int, int]] = {}
    free: list[tuple[int, int]] = []
    end = 0
    for number, (buffers, _) in enumerate(launches if sizes else ()):
        used = [tensor for tensor in buffers if tensor in sizes]
        for tensor in used:
            if tensor in blocks:
                continue
            size = -(-sizes[tensor] // _ALIGNMENT) * _ALIGNMENT
            if (place := bisect_left(free, (size, 0))) < len(free):
                blocks[tensor] = free.pop(place)
            else:
                blocks[tensor], end = (size, end), end + size
        for tensor in used:
            if last_use[tensor] == number:
                insort(free, blocks[tensor])
    return {tensor: offset for tensor, (_, offset) in blocks.items()}, end
