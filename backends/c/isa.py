"""The instruction sets that the C backend builds for."""

import platform
from functools import cache
from pathlib import Path

from kernelyard.backends.base.errors import UsageError
from kernelyard.lazy import dataclass


@dataclass(frozen=True)
class Isa:
    """`features` are spelled the same in /proc/cpuinfo and after the compiler's `-m`."""

    name: str
    lanes: int
    features: tuple[str, ...] = ()
    machine: str = platform.machine()
    """The processor family, as `uname -m` spells it."""
    macros: tuple[str, ...] = ()
    """Turn on code for instructions that the whole family has, and so no flag of the compiler's stands for."""
    masks: bool = False
    """Whether a partial vector costs no more than a whole one, so that a loop needs no separate tail."""
    kernel_flags: tuple[str, ...] = ()
    """For generated code only. They change no result, and use no further instructions."""

    @property
    def flags(self) -> tuple[str, ...]:
        return (*(f"-m{feature}" for feature in self.features), *(f"-D{macro}" for macro in self.macros))

    def missing(self) -> list[str]:
        """The features that this CPU lacks."""
        if self.machine != platform.machine():
            return [f"the {self.machine} instructions"]
        return [feature for feature in self.features if feature not in _host_features()]


_AVX2 = ("avx2", "fma", "f16c")
BASELINE = Isa("baseline", 4)
ISAS = (
    Isa("avx512", 16, (*_AVX2, "bmi2", "avx512f", "avx512bw", "avx512dq", "avx512vl"), "x86_64", masks=True),
    # With its generic tuning, gcc 12 copies a vector of 64-bit elements 16 bytes at a time, and then stalls to load it.
    Isa("avx2", 8, _AVX2, "x86_64", kernel_flags=("-mtune=skylake-avx512",)),
    Isa("neon", 4, (), "aarch64", ("KY_NEON",)),
    BASELINE,
)


@cache
def _host_features() -> frozenset[str]:
    with Path("/proc/cpuinfo").open() as lines:
        return frozenset(next((line for line in lines if line.startswith("flags")), "").split())


def choose(name: str | None) -> Isa:
    """The instruction set of this name or, without one, the widest that this CPU has."""
    for isa in ISAS:
        if isa.name == name or (name in (None, "native") and not isa.missing()):
            return isa
    raise UsageError(f"there is no target 'cpu:{name}'; these exist: {', '.join(f'cpu:{isa.name}' for isa in ISAS)}")
