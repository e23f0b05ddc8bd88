"""What a target provides for the profiler."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from kernelyard.backends.ir.sizes import Size
from kernelyard.backends.plan.frame import Frame


class Tally(NamedTuple):
    """What one launch or copy came to, in one call of its plan."""

    runs: int
    seconds: float
    sums: Sequence[int] = ()
    """Of each late size that was watched, over those runs."""


class Span(NamedTuple):
    """One run of an instruction, in seconds from any moment that is the same for the whole call."""

    instruction: int
    start: float
    end: float


class Stopwatch(Protocol):
    """An `Executable` that times its launches and copies. They go by their numbers among the plan's instructions."""

    def __call__(self, arguments: tuple[Any, ...], /) -> tuple[Any, ...] | None:
        """Forgets the call before."""

    def tallies(self) -> Mapping[int, Tally]:
        """For the latest call."""

    def spans(self) -> Sequence[Span]:
        """For the latest call, or for its start if it had very many."""


class Profiler(Protocol):
    """Measures the programs of one module, and the machine that they run on."""

    @property
    def threads(self) -> int | None:
        """None on an accelerator."""

    def link(self, frame: Frame, watched: Mapping[int, Sequence[Size]]) -> Stopwatch:
        """`watched` has, for each instruction that is to be timed, the late sizes to add up."""

    def flops_per_second(self, arithmetic: str) -> float | None:
        """The most that products of this dtype could do, if that can be measured."""

    def bytes_per_second(self, footprint: int) -> float | None:
        """The most that could be read and written of so many bytes, again and again, if that can be measured."""


MakeProfiler = Callable[[Any, Mapping[str, Any], str], Profiler]
"""Takes a module's linker, artifacts and target. `UsageError`, with the reason, if that code cannot be timed."""
