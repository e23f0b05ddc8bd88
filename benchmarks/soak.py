"""Kills builds at random moments and damages the cache's files; any wrong result, error or hang is fatal.

    python benchmarks/soak.py --kills 200 --damages 200 --seed 0

Nothing is cleaned up between the steps. The seed fixes the choices, though not where in a build a kill lands.
"""

import argparse
import json
import logging
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

import numpy as np

from kernelyard import build, stats

HANG_SECONDS = 120
OPS = {"Add": np.add, "Mul": np.multiply, "Sub": np.subtract, "Maximum": np.maximum}
LENGTH = 8

Damage = Callable[[bytes, random.Random], bytes | None]


def _overwrite(content: bytes, rng: random.Random, length: int) -> bytes:
    at = rng.randrange(len(content) + 1)
    return (
        content[:at]
        + bytes(byte ^ rng.randrange(1, 256) for byte in content[at : at + length])
        + content[at + length :]
    )


DAMAGES: dict[str, Damage] = {
    "deleted": lambda content, rng: None,
    "truncated": lambda content, rng: content[: rng.randrange(len(content) + 1) - 1],
    "byte altered": lambda content, rng: _overwrite(content, rng, 1),
    "page altered": lambda content, rng: _overwrite(content, rng, 4096),
    "replaced": lambda content, rng: rng.randbytes(len(content) + 100),
}


def ops_of(number: int) -> list[str]:
    """The ops of a graph whose kernel no other number has."""
    return [list(OPS)[number >> 2 * place & 3] for place in range(LENGTH)]


def graph_file(folder: Path, number: int) -> Path:
    """Write a numbered graph."""
    ops = [{"op": op, "inputs": [f"t{n}", "y"], "output": f"t{n + 1}"} for n, op in enumerate(ops_of(number))]
    inputs = [{"name": name, "shape": [37]} for name in ("t0", "y")]
    path = folder / f"{number}-{os.getpid()}.json"
    path.write_text(json.dumps({"inputs": inputs, "outputs": [f"t{LENGTH}"], "nodes": [{"ops": ops}]}))
    return path


def build_and_check(root: Path, numbers: list[int], cache: str, shared: str) -> None:
    """Build with a limit small enough to keep eviction busy, and compare with NumPy bit for bit."""
    paths = [graph_file(root / "inputs", number) for number in numbers]
    result = build(paths, cache_dir=root / cache, shared=root / shared, cache_size="400KB", executor="local")
    assert result.summary.failed == result.summary.splits == 0, result.summary
    x, y = np.random.default_rng(0).standard_normal((2, 37)).astype(np.float32)
    for number, program in zip(numbers, result.programs, strict=True):
        expected = x
        for op in ops_of(number):
            expected = OPS[op](expected, y)
        assert program and np.array_equal(program(x, y)[0], expected), f"graph {number} is wrong"


def start(root: Path, numbers: list[int], cache: str, shared: str) -> BaseProcess:
    """Forked, so that a kill lands in the build and not in Python's start-up."""
    process = multiprocessing.get_context("fork").Process(target=build_and_check, args=(root, numbers, cache, shared))
    process.start()
    return process


def finish(process: BaseProcess, *allowed: int) -> None:
    """Wait for a build, and stop everything unless it ends well."""
    process.join(HANG_SECONDS)
    if process.exitcode is None:
        process.kill()
        sys.exit("a build hung")
    if process.exitcode not in (0, *allowed):
        sys.exit(f"a build ended with status {process.exitcode}")


def kill_builds(root: Path, count: int, rng: random.Random) -> Counter[str]:
    """Each victim has a companion that wants the same kernels, and must finish."""
    tally: Counter[str] = Counter()
    known, seconds = [0], 1.0
    while tally["kills"] < count:
        known += rng.sample(range(4**LENGTH), 6)
        numbers = [*known[-6:], *rng.choices(known, k=6)]
        began = time.monotonic()
        victim, companion = (start(root, numbers, "killed", "killed-shared") for _ in range(2))
        victim.join(rng.uniform(0, seconds))
        victim.kill()
        finish(victim, -signal.SIGKILL)
        finish(companion)
        seconds = 0.7 * seconds + 0.3 * min(time.monotonic() - began, 2 * seconds)
        tally["kills" if victim.exitcode else "finished before the kill"] += 1
    if damaged := stats(root / "killed").damaged:
        sys.exit(f"kills left {damaged} damaged entries")
    return tally


def damage_files(root: Path, count: int, rng: random.Random) -> Counter[str]:
    """Damage to the shared tier is met by a new machine, since a local hit would hide it."""
    tally: Counter[str] = Counter()
    numbers = rng.sample(range(4**LENGTH), 10)
    finish(start(root, numbers, "local", "shared"))
    for step in range(count):
        tier = rng.choice(["local", "shared"])
        file = rng.choice(sorted(path for path in (root / tier).rglob("*") if path.is_file()))
        kind = rng.choice(list(DAMAGES))
        if (content := DAMAGES[kind](file.read_bytes(), rng)) is None:
            file.unlink()
        else:
            file.write_bytes(content)
        finish(start(root, numbers, "local" if tier == "local" else f"machine{step}", "shared"))
        tally.update(["damaged files", f"in the {tier} tier", kind])
    return tally


def main() -> None:
    """Run both parts, and print what was survived."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--damages", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.basicConfig()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        root = Path(folder)
        (root / "inputs").mkdir()
        tempfile.tempdir = folder
        tally = kill_builds(root, arguments.kills, random.Random(arguments.seed))
        tally += damage_files(root, arguments.damages, random.Random(arguments.seed))
    print("survived:", json.dumps(dict(sorted(tally.items()))))


if __name__ == "__main__":
    main()
