"""Places temporaries in one block of memory, by when they are alive."""

from bisect import bisect_left, insort
from collections.abc import Mapping, Sequence

from kernelyard.backends.plan.devices import stages

ALIGNMENT = 64
# Placing the largest first often saves a third, but its time grows as the blocks times the temporaries.
_LEAST_REPACKED, _MOST_COMPARISONS = 2**21, 2**17

Block = tuple[int, int]
"""A size and an offset."""
Launches = Sequence[tuple[Sequence[int], int | None]]
Placed = tuple[dict[int, int], int]


def pack(launches: Launches, sizes: Mapping[int, int], last_use: Mapping[int, int]) -> Placed:
    """Each temporary's offset, and the arena's size.

    A launch is its slots and its device. Blocks are reused whole, so a temporary owns all up to the next offset.
    """
    offsets, end = _in_order(launches, sizes, last_use)
    is_quick = len(set(offsets.values())) * max(len(offsets), len(launches)) <= _MOST_COMPARISONS
    if end >= _LEAST_REPACKED and is_quick and all(device is None for _, device in launches):
        return min((offsets, end), _largest_first(launches, sizes, last_use), key=lambda it: it[1])
    return offsets, end


def _padded(size: int) -> int:
    return -(-max(size, 1) // ALIGNMENT) * ALIGNMENT


def _largest_first(launches: Launches, sizes: Mapping[int, int], last_use: Mapping[int, int]) -> Placed:
    """Each goes in the smallest block that is free all its life. A life is a bit for each launch."""
    first = {slot: number for number in reversed(range(len(launches))) for slot in launches[number][0] if slot in sizes}
    offsets, end, taken = dict[int, int](), 0, dict[int, int]()
    for slot in sorted(first, key=lambda slot: (-sizes[slot], first[slot])):
        life = (2 << last_use[slot]) - (1 << first[slot])
        offset = offsets[slot] = next((offset for offset in reversed(taken) if not taken[offset] & life), end)
        taken[offset] = taken.get(offset, 0) | life
        end += _padded(sizes[slot]) if offset == end else 0
    return offsets, end


def _in_order(launches: Launches, sizes: Mapping[int, int], last_use: Mapping[int, int]) -> Placed:
    """Each goes in the smallest block that is free by then."""
    blocks: dict[int, Block] = {}
    free: list[Block] = []
    end = 0
    for stage in stages([device for _, device in launches] if sizes else ()):
        # Until the stage ends, a device may reuse only what it alone has used: another may be anywhere in its work.
        later: list[Block] = []
        for device, numbers in stage.items():
            own_free = free if device is None else []
            own: set[int] = set()
            for number in numbers:
                used = [slot for slot in launches[number][0] if slot in sizes]
                for slot in used:
                    if slot in blocks:
                        continue
                    size = _padded(sizes[slot])
                    if not (block := _take(own_free, size) or _take(free, size)):
                        block, end = (size, end), end + size
                    blocks[slot] = block
                    own.add(slot)
                for slot in used:
                    if last_use[slot] == number:
                        insort(own_free if device is None or slot in own else later, blocks[slot])
            later += () if device is None else own_free
        for block in later:
            insort(free, block)
    return {slot: offset for slot, (_, offset) in blocks.items()}, end


def _take(free: list[Block], size: int) -> Block | None:
    place = bisect_left(free, (size, 0))
    return free.pop(place) if place < len(free) else None
