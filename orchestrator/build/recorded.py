"""Lets a machine with no C compiler find the kernels that one has built."""

from dataclasses import dataclass, replace

from kernelyard.backends.base import Backend
from kernelyard.backends.c.backend import CBackend
from kernelyard.backends.c.load import RUNTIME
from kernelyard.backends.c.toolchain import Toolchain
from kernelyard.backends.errors import SetupError, UsageError
from kernelyard.cache import Cache


@dataclass(frozen=True)
class _Recorded(Toolchain):
    recorded: str

    def identity(self) -> str:
        return self.recorded


def with_recorded_toolchain(backend: Backend, wanted: str, cache: Cache) -> Backend:
    """The backend with the one compiler identity in the cache that contains `wanted`, or with "any", that there is."""
    if not isinstance(backend, CBackend):
        raise UsageError("--toolchain stands in for a C compiler, which this target does not use")
    # Every build needs the runtime, so its keys name every compiler. All other labels must be this machine's.
    known = {}
    for key in cache.keys_named([RUNTIME.name]):
        identity = dict(key.labels).get("compiler", "")
        candidate = replace(backend, toolchain=_Recorded((), identity))
        if candidate.fingerprint() == key.labels:
            known[identity] = candidate
    matches = [candidate for identity, candidate in known.items() if wanted == "any" or wanted in identity]
    if len(matches) == 1:
        return matches[0]
    listed = "".join(f"\n  {identity}" for identity in sorted(known)) or " none"
    raise SetupError(
        f"--toolchain {wanted!r} must match one compiler, but matches {len(matches)}. "
        f"For cpu:{backend.isa.name} and this version of kernelyard, the cache has recorded:{listed}"
    )
