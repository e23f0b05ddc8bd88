"""Whole files in a folder or bucket, through fsspec: many at a time, and never for longer than a time limit."""

import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

T = TypeVar("T")

_THREADS = 16
# The time limit is for this many files, so that a large build is not taken for a slow tier.
_FILES_AT_A_TIME = 256
_SCRATCH, _SCRATCH_SECONDS = "v1/tmp", 3600


class Remote:
    """Raises whatever the file system raises, or `TimeoutError`."""

    def __init__(self, url: str, options: Mapping[str, Any], seconds: float) -> None:
        self._seconds = seconds
        # Importing a client can take longer than using it, and is not the tier's fault.
        fsspec.get_filesystem_class(fsspec.utils.get_protocol(url))
        [(self._files, root)] = self._together([partial(fsspec.url_to_fs, url, **options)])
        self._root = root.rstrip("/")
        self._is_folder = isinstance(self._files, LocalFileSystem)

    def read(self, paths: Iterable[str]) -> dict[str, bytes]:
        """The contents of those files that exist."""
        paths = list(paths)
        contents = self._together([partial(self._read, path) for path in paths])
        return {path: content for path, content in zip(paths, contents, strict=True) if content is not None}

    def write(self, files: Mapping[str, bytes]) -> None:
        """Create or replace files. No reader sees a part of one."""
        self._together([partial(self._write, path, content) for path, content in files.items()])

    def children(self, folders: Iterable[str]) -> list[str]:
        """The paths of the files in some folders, each of which ends with a slash."""
        return [path for paths in self._together([partial(self._list, folder) for folder in folders]) for path in paths]

    def inventory(self, folder: str) -> list[tuple[float, int, str]]:
        """When each file below a folder was written, its size and its path; oldest first."""
        [found] = self._together([partial(self._files.find, f"{self._root}/{folder}", detail=True)])
        files = []
        for name, facts in found.items():
            written = facts.get("mtime") or facts.get("LastModified") or self._files.modified(name)
            seconds = written.timestamp() if isinstance(written, datetime) else float(written)
            files.append((seconds, facts["size"], name.removeprefix(f"{self._root}/")))
        return sorted(files)

    def remove(self, paths: Iterable[str]) -> None:
        """Delete files, and the folders of entries that this empties."""
        self._together([partial(self._remove, path) for path in paths])

    def sweep(self) -> None:
        """Remove the half-written files of builds that were killed long ago."""
        if self._is_folder:
            self._together([self._sweep])

    def _read(self, path: str) -> bytes | None:
        try:
            content: bytes = self._files.cat_file(f"{self._root}/{path}")
        except FileNotFoundError:
            return None
        return content

    def _write(self, path: str, content: bytes) -> None:
        target = f"{self._root}/{path}"
        if not self._is_folder:
            self._files.pipe_file(target, content)
            return
        # A rename is the one atomic step that NFS offers.
        scratch = f"{self._root}/{_SCRATCH}/{secrets.token_hex(16)}"
        for file in (scratch, target):
            self._files.makedirs(file.rpartition("/")[0], exist_ok=True)
        try:
            self._files.pipe_file(scratch, content)
            self._files.mv(scratch, target)
        except OSError:
            with suppress(OSError):
                self._files.rm_file(scratch)
            raise

    def _remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._files.rm_file(f"{self._root}/{path}")
        if self._is_folder and path.count("/") > 2:
            with suppress(OSError):
                self._files.rmdir(f"{self._root}/{path}".rpartition("/")[0])

    def _list(self, folder: str) -> list[str]:
        try:
            names = self._files.ls(f"{self._root}/{folder}", detail=False, refresh=True)
        except FileNotFoundError:
            return []
        return [folder + name.rpartition("/")[2] for name in names]

    def _sweep(self) -> None:
        for path in self._list(f"{_SCRATCH}/"):
            with suppress(OSError):
                if self._files.info(f"{self._root}/{path}")["mtime"] < time.time() - _SCRATCH_SECONDS:
                    self._files.rm_file(f"{self._root}/{path}")

    def _together(self, calls: list[Callable[[], T]]) -> list[T]:
        chunks = (calls[start : start + _FILES_AT_A_TIME] for start in range(0, len(calls), _FILES_AT_A_TIME))
        return [result for chunk in chunks for result in _within(self._seconds, chunk)]


def _within(seconds: float, calls: list[Callable[[], T]]) -> list[T]:
    """Not a thread pool, whose threads are joined at exit: one that a dead mount has stuck never returns."""
    waiting, deadline = deque(enumerate(calls)), time.monotonic() + seconds
    results: dict[int, T] = {}
    errors: list[Exception] = []

    def work() -> None:
        while not errors:
            try:
                index, call = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = call()
            except Exception as error:
                errors.append(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in calls[:_THREADS]]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
    finally:
        waiting.clear()
    if len(results) < len(calls):
        raise errors[0] if errors else TimeoutError(f"no answer in {seconds:g} s")
    return [results[index] for index in range(len(calls))]
