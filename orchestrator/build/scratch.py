"""Removes the compiler's scratch folders that killed builds have left behind."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

_STALE_SECONDS = 86400
# What the C and Triton toolchains write first.
_MARKS = ("kernels.c", "job.json")


@cache
def sweep_once() -> None:
    """Only this user's, only with a toolchain's file inside, and only when they are long dead."""
    with suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob("kernelyard-????????"):
            with suppress(OSError):
                status = folder.lstat()
                stale = status.st_uid == os.geteuid() and status.st_mtime < time.time() - _STALE_SECONDS
                if stale and any((folder / mark).exists() for mark in _MARKS):
                    shutil.rmtree(folder)
