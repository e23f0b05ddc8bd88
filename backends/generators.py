"""What our own code generators have in common."""

import os
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import xxhash

from kernelyard.backends.api import Split
from kernelyard.backends.loops.kernel import Kernel

_ROOT, _CHUNK = Path(__file__).parent, 2**16


@cache
def source_digest(*patterns: str) -> str:
    """Of every file that has a say in a generator's code: the shared ones, and those that match here."""
    return xxhash.xxh3_64_hexdigest(b"".join(map(_digests, ("generators.py", "ir/*.py", "loops/*.py", *patterns))))


@cache
def _digests(pattern: str) -> bytes:
    """Every warm build reads some hundreds of files here, which takes twice as long through `glob` or `pathlib`."""
    digests = []
    for path in sorted(_matching(f"{_ROOT}/{pattern}")):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            digests.append(xxhash.xxh3_128_digest(b"".join(iter(partial(os.read, descriptor, _CHUNK), b""))))
        finally:
            os.close(descriptor)
    return b"".join(digests)


def _matching(pattern: str) -> Iterator[str]:
    """For `FILE`, `FOLDER/*.SUFFIX`, `FOLDER/**/*.SUFFIX` and `FOLDER/*.[LETTERS]`. Hidden files do not count."""
    folder, star, suffix = pattern.rpartition("/*.")
    if not star:
        yield pattern
        return
    suffixes = tuple(f".{it}" for it in (suffix[1:-1] if suffix.startswith("[") else [suffix]))
    for entry in list(os.scandir(folder.removesuffix("/**"))):
        if entry.name.startswith((".", "__pycache__")):
            continue
        if entry.name.endswith(suffixes):
            yield entry.path
        elif folder.endswith("/**") and entry.is_dir():
            yield from _matching(f"{entry.path}/**/*.{suffix}")


def split_at_barriers(kernel: Kernel, reason: str) -> Split | None:
    """The pieces to build instead, if one nest must wait for another."""
    barriers = kernel.barriers()
    return Split(reason, tuple((value,) for value in barriers)) if barriers else None


def split_to_fit(kernel: Kernel, excess: float) -> Split | None:
    """Equal pieces, if the kernel is `excess` times as large as it may be."""
    if excess <= 1:
        return None
    step = max(1, int(kernel.value_count / (excess * 1.1)))
    starts = range(0, kernel.value_count - step, step)
    return Split("it is too large", tuple(tuple(range(start, start + step)) for start in starts))
