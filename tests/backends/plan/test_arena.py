import random
from itertools import combinations

from kernelyard.backends.ir.graph import Tensor
from kernelyard.backends.plan.arena import pack


def packed(launches):
    last_use = {x: number for number, (buffers, _) in enumerate(launches) for x in buffers}
    slots = {x: slot for slot, x in enumerate(last_use)}
    numbered = [([slots[x] for x in buffers], device) for buffers, device in launches]
    offsets, size = pack(numbered, {slots[x]: x.size for x in slots}, {slots[x]: last_use[x] for x in slots})
    return {x: offsets[slot] for x, slot in slots.items()}, size


def test_temporaries_share_memory_only_if_every_use_of_one_precedes_every_use_of_the_other():
    for seed in range(60):
        rng = random.Random(seed)
        launches, uses, ready = [], {}, []
        for stage in range(6):
            before = list(ready)
            for device in range(3) if stage % 2 else [None]:
                seen = before[-3:]
                for _ in range(rng.randrange(1, 5)):
                    made = Tensor("t", "uint8", (rng.choice([0, 64, 100, 640]),))
                    launches.append(([*rng.sample(seen, min(len(seen), 2)), made], device))
                    for x in launches[-1][0]:
                        uses.setdefault(x, []).append((stage, device, len(launches)))
                    seen.append(made)
                ready.append(made)
        offsets, size = packed(launches)
        assert all(offsets[x] + x.size <= size for x in uses)
        for a, b in combinations(uses, 2):
            if offsets[a] == offsets[b] or -a.size < offsets[a] - offsets[b] < b.size:
                assert all(x[0] < y[0] or (x[:2] == y[:2] and x[2] < y[2]) for x in uses[a] for y in uses[b])


def test_a_device_reuses_its_own_memory():
    lines = [[Tensor("t", "uint8", (64,)) for _ in range(6)] for _ in range(2)]
    launches = [(line[n : n + 2], device) for device, line in enumerate(lines) for n in range(5)]
    assert packed(launches)[1] == 4 * 64


def test_a_large_arena_is_packed_largest_first_and_nothing_alive_overlaps():
    sizes = [2**20, 2**21, 2**22, 2**22]
    chain = [Tensor("t", "uint8", (size,)) for size in sizes]
    assert packed([(chain[n : n + 2], None) for n in range(3)])[1] == 2**23
    for seed in range(60):
        rng, made, launches = random.Random(seed), [], []
        for _ in range(30):
            new = Tensor("t", "uint8", (rng.choice([0, 100, *sizes]),))
            launches.append(([*rng.sample(made[-6:], min(len(made), 2)), new], None))
            made.append(new)
        offsets, size = packed(launches)
        last = {x: number for number, (buffers, _) in enumerate(launches) for x in buffers}
        assert all(offsets[x] + x.size <= size and offsets[x] % 64 == 0 for x in made)
        for (_, a), (born, b) in combinations(enumerate(made), 2):
            assert last[a] < born or not -max(a.size, 1) < offsets[a] - offsets[b] < max(b.size, 1)
