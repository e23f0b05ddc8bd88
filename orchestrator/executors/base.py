"""What every executor offers, and what a task can come to."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, Protocol, TypeVar

from kernelyard.lazy import dataclass

T = TypeVar("T")


@dataclass(frozen=True)
class Lost:
    """Stands for the result of a task whose worker or node died."""

    reason: str


@dataclass(frozen=True)
class Done(Generic[T]):
    """A task's position in its round, or its number if it was queued; its result; and the Ray node that ran it."""

    index: int
    result: T | Lost
    host: str | None


class UnfitWorker(Exception):
    """Raised by a task on a worker whose compiler is broken, or whose compiler or kernelyard is not the driver's."""


class Peers(Protocol):
    """The other builds on a cluster."""

    def claim(self, digests: list[str], age: float) -> tuple[list[str], list[bytes]]:
        """The digests that are now this build's, and the results of builds that have run within its `age` seconds."""

    def post(self, digests: list[str], result: bytes) -> None:
        """Offers one result for some of this build's digests."""

    def release(self) -> None:
        """Frees this build's other digests."""


class Executor(Protocol):
    """Runs rounds of picklable tasks in parallel, one round at a time, and queued tasks on the workers left over."""

    peers: Peers | None

    def workers(self) -> int:
        """How many tasks can run at once, as things stand."""

    def run(self, tasks: Sequence[Callable[[], T]]) -> Iterator[Done[T]]:
        """Starts the tasks at once, in order, and yields each as it ends; raises what a task raises."""

    def queue(self, number: int, task: Callable[[], object]) -> None:
        """Adds a task that computes in Python. It is `Lost` if no worker is fit for it: the caller can then call it."""

    def collect(self) -> list[Done[Any]]:
        """The queued tasks that have ended since the last call, once there is one; raises what a task raises."""

    def close(self) -> None:
        """Stops whatever this executor started, running commands included."""
