"""The `cpu` targets, as the registry has them."""

import platform
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kernelyard.backends.api import Family, Probe
from kernelyard.backends.base.errors import SetupError
from kernelyard.backends.c import bundling, isa, library
from kernelyard.backends.costs import Demand, Machine

# Fitted by benchmarks/cost_model.py; docs/performance.md has the machine and the error.
CPU = Machine(Demand(1e-9, 6e-8, 6.5e-12, 7.8e-12, 1.1e-11), stitched_rows=1, blocks=64, block_points=8192, strips=True)


def _backend(variant: str | None, specialises: bool = False) -> Any:
    # Running a bundle needs neither the generator nor a toolchain.
    from kernelyard.backends.c.backend import for_target

    return for_target(variant, specialises)


def _for_vectors(target: str, vectors: str) -> str:
    name = {"sse": "baseline", "avx": "avx2"}.get(vectors)
    runs = any(it.name == name and not it.missing() for it in isa.ISAS)
    return f"cpu:{name}" if target == "cpu" and runs else target


def _compiler(targets: Sequence[str], jobs: int) -> str:
    variants = [it.removeprefix("cpu:") if ":" in it else None for it in targets if it.partition(":")[0] == "cpu"]
    return "; ".join(dict.fromkeys(_backend(it).toolchain.describe() for it in variants or [None]))


def _instruction_set(targets: Sequence[str], jobs: int) -> str:
    widest = isa.choose(None)
    for chosen in (isa.choose(it.removeprefix("cpu:")) for it in targets if it.startswith("cpu:")):
        if missing := chosen.missing():
            raise SetupError(
                f"cpu:{chosen.name} builds here but cannot run, as this CPU lacks {', '.join(missing)}; "
                f"to run kernels here, use --target cpu:{widest.name}"
            )
    return f"{widest.name} on {platform.machine()}, {jobs} compiler(s) at a time"


GENERIC = Family(
    _backend,
    machine=CPU,
    flat_plans=True,
    control=True,
    bundling=bundling,
    export=library.export,
    packer="kernelyard.backends.c.packers:packing",
    standalone="kernelyard.backends.c.standalone",
    profiler="kernelyard.backends.c.profiler:CpuProfiler",
    for_vectors=_for_vectors,
    probes=(
        Probe("compiler", _compiler, "missing", "for cpu targets, install gcc or clang, or set CC to one that works"),
        Probe("instruction set", _instruction_set, "warning"),
    ),
)
SPECIALISED = replace(GENERIC, backend=partial(_backend, specialises=True))
