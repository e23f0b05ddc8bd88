"""What a target provides, what a compile can come to, and the registry of targets."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import field
from functools import cache
from typing import Any, BinaryIO, Literal, Protocol, Self, TypeAlias, runtime_checkable

from kernelyard.backends.base.errors import UsageError
from kernelyard.backends.base.process import Limits
from kernelyard.backends.costs import GPU, Machine
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.loops.kernel import Binding, Kernel
from kernelyard.backends.plan.frame import Frame
from kernelyard.backends.plan.instructions import Plan
from kernelyard.lazy import NamedTuple, dataclass, resolve_name

REGISTRY = {
    "cpu.c": "kernelyard.backends.c.family:GENERIC",
    "cpu.specialised": "kernelyard.backends.c.family:SPECIALISED",
    "cuda.triton": "kernelyard.backends.triton.family:CUDA",
    "hip.triton": "kernelyard.backends.triton.family:HIP",
}
"""By `FAMILY.GENERATOR`, where its `Family` is. Reading entry points would cost more than a warm build."""

ENTRY_POINTS = "kernelyard.backends"
"""Another package adds lines with this group. Each names a `Family`, or only what would be its `backend`.

The latter keeps the cost model of a built-in family of the same name."""

Labels: TypeAlias = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Library:
    """Code that kernels need at run time. It is compiled and cached like them, but not counted."""

    name: str


Unit: TypeAlias = Kernel | Library


@dataclass(frozen=True)
class Artifact:
    """A compiled unit: `symbol` in `code`, which the units of one compiler run share."""

    symbol: str
    seconds: float
    code: bytes = field(repr=False)


@dataclass(frozen=True)
class Split:
    """The backend asks for pieces. Each is named by some of the kernel's values; what is left makes the last."""

    message: str
    pieces: tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Rejected:
    """The compiler refused the kernel; `culprit` is the value at fault, if known."""

    message: str
    culprit: int | None = None


@dataclass(frozen=True)
class Exhausted:
    """The compiler ran out of time or memory, within these limits."""

    message: str
    limits: Limits


@dataclass(frozen=True)
class Interrupted:
    """A lost worker, a signal or an I/O error: nothing that is the kernel's fault."""

    message: str


@dataclass(frozen=True)
class Crashed:
    """Our own generator raised."""

    message: str


Failure: TypeAlias = Split | Rejected | Exhausted | Interrupted | Crashed
Outcome: TypeAlias = Artifact | Failure


Executable: TypeAlias = Callable[[tuple[Any, ...]], tuple[Array, ...] | None]
"""Runs a plan. It returns None, having done nothing, unless the arguments are dense, aligned NumPy arrays that match
the inputs, and those that are assigned are writable and overlap no other."""


class DeviceExecutable(Protocol):
    """What an accelerator's `Executable` can also do, for `torch.compile`."""

    def submit_for_torch(self, addresses: Sequence[int], device: int) -> None:
        """Queue the plan on PyTorch's current stream, given the addresses of its dense inputs and results."""


Linker: TypeAlias = Callable[[Frame], Executable]
"""Given a frame, gives what runs its plan at its sizes."""

Loader: TypeAlias = Callable[[Mapping[str, Artifact], int], Linker]
"""Does what `Backend.load` does."""


class Backend(Protocol):
    """One generator for one target. It is sent to the workers, so it must pickle."""

    @property
    def overhead(self) -> float:
        """Roughly the seconds that a compiler run takes before its first unit."""

    def variant(self, kernel: Kernel, binding: Binding) -> str:
        """A label for the schedule that suits these sizes, and is right for any value of the dynamic ones."""

    def source(self, kernel: Kernel) -> str:
        """The generated code, for people to read; empty if the backend would ask for a split."""

    def fingerprint(self) -> Labels:
        """All that decides the code besides the kernel, as found on this machine; `SetupError` without a toolchain."""

    def libraries(self, kernel: Kernel) -> tuple[Library, ...]:
        """What the kernel needs at run time."""

    def estimate(self, unit: Unit) -> float:
        """Roughly the seconds that the unit adds to a compiler run."""

    def compile(self, units: Sequence[Unit], limits: Limits) -> list[Outcome]:
        """An outcome for each unit; `SetupError` if not even a trivial one compiles."""

    def load(self, artifacts: Mapping[str, Artifact], threads: int) -> Linker:
        """Make ready the units with these names, for plans that launch them."""


@runtime_checkable
class RecordedCompiler(Protocol):
    """A backend whose `compiler` label the cache may record: to save asking, and for a machine with no compiler."""

    @property
    def runtime(self) -> Library:
        """The library that every build needs, whose keys therefore name every compiler that was used."""

    def compiler_program(self) -> tuple[str, str] | None:
        """The compiler's path, if it is one program with no arguments, and a digest of the code that questions it."""

    def decides_identity(self, program: bytes, identity: str) -> bool:
        """Whether a compiler's own bytes decide the `compiler` label that it gave."""

    def with_identity(self, identity: str) -> Backend:
        """The backend that has this `compiler` label without asking, and cannot compile."""


@runtime_checkable
class Prebuilding(Protocol):
    """A backend whose libraries may have been compiled when it was installed."""

    def prebuilt(self, library: Library, labels: Labels) -> Artifact | None:
        """The library, if there is one that is as good as a compile with these labels."""


class BundleTarget(NamedTuple):
    """What a bundle says of the machine that one of its builds needs."""

    name: str
    generator: str
    layout: int
    """The version of what the loader hands to the code. A release that raises it keeps loading the older ones."""
    machine: str = ""
    """The processor family; empty if any will do."""
    features: tuple[str, ...] = ()


class Bundling(Protocol):
    """How a family's code goes into a bundle, and is loaded from one with no toolchain."""

    @property
    def LAYOUT(self) -> int:
        """The newest layout."""

    def describe(self, name: str) -> BundleTarget:
        """For a build that has this `target` label."""

    def aliases(self, target: BundleTarget) -> Collection[str]:
        """What a user may ask for it by, besides its name and its family's."""

    def holds_others(self, kernels: Collection[Artifact]) -> bool:
        """Whether these artifacts' code has any other kernel in it."""

    def rank(self, target: BundleTarget) -> tuple[int, int]:
        """The highest that runs is chosen. First 2 for an accelerator, 1 for a CPU and 0 for an interpreter."""

    def loader(self, target: BundleTarget) -> Loader:
        """`SetupError` or `UsageError`, with the reason, if this machine cannot run it."""


class Exporter(Protocol):
    """Writes a plan as a shared library, for a program that has neither kernelyard nor Python."""

    def __call__(
        self, frame: Frame, artifacts: Mapping[str, Artifact], symbol: str, convention: str
    ) -> tuple[bytes, Mapping[str, bytes]]:
        """The library, whose `symbol` is called in that convention, and by name the files that it needs beside it."""


class TargetBuild(NamedTuple):
    """A program as it was built for one target."""

    target: str
    plan: Plan
    artifacts: Mapping[str, Artifact]


class Standalone(Protocol):
    """How a family writes a program as one library, which needs only the C library, and its header."""

    def targets(self, stated: str) -> Sequence[str]:
        """What a library holds for a stated target. If any of those runs here, the first does."""

    def libraries(self, first: bool) -> Sequence[Library]:
        """What the first build, or any other, must have among its artifacts besides a program's own."""

    def header(self, name: str, plan: Plan) -> str:
        """`name` starts each function's, and is an identifier."""

    def write(self, file: BinaryIO, name: str, builds: Sequence[TargetBuild]) -> None:
        """`UsageError` if one library cannot hold these targets."""


class DeviceArray(ABC):
    """A session's parameter that stays on an accelerator between runs. Programs take it through DLPack."""

    @classmethod
    @abstractmethod
    def of(cls, array: Array) -> Self:
        """A copy of a dense array."""

    @abstractmethod
    def copy(self) -> Self:
        """Another on the same device."""

    @abstractmethod
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        """A copy in the host's memory."""


class Probe(NamedTuple):
    """A line of `kernelyard doctor`."""

    name: str
    run: Callable[[Sequence[str], int], str]
    """Given the chosen targets and the number of jobs, says what it found, or raises one of our errors."""
    status: Literal["missing", "warning"]
    """If it raises."""
    advice: str = ""
    """Unless the error ends with its own."""


@dataclass(frozen=True)
class Family:
    """One line of the registry: the targets that share what precedes the colon, with one generator."""

    backend: Callable[[str | None], Backend]
    """Takes what follows the target's colon, or None."""
    machine: Machine = GPU
    """The cost model, by which ops are fused."""
    flat_plans: bool = False
    """Whether compiled kernels describe their own nests, so that a launch needs only a list of numbers."""
    control: bool = False
    """Whether it runs plans in which data decides sizes, branches or loops."""
    bundling: Bundling | None = None
    export: Exporter | None = None
    packer: str | None = None
    """The name of a function that takes the backend, and then what a `Packer` does. A warm build never imports it."""
    standalone: str | None = None
    """The name of its `Standalone`, which few builds need to import."""
    on_host: Callable[[str | None], bool] = lambda variant: True
    """Takes the same as `backend`, and says whether programs work in the host's memory."""
    device_array: type[DeviceArray] | None = None
    """For the targets whose programs do not."""
    for_device: Callable[[str, int], str | None] | None = None
    """Given a stated target of any family, and a device's compute capability: a target that runs there, if any does."""
    for_vectors: Callable[[str, str], str] = lambda target, vectors: target
    """Given a stated target, and MindSpore's name for the vectors that its kernels may use: the target to build."""
    probes: tuple[Probe, ...] = ()
    profiler: str | None = None
    """The name of its `MakeProfiler`, from plan/timing.py."""


def _entry(known: Mapping[str, str], family: str, generator: str | None) -> str | None:
    for name, reference in known.items():
        its_family, _, its_generator = name.partition(".")
        if its_family == family and generator in (None, its_generator):
            return reference
    return None


def find_family(target: str, generator: str | None = None) -> Family:
    """The registry's line for a target such as `cpu:avx2`. Without a generator, the family's first."""
    family, known = target.partition(":")[0], REGISTRY
    if not _entry(known, family, generator):
        from importlib.metadata import entry_points

        known = known | {entry.name: entry.value for entry in entry_points(group=ENTRY_POINTS)}
    if reference := _entry(known, family, generator):
        found = resolve_name(reference)
        if isinstance(found, Family):
            return found
        return Family(found, machine_for(family) if _entry(REGISTRY, family, None) else GPU)
    asked = f"target {family!r}" + (f" and generator {generator!r}" if generator else "")
    existing = ", ".join("{} (generator {})".format(*name.partition(".")[::2]) for name in known)
    raise UsageError(f"there is no backend for {asked}; these exist: {existing}")


def variant_of(target: str) -> str | None:
    """What follows a target's colon, if it has one."""
    _, colon, variant = target.partition(":")
    return variant if colon else None


def find_backend(target: str, generator: str | None = None) -> Backend:
    """The backend for a target."""
    return find_family(target, generator).backend(variant_of(target))


@cache
def machine_for(target: str) -> Machine:
    """The cost model of a target's family. One that is not registered, as MindSpore may name, gets the GPU's."""
    try:
        return find_family(target).machine
    except UsageError:
        return GPU


def probes() -> list[Probe]:
    """What the built-in families ask of a machine."""
    return list(dict.fromkeys(probe for reference in REGISTRY.values() for probe in resolve_name(reference).probes))
