"""Files as they were when they were read, whatever is saved over them later.

A large file is copied into the cache's folder under its digest, and mapped from there, so processes share its memory.
A copy is never written again, and deleting it leaves its mappings whole. Packed weights are kept in the same way.
"""

import ctypes
import fcntl
import mmap
import os
import stat
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from io import FileIO
from pathlib import Path
from threading import Thread
from typing import Self

import numpy as np
from xxhash import xxh3_128

from kernelyard.cache.atomic import drafting, opened
from kernelyard.cache.config import DATABASE, WEIGHTS, DiskConfig
from kernelyard.cache.log import get_logger
from kernelyard.lazy import NamedTuple

logger = get_logger("kernelyard.cache")

_LEAST_SHARED, _LEAST_GUESSED = 2**19, 2**23
_GUESSED_SHARE = 8
_CHUNK, _LINE = 2**19, 64
_STALLED_SECONDS, _POLL_SECONDS = 20, 0.005


class Snapshot(NamedTuple):
    """A file's bytes, which are read-only and start on a cache line, and their xxh3-128."""

    data: np.ndarray
    digest: str


class Snapshots:
    """The files of one build or load, each read once. Without a disk tier, all are held in this process's own memory.

    The cache's limits are applied when its block ends.
    """

    def __init__(self, config: DiskConfig | None = None) -> None:
        self._config = config
        self._taken: dict[Path, Snapshot] = {}
        self._digests: dict[Path, str] = {}
        self._checks: dict[str, _Check] = {}
        self._taker: Thread | None = None
        self._shared_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._settle()
        self._taken.clear()
        self._digests.clear()
        self._checks.clear()
        if self._config and not self._config.read_only:
            with suppress(OSError):
                prune(self._config)

    def take(self, path: Path) -> Snapshot:
        """Raises `OSError` unless it is a plain file that holds still while it is read."""
        self._settle()
        return self._take(path)

    def take_soon(self, path: Path) -> None:
        """Start to copy a large file whose digest was asked for, beside whatever the build does meanwhile."""

        def take() -> None:
            with suppress(OSError, MemoryError):  # `take` will meet it again
                self._take(path)

        if path in self._digests and path not in self._taken and not self._taker:
            self._taker = Thread(target=take, daemon=True)
            self._taker.start()

    def _settle(self) -> None:
        if self._taker:
            self._taker.join()

    def _take(self, path: Path) -> Snapshot:
        if path not in self._taken:
            with _holding_still(path) as (file, size):
                snapshot = self._shared(path, file, size) or _private(file, size)
            self._taken[path], self._digests[path] = snapshot, snapshot.digest
        return self._taken[path]

    def digest(self, path: Path) -> str:
        """That of what `take` gave, or else of the file as it is. A large one is neither copied nor held for it.

        So a later `take` may give other bytes, if the file has been saved over.
        """
        self._settle()
        if path not in self._digests and self._config:
            with _holding_still(path) as (file, size):
                found = self._digest(file, size, self._config) if size >= _LEAST_SHARED else None
            if found:
                self._digests[path] = found
        return self._digests[path] if path in self._digests else self.take(path).digest

    @property
    def room(self) -> int:
        """The most bytes that `keep` takes."""
        with suppress(OSError):
            return _room(self._config) if self._config and not self._config.read_only else 0
        return 0

    def keep(self, chunks: Iterable[bytes | memoryview], instead_of: Iterable[Path]) -> Snapshot | None:
        """Store bytes that were made from some files, whose copies then go. None if they cannot be written."""
        assert self._config
        folder = self._config.directory / WEIGHTS
        try:
            snapshot = _written(chunks, folder)
            for digest in {self.digest(path) for path in instead_of} - {snapshot.digest}:
                (folder / digest).unlink(missing_ok=True)
        except OSError as error:
            logger.info("packed weights are held in private memory, not in the cache: %s", error.strerror)
            return None
        return snapshot

    def expect(self, digest: str) -> None:
        """Start to check a file of the cache's that will probably be asked for."""
        if self._config and digest.isalnum() and digest not in self._checks:
            check = self._checks[digest] = _Check(self._config.directory / WEIGHTS / digest)
            check.start()

    def _checked(self, copy: Path) -> Snapshot | None:
        check = self._checks.pop(copy.name, None)
        return check.result() if check else _mapped(copy)

    def _digest(self, file: FileIO, size: int, config: DiskConfig) -> str:
        """The latest file of about its size is nearly always a large file's copy, or its packed weights."""
        copies = _copies(config.directory) if size >= _LEAST_GUESSED and not self._checks else []
        if alike := [copy for copy in copies if abs(copy[1] - size) <= size // _GUESSED_SHARE]:
            self.expect(max(alike)[2].name)
        digest = xxh3_128()
        for chunk in _chunks(file):
            digest.update(chunk)
        return digest.hexdigest()

    def kept(self, digest: str) -> Snapshot | None:
        """What `keep` stored, unless it has been evicted or damaged."""
        if self._config is None or not digest.isalnum():
            return None
        snapshot, copy = None, self._config.directory / WEIGHTS / digest
        with suppress(OSError):
            if (snapshot := self._checked(copy)) and not self._config.read_only:
                os.utime(copy)
        return snapshot or self._reclaimed(copy)

    def _reclaimed(self, copy: Path) -> Snapshot | None:
        """A file that another user could change is not mapped, but its name still vouches for what is read from it."""
        with suppress(OSError):
            with _holding_still(copy) as (file, size):
                snapshot = _private(file, size)
            if snapshot.digest == copy.name:
                return (self.keep([snapshot.data.data], ()) if size <= self.room else None) or snapshot
        return None

    def _shared(self, path: Path, file: FileIO, size: int) -> Snapshot | None:
        config = self._config
        if config is None or size < _LEAST_SHARED:
            return None
        digest = self._digests.get(path) or self._digest(file, size, config)
        copy = config.directory / WEIGHTS / digest
        try:
            snapshot = self._checked(copy)
            if snapshot is None and not config.read_only:
                if self._shared_bytes + size > _room(config):
                    raise OSError(0, "it would exceed cache_size")
                snapshot = _stored(file, copy)
        except OSError as error:
            logger.info("%s is held in private memory, not in the cache: %s", file.name, error.strerror)
            return None
        if snapshot and not config.read_only:
            self._shared_bytes += size
            with suppress(OSError):
                os.utime(copy)
        return snapshot


@contextmanager
def _holding_still(path: Path) -> Iterator[tuple[FileIO, int]]:
    """A plain file and its size. It must not change within the block."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(0, "it is not a plain file")
    with FileIO(path) as file:
        before = os.fstat(file.fileno())
        yield file, before.st_size
        after = os.fstat(file.fileno())
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise OSError(0, "it is being written")


def prune(config: DiskConfig) -> None:
    """Delete the copies that are past the age limit, and the least recently used that the kernels leave no room for."""
    if held := _copies(config.directory):
        room, oldest = _room(config), 0 if config.max_age is None else time.time() - config.max_age
        for used, size, path in sorted(held, reverse=True):
            if size > room or used < oldest:
                path.unlink(missing_ok=True)
            else:
                room -= size


def clear(cache_dir: Path) -> None:
    """Delete every copy."""
    for _, _, path in _copies(cache_dir):
        path.unlink(missing_ok=True)


def _copies(cache_dir: Path) -> list[tuple[float, int, Path]]:
    """When each was last used, its size and its path. What a killed process left of one counts too."""
    found = []
    with suppress(OSError):
        for path in (cache_dir / WEIGHTS).rglob("*"):
            with suppress(FileNotFoundError):
                status = path.lstat()
                if not stat.S_ISDIR(status.st_mode):
                    found.append((status.st_mtime, status.st_size, path))
    return found


def _room(config: DiskConfig) -> int:
    try:
        return config.size_limit - (config.directory / DATABASE).stat().st_size
    except FileNotFoundError:
        return config.size_limit


class _Check(Thread):
    """Maps a file of the cache's and checks it, beside whatever the build does meanwhile."""

    def __init__(self, copy: Path) -> None:
        super().__init__(daemon=True)
        self._copy, self._outcome = copy, list[Snapshot | OSError | None]()

    def run(self) -> None:
        try:
            self._outcome.append(_mapped(self._copy))
        except OSError as error:
            self._outcome.append(error)

    def result(self) -> Snapshot | None:
        """What `_mapped` gives or raises."""
        self.join()
        outcome = self._outcome[0] if self._outcome else _mapped(self._copy)
        if isinstance(outcome, OSError):
            raise outcome
        return outcome


def _chunks(file: FileIO) -> Iterator[memoryview]:
    """Read, because touching a mapping of a file that has just been truncated kills the process."""
    buffer = memoryview(bytearray(_CHUNK))
    file.seek(0)
    while count := file.readinto(buffer):
        yield buffer[:count]


def _private(file: FileIO, size: int) -> Snapshot:
    memory = np.empty(size + _LINE, np.uint8)
    data, filled = memory[-memory.ctypes.data % _LINE :][:size], 0
    file.seek(0)
    while count := file.readinto(data[filled:].data):
        filled += count
    if filled != size:
        raise OSError(0, "it is being written")
    data.flags.writeable = memory.flags.writeable = False
    return Snapshot(data, xxh3_128(data.data).hexdigest())


def _mapped(copy: Path) -> Snapshot | None:
    """None if the copy is missing or damaged, or if another user could change it."""
    try:
        file = FileIO(copy)
    except FileNotFoundError:
        return None
    with file:
        status = os.fstat(file.fileno())
        if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o022 or not status.st_size:
            return None
        data = np.asarray(_Mapping(file.fileno(), status.st_size))
    return Snapshot(data, copy.name) if xxh3_128(data.data).hexdigest() == copy.name else None


def _stored(file: FileIO, copy: Path) -> Snapshot | None:
    """Processes that start together take turns, so that all map the first one's copy."""
    with _turn(copy.parent.parent):
        if snapshot := _mapped(copy):
            return snapshot
        # Otherwise a link of that name would be followed.
        copy.unlink(missing_ok=True)
        with drafting(copy, mode=0o400, sync=False) as draft, draft.open("wb") as target:
            # In one call, since a thread that took turns at the interpreter would mostly wait.
            copied, size = 0, os.fstat(file.fileno()).st_size
            while copied < size and (count := os.sendfile(target.fileno(), file.fileno(), copied, size - copied)):
                copied += count
        if not (snapshot := _mapped(copy)):
            copy.unlink(missing_ok=True)  # the file has changed since it was hashed
        return snapshot


def _written(chunks: Iterable[bytes | memoryview], folder: Path) -> Snapshot:
    """Their name is known only once they are written. If another process was first, its file is shared."""
    # On a network file system, the lock may not hold between machines.
    digest, unnamed = xxh3_128(), folder / f"unnamed-{os.urandom(8).hex()}"
    with _turn(folder.parent):
        with drafting(unnamed, mode=0o400, sync=False) as draft, draft.open("wb") as target:
            for chunk in chunks:
                digest.update(chunk)
                target.write(chunk)
        copy = folder / digest.hexdigest()
        if snapshot := _mapped(copy):
            unnamed.unlink()
            os.utime(copy)
            return snapshot
        with FileIO(unnamed.replace(copy)) as file:
            return Snapshot(np.asarray(_Mapping(file.fileno(), os.fstat(file.fileno()).st_size)), copy.name)


@contextmanager
def _turn(cache_dir: Path) -> Iterator[None]:
    """Lock the folder of copies. Whoever holds it is waited for as long as its files grow."""
    cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    (cache_dir / WEIGHTS).mkdir(mode=0o700, exist_ok=True)
    with opened(cache_dir / WEIGHTS, os.O_DIRECTORY) as folder:
        try:
            seen, deadline = 0, time.monotonic() + _STALLED_SECONDS
            while True:
                with suppress(BlockingIOError):
                    fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    break
                if seen != (seen := sum(size for _, size, _ in _copies(cache_dir))):
                    deadline = time.monotonic() + _STALLED_SECONDS
                if time.monotonic() > deadline:
                    raise OSError(0, "another process has stalled while copying")
                time.sleep(_POLL_SECONDS)
            yield
        finally:
            # Closing would not be enough: a child that was forked meanwhile shares the lock.
            fcntl.flock(folder, fcntl.LOCK_UN)


class _Mapping:
    """A whole file's pages, for NumPy. Python's own `mmap` would keep a descriptor open for each file."""

    def __init__(self, descriptor: int, size: int) -> None:
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED | mmap.MAP_POPULATE, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        self.__array_interface__ = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, True)}
        # Daemon threads may still be running programs at exit.
        weakref.finalize(self, _libc().munmap, address, size).atexit = False


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    return libc
