"""Which build on this machine is compiling what. A claim is a locked file, so it dies with its holder."""

import fcntl
import os
import threading
import time
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from weakref import WeakSet

from kernelyard.cache.disk import CLAIMS, FORK_LOCK, locked

# A suspended holder keeps its lock, so a holder also shows that it is running.
_PULSE_SECONDS, _SILENCE_SECONDS = 1.0, 20.0
_FIRST_NAP, _LONGEST_NAP = 0.01, 0.2

_held: WeakSet[FileIO] = WeakSet()


def _disown() -> None:
    """A forked child would keep its parent's claims locked after the parent's death."""
    for file in list(_held):
        file.close()


os.register_at_fork(after_in_child=_disown)


class Claims:
    """One build's claims. Its file lists the digests that it took, and then again each one that it has let go."""

    def __init__(self, directory: Path) -> None:
        self._folder = directory / CLAIMS
        self._file: FileIO | None = None
        self._mine: set[str] = set()

    @contextmanager
    def take(self, digests: Set[str]) -> Iterator[set[str]]:
        """Hold, for the block, the digests that no other build holds. Where no claim can be made, all are ours."""
        path, stop = self._folder / os.urandom(8).hex(), threading.Event()
        try:
            try:
                with FORK_LOCK, locked(self._folder):
                    self._mine = set(digests - self._held_by_others(sweep=True))
                    if self._mine:
                        self._file = file = FileIO(path, "x")
                        _held.add(file)
                        fcntl.flock(file, fcntl.LOCK_EX)
                        self._append(self._mine)
                        threading.Thread(target=_pulse, args=(path, stop), daemon=True).start()
            except OSError:
                self._mine = set(digests)
            yield set(self._mine)
        finally:
            stop.set()
            if self._file:
                with suppress(OSError):
                    path.unlink()
                self._file.close()
            self._file, self._mine = None, set()

    def release(self, digests: Iterable[str]) -> None:
        """Let go of some digests before the block ends."""
        if done := self._mine.intersection(digests):
            self._mine -= done
            with suppress(OSError):
                self._append(done)

    def wait(self, digests: Set[str]) -> set[str]:
        """Those of the digests that are free, as soon as there are any. Call it holding none, and none can deadlock."""
        nap = _FIRST_NAP
        while True:
            time.sleep(nap)
            try:
                with FORK_LOCK:
                    free = set(digests - self._held_by_others(sweep=False))
            except OSError:
                return set(digests)
            if free:
                return free
            nap = min(2 * nap, _LONGEST_NAP)

    def _append(self, digests: Iterable[str]) -> None:
        if self._file:
            self._file.write("".join(f"{digest}\n" for digest in digests).encode())

    def _held_by_others(self, sweep: bool) -> set[str]:
        """Sweeping needs the folder's lock, since a new claim's file exists just before it is locked."""
        held: set[str] = set()
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError, IsADirectoryError), path.open("rb") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    if abs(time.time() - os.fstat(file.fileno()).st_mtime) < _SILENCE_SECONDS:
                        held |= _unreleased(file.read())
                else:
                    if sweep:
                        path.unlink()
        return held


def _unreleased(text: bytes) -> set[str]:
    digests: set[str] = set()
    for digest in text.decode(errors="replace").split():
        (digests.remove if digest in digests else digests.add)(digest)
    return digests


def _pulse(path: Path, stop: threading.Event) -> None:
    while not stop.wait(_PULSE_SECONDS):
        with suppress(OSError):
            os.utime(path)
