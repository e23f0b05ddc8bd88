"""The `cpu` targets, as the registry has them."""

import math
import platform
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kernelyard.backends.api import Family, Probe
from kernelyard.backends.base.errors import SetupError
from kernelyard.backends.c import bundling, isa, library
from kernelyard.backends.c.libraries import RECIPES
from kernelyard.backends.costs import Demand, Machine

# Fitted by benchmarks/cost_model.py; docs/performance.md has the machine and the error.
CPU = Machine(
    Demand(1e-9, 6e-8, 6.5e-12, 7.8e-12, 1.1e-11),
    stitched_rows=1,
    blocks=64,
    block_points=8192,
    scan_lanes=16,
    strips=True,
    integer_products=True,
    filter_gradients=True,
    places=True,
    widest_attention=math.inf,
    attention_gradients=True,
)


def _backend(variant: str | None, specialises: bool = False) -> Any:
    # Running a bundle needs neither the generator nor a toolchain.
    from kernelyard.backends.c.backend import for_target

    return for_target(variant, specialises)


def _for_vectors(target: str, vectors: str) -> str:
    name = {"sse": "baseline", "avx": "avx2"}.get(vectors)
    runs = any(it.name == name and not it.missing() for it in isa.ISAS)
    return f"cpu:{name}" if target == "cpu" and runs else target


def _backends(targets: Sequence[str]) -> list[Any]:
    variants = [it.removeprefix("cpu:") if ":" in it else None for it in targets if it.partition(":")[0] == "cpu"]
    return [_backend(it) for it in variants or [None]]


def _compiler(targets: Sequence[str], jobs: int) -> str:
    return "; ".join(dict.fromkeys(it.toolchain.describe() for it in _backends(targets)))


def _libraries(targets: Sequence[str], jobs: int) -> str:
    backends = {it.isa.name: it for it in _backends(targets)}
    for name, backend in backends.items():
        labels = backend.fingerprint()
        if absent := [it.name for it in RECIPES if not backend.prebuilt(it, labels)]:
            command = f"python -m kernelyard.backends.c.prebuild {name}"
            raise SetupError(
                f"{', '.join(absent)}: not prebuilt for cpu:{name} and this compiler, so compiled on first use; "
                f"for quicker first builds, run: {command}"
                + ("" if backend.toolchain.is_one_binary() else ", and keep scripts and arguments out of CC")
            )
    return f"prebuilt for {', '.join(f'cpu:{name}' for name in backends)}"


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
        Probe("libraries", _libraries, "missing", "install gcc or clang, or set CC to one that works"),
    ),
)
SPECIALISED = replace(GENERIC, backend=partial(_backend, specialises=True))
