"""The kernel cache: memory, then disk, then a shared tier. It sees only labels and bytes."""

from kernelyard.cache.entry import Entry
from kernelyard.cache.key import Key
from kernelyard.cache.policy import Cache
from kernelyard.cache.sharing import Sharing
from kernelyard.cache.store import Store

__all__ = ["Cache", "Entry", "Key", "Sharing", "Store"]
