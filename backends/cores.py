"""How many cores this process may really use."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """The cores in the affinity mask, capped by the CPU quota of any enclosing cgroup."""
    cores = len(os.sched_getaffinity(0))
    for folder, files in _quota_files():
        # A level without a quota has no such file, or says "max" or -1.
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in (folder / name).read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def _quota_files() -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Each cgroup from ours up to the root, with the files that would hold its quota and period."""
    files: tuple[str, ...]
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, files = _CGROUPS, ("cpu.max",)
        elif "cpu" in controllers.split(","):
            mount, files = _CGROUPS / "cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        else:
            continue
        # A container may be told its path on the host, yet have its own cgroup mounted as the root.
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            yield mount / level, files
