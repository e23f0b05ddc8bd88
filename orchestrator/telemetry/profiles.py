"""What profiling a program found, and that as lines for a terminal."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

_MOST_SHOWN = 30


@dataclass(frozen=True)
class KernelProfile:
    """The launches of one kernel that have the same ops and shapes. The amounts are for one call of the program."""

    name: str
    seconds: float
    """The median over the calls."""
    best_seconds: float
    calls: int
    ops: list[str]
    nodes: list[str]
    inputs: list[str]
    outputs: list[str]
    flops: int
    bytes: int
    limit: str | None
    """`flops` or `bytes`: whichever would take longer at the machine's peak."""
    peak_share: float | None
    """That time, over `seconds`."""


class KernelRun(NamedTuple):
    """One run of one of a profile's `kernels`, in seconds from the call's first."""

    kernel: int
    device: int | None
    nodes: list[str]
    start: float
    seconds: float


@dataclass(frozen=True)
class Profile:
    """`kernels` has the slowest first. Print it for a table."""

    name: str
    target: str
    threads: int | None
    seconds: float
    """The median time of a call."""
    kernels: list[KernelProfile]
    peak_flops: dict[str, float]
    """A second's, by the dtype that is multiplied."""
    peak_bytes: float | None
    """A second's, for as much memory as a call uses."""
    runs: list[KernelRun] = field(repr=False)
    """Those of the last call."""

    def __str__(self) -> str:
        total = sum(it.seconds for it in self.kernels)
        rows: list[Sequence[str]] = [("time", "share", "calls", "GFLOP/s", "GB/s", "of peak", "ops", "shapes", "nodes")]
        rows += [_row(it, total) for it in self.kernels[:_MOST_SHOWN]]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        formats = [f"{'<' if place > 4 else '>'}{width}" for place, width in enumerate(widths)]
        lines = ["  ".join(map(format, row, formats)).rstrip() for row in rows]
        if rest := self.kernels[_MOST_SHOWN:]:
            lines.append(f"{milliseconds(sum(it.seconds for it in rest))} in {len(rest)} more kernels")
        lines.append(f"{milliseconds(total)} in kernels, of {milliseconds(self.seconds)} for a profiled call")
        return "\n".join([*lines, *filter(None, [self.peaks])])

    @property
    def peaks(self) -> str:
        """The machine's peaks, in words."""
        peaks = [f"{rate / 1e9:,.0f} GFLOP/s in {dtype}" for dtype, rate in self.peak_flops.items()]
        peaks += [f"{self.peak_bytes / 1e9:,.0f} GB/s over all of a call's memory"] if self.peak_bytes else []
        threads = f" on {self.threads} thread(s)" if self.threads else ""
        return f"peaks of {self.target}{threads}: {', '.join(peaks)}" if peaks else ""


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{3 if seconds >= 1e-5 else 5}f} ms"


def counted(names: Sequence[str]) -> list[str]:
    """Each name once, with how many there were."""
    return [name if count == 1 else f"{name}*{count}" for name, count in Counter(names).items()]


def _row(it: KernelProfile, total: float) -> tuple[str, ...]:
    return (
        milliseconds(it.seconds),
        f"{it.seconds / (total or 1):.1%}",
        f"{it.calls:,}",
        *(f"{amount / (it.seconds or 1) / 1e9:,.1f}" for amount in (it.flops, it.bytes)),
        "" if it.peak_share is None else f"{it.peak_share:4.0%} {it.limit}",
        _first(counted(it.ops), 36),
        f"{_first([x[x.find('[') :] for x in it.inputs], 36)} -> {_first([y[y.find('[') :] for y in it.outputs], 20)}",
        _first(it.nodes, 48),
    )


def _first(names: Sequence[str], room: int) -> str:
    """As many as fit, and a count of the rest. They come from a model, so control characters are spelled out."""
    shown: list[str] = []
    for name in names:
        text = "".join(it if it.isprintable() else ascii(it)[1:-1] for it in name[-2 * room :])
        if shown and len(" ".join([*shown, text])) > room:
            return f"{' '.join(shown)} +{len(names) - len(shown)}"
        shown.append(text if len(text) <= room else f"...{text[3 - room :]}")
    return " ".join(shown)
