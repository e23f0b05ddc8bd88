"""The kernel cache: memory, then disk. It sees only labels and bytes."""

from kernelyard.cache.entry import Entry
from kernelyard.cache.key import Key
from kernelyard.cache.policy import Cache
from kernelyard.cache.statistics import Stats, read_stats
from kernelyard.cache.store import Store

__all__ = ["Cache", "Entry", "Key", "Stats", "Store", "read_stats"]
