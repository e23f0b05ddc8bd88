"""Files by their contents, and whether they have held still."""

import mmap
import os
import stat
from pathlib import Path
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_128_hexdigest

from kernelyard.backends.ir.meanings import Array

_WORTH_MAPPING = 2**18
_SECOND = 10**9
# A change is stamped by a clock that lags, and that some file systems round to two seconds.
_LAG, _ROUNDING = _SECOND // 50, 2 * _SECOND


Bytes = bytes | mmap.mmap


class Mark(NamedTuple):
    """A digest of a file's bytes. The rest tells whether it has been changed and changed back."""

    digest: str
    size: int
    inode: int
    changed: int


class Contents(NamedTuple):
    data: Bytes
    mark: Mark


def contents(path: Path, limit: float = float("inf")) -> Contents | None:
    """None unless it is a plain file within the limit that can be read. A pipe is left unopened, for its reader."""
    try:
        status = os.stat(path)  # noqa: PTH116 (Path's methods would double the time)
        if not stat.S_ISREG(status.st_mode) or status.st_size > limit:
            return None
        descriptor = os.open(path, os.O_RDONLY)
        try:
            data: Bytes
            if status.st_size >= _WORTH_MAPPING:
                data = mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
            elif len(data := os.read(descriptor, status.st_size + 1)) != status.st_size:
                return None
        finally:
            os.close(descriptor)
    except (OSError, ValueError):
        return None
    return Contents(data, Mark(xxh3_128_hexdigest(data), status.st_size, status.st_ino, status.st_ctime_ns))


def unchanged_since(path: Path, moment: int) -> bool:
    """Whether a file, and the link to it if it is one, surely last changed before this time, in nanoseconds."""
    try:
        stamps = [path.stat().st_ctime_ns, path.lstat().st_ctime_ns]
    except OSError:
        return False
    return all(stamp + (_LAG if stamp % _SECOND else _ROUNDING) < moment for stamp in stamps)


def mapped_from(value: Array) -> tuple[str, int] | None:
    """The real path and the offset of the file that a dense array is a read-only view of."""
    whole = value
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and whole.mode == "r" and whole.filename):
        return None
    return os.path.realpath(whole.filename), whole.offset + value.ctypes.data - whole.ctypes.data
