"""Counts what `torch.compile` has given this process's backend."""

import threading
from collections import Counter
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Report:
    """Totals over compiled graphs. docs/pytorch.md defines each."""

    graphs: int = 0
    programs: int = 0
    lowered: int = 0
    fallbacks: Counter[str] = field(default_factory=Counter)
    hits: int = 0
    compiled: int = 0


_total = Report()
_lock = threading.Lock()


def record(counts: Report) -> None:
    """Add one graph's counts."""
    global _total
    with _lock:
        _total = Report(**{name: count + getattr(counts, name) for name, count in vars(_total).items()})


def report(*, reset: bool = False) -> Report:
    """What has been compiled since the process started, or since the last call with `reset`."""
    global _total
    with _lock:
        total, _total = _total, Report() if reset else _total
    return total
