"""What every executor offers, and what a task can come to."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a task whose worker or node died."""

    reason: str


@dataclass(frozen=True)
class Done(Generic[T]):
    """A task's position in its round, its result, and the Ray node that ran it."""

    index: int
    result: T | Lost
    host: str | None


class UnfitWorker(Exception):
    """Raised by a task on a worker whose compiler or kernelyard differs from the driver's."""


class Executor(Protocol):
    """Runs rounds of picklable tasks in parallel, one round at a time."""

    name: str

    def run(self, tasks: Sequence[Callable[[], T]]) -> Iterator[Done[T]]:
        """Starts the tasks in order and yields each as it ends; raises what a task raises."""

    def close(self) -> None:
        """Stops whatever this executor started, running commands included."""
