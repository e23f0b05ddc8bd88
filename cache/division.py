"""One step of a split tree, as plain data: `json.dumps` takes it, and `Division(*row)` gives it back."""

from collections.abc import Sequence
from typing import NamedTuple


class Division(NamedTuple):
    """A node's kernel failed, and others took its place. It counts as a split if the node has more than one op."""

    node: str
    kernel: str
    ops: Sequence[str]
    cause: str
    """One of split, rejected, exhausted, interrupted and crashed."""
    message: str
    pieces: Sequence[Sequence[str]]
    """The node and the kernel of each. There are none if the input failed here."""
