"""What a build came to, as plain data."""

from collections.abc import Sequence
from typing import TypedDict

from kernelyard.lazy import NamedTuple, dataclass


class FileError(TypedDict):
    path: str
    message: str


@dataclass(frozen=True)
class Summary:
    """The counts that `build --json` prints. docs/usage.md defines each."""

    graphs: int
    nodes: int
    unique: int
    hits: int
    compiled: int
    failed: int
    splits: int
    iterations: int
    executor: str
    hosts: int
    chains: list[int]
    errors: list[FileError]


class Resplit(NamedTuple):
    """A node's kernel failed, and others took its place. It counts as a split if the node has more than one op."""

    node: str
    kernel: str
    ops: Sequence[str]
    cause: str
    """One of split, rejected, exhausted, interrupted and crashed."""
    message: str
    pieces: Sequence[Sequence[str]]
    """The node and the kernel of each. There are none if the input failed here."""
