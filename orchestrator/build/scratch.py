"""Removes the compiler's scratch folders that killed builds have left behind."""

import os
import shutil
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

_STALE_SECONDS = 86400


@cache
def sweep_once() -> None:
    """Only this user's, only with a generated source inside, and only when they are long dead."""
    with suppress(OSError):
        for source in Path(tempfile.gettempdir()).glob("kernelyard-????????/kernels.*"):
            with suppress(OSError):
                status = source.parent.lstat()
                if status.st_uid == os.geteuid() and status.st_mtime < time.time() - _STALE_SECONDS:
                    shutil.rmtree(source.parent)
