"""What the options come to: a cache, a backend, and the memo that joins them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kernelyard.backends import registry
from kernelyard.backends.base import Backend
from kernelyard.backends.process import Limits
from kernelyard.cache import Cache
from kernelyard.orchestrator.build.memo import Memo
from kernelyard.orchestrator.config import Options


@dataclass(frozen=True)
class Setting:
    """Where a build takes place."""

    backend: Backend
    cache: Cache
    memo: Memo


@contextmanager
def open_setting(options: Options) -> Iterator[Setting]:
    """The setting of one build. Its cache is brought up to date when the block ends."""
    backend = registry.find(options.target, options.generator)
    cache = Cache(
        options.cache_dir,
        options.cache_size,
        max_age=options.max_age,
        read_only=options.read_only,
        sharing=options.sharing,
    )
    if options.toolchain:
        from kernelyard.orchestrator.build.recorded import with_recorded_toolchain

        backend = with_recorded_toolchain(backend, options.toolchain, cache)
    limits = Limits(options.timeout, options.compiler_memory)
    memo = Memo(cache, backend.fingerprint(), limits, options.retry_failures)
    with cache:
        yield Setting(backend, cache, memo)
