"""What a cache's builds did, in figures."""

from kernelyard.cache import Stats, read_stats
from kernelyard.orchestrator.config import StrPath, load_options


def stats(cache_dir: StrPath | None = None, *, config: StrPath | None = None) -> Stats:
    """What a cache holds, and its counters. Each build counts each of its final kernels once."""
    return read_stats(load_options(config, cache_dir=cache_dir).cache_dir)
