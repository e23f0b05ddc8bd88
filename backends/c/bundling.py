"""What a bundle needs of the C backend. A bundle brings its own runtime, so a layout is the words that that reads."""

import platform
from collections.abc import Collection

from kernelyard.backends.api import Artifact, BundleTarget, Loader
from kernelyard.backends.base.errors import SetupError
from kernelyard.backends.c import isa
from kernelyard.backends.c.layout_1 import Layout1Linker
from kernelyard.backends.c.load import NativeLinker
from kernelyard.lazy import pattern

LAYOUT = 2

_KERNEL_SYMBOL = pattern(rb"_([0-9a-f]{32})\0")


def describe(name: str) -> BundleTarget:
    chosen = isa.choose(name.partition(":")[2])
    return BundleTarget(name, "c", LAYOUT, chosen.machine, chosen.features)


def aliases(target: BundleTarget) -> Collection[str]:
    return ["cpu:native"]


def holds_others(kernels: Collection[Artifact]) -> bool:
    """A kernel's symbol ends in its digest."""
    own = {it.symbol.rpartition("_")[2].encode() for it in kernels}
    return not all(own.issuperset(_KERNEL_SYMBOL.findall(code)) for code in {it.code for it in kernels})


def rank(target: BundleTarget) -> tuple[int, int]:
    return 1, len(target.features) + (target.name != f"cpu:{isa.BASELINE.name}")


def loader(target: BundleTarget) -> Loader:
    if target.machine != platform.machine():
        raise SetupError(f"it is for {target.machine}, and this is {platform.machine()}")
    if missing := isa.Isa(name=target.name, lanes=0, features=target.features).missing():
        raise SetupError(f"this CPU lacks {', '.join(missing)}")
    return Layout1Linker if target.layout == 1 else NativeLinker
