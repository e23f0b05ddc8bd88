"""Windows that slide over any number of axes, and pools of them."""

import itertools
import math
import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Annotated, Any, Literal

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import REALS
from kernelyard.backends.ir.meanings import identity
from kernelyard.backends.ir.sizes import Dynamic, Shape, Size, dense_strides, product
from kernelyard.lazy import NamedTuple, dataclass
from kernelyard.orchestrator.ops.algebra import ceil_div, floor_div, minus
from kernelyard.orchestrator.ops.expanders import expander
from kernelyard.orchestrator.ops.expression import Value, Writer
from kernelyard.orchestrator.ops.reductions import reduced
from kernelyard.orchestrator.ops.slicing import padded
from kernelyard.orchestrator.ops.table import STRUCTURED
from kernelyard.orchestrator.ops.validation import NonNegativeInt, PositiveInt, Where

_MOST_UNROLLED, _MOST_UNROLLED_ALONG = 9, 13


class Slide(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int
    dilation: int
    head: Size
    tail: Size

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def reach(self, count: Size) -> Size:
        """The length that so many windows cover."""
        return (count + -1) * self.stride + self.span


def channels_last(g: Writer, x: Value) -> Any:
    return g.transpose(x, [0, *range(2, len(x.shape)), 1])


def channels_first(g: Writer, x: Value) -> Any:
    return g.transpose(x, [0, len(x.shape) - 1, *range(1, len(x.shape) - 1)])


@dataclass(frozen=True)
class Windows:
    """The windows over tensors of `shape`, along the axes from `first` on.

    Each front end has its own rule for the `counts`. Where `overhangs` says so, the last window may reach past the
    pads, by less than a stride.
    """

    g: Writer
    shape: Shape
    slides: Sequence[Slide]
    counts: Sequence[Size]
    overhangs: Sequence[bool]
    first: int = 1

    @property
    def taps(self) -> int:
        return math.prod(slide.taps for slide in self.slides)

    @property
    def are_small(self) -> bool:
        """Whether an op for each tap beats a reduction, which makes a pass over its totals for each."""
        return self.taps <= _MOST_UNROLLED

    def of(self, x: Value, fill: Any) -> Any:
        """The axes of a window, then those of the result."""
        x, shape, within, between = self._placed(x, fill)
        return self.g.Window(x, shape=[*(slide.taps for slide in self.slides), *shape], strides=within + between)

    def each(self, x: Value, fill: Any) -> list[Any]:
        """What each tap sees."""
        x, shape, within, between = self._placed(x, fill)
        taps = itertools.product(*(range(slide.taps) for slide in self.slides))
        return [self.g.window(x, shape, between, sum(map(operator.mul, within, tap))) for tap in taps]

    def _placed(self, x: Value, fill: Any) -> tuple[Value, list[Size], list[Size], list[Size]]:
        """The padded tensor, the result's shape, and the strides within a window and between windows."""
        head: list[Size] = [0] * len(self.shape)
        tail, shape = list(head), list(self.shape)
        axes = range(self.first, self.first + len(self.slides))
        for axis, slide, count, overhangs in zip(axes, self.slides, self.counts, self.overhangs, strict=True):
            needed = minus(slide.reach(count), shape[axis] + slide.head)
            tail[axis] = slide.tail + overhangs * (slide.stride - 1) if isinstance(needed, Dynamic) else max(needed, 0)
            head[axis], shape[axis] = slide.head, count
        x = padded(self.g, x, head, tail, fill)
        between, within = list(dense_strides(x.shape)), []
        for axis, slide in zip(axes, self.slides, strict=True):
            within.append(between[axis] * slide.dilation)
            between[axis] *= slide.stride
        return x, shape, within, between

    def reduced(self, name: str, windows: Value) -> Any:
        return reduced(self.g, name, windows, range(len(self.slides)), keep_dims=False)

    def sums(self, x: Value) -> Any:
        if self._can_unroll and x.dtype == "float32":
            return self._unrolled("Add", x, 0)
        return self.reduced("ReduceSum", self.of(x, 0))

    @property
    def _can_unroll(self) -> bool:
        return all(slide.taps <= _MOST_UNROLLED_ALONG for slide in self.slides)

    def _unrolled(self, name: str, x: Value, fill: Any) -> Any:
        """Each window's elements, combined by this op. Larger windows go one axis at a time."""
        if self.are_small or len(self.slides) == 1:
            return reduce(partial(self.g.op, name), self.each(x, fill))
        for axis, (slide, count, overhangs) in enumerate(zip(self.slides, self.counts, self.overhangs, strict=True)):
            x = Windows(self.g, x.shape, [slide], [count], [overhangs], self.first + axis)._unrolled(name, x, fill)
        return x

    def shared_out(self, shares: Value) -> Any:
        """The gradient of `sums`, without dilation: each element sums the shares of the windows that hold it."""
        g = self.g
        for axis, (slide, count) in enumerate(zip(self.slides, self.counts, strict=True), self.first):
            shape = ceil_div(slide.taps, slide.stride), self.shape[axis]
            place = g.Position(shape=shape, strides=[0, 1], offset=slide.head)
            window = g.FloorDiv(place, slide.stride) - g.Position(shape=shape, strides=[1, 0])
            holds = g.LogicalAnd(window >= 0, place < window * slide.stride + slide.taps)
            shares = g.ReduceSum(g.Gather(shares, g.Select(holds, window, count), axis=axis), axis=axis)
        return shares

    def maxima(self, x: Value) -> tuple[Any, Any]:
        """The windows, and the greatest element of each."""
        windows = self.of(x, least := identity("Maximum", x.dtype).item())
        most = self._unrolled("Maximum", x, least) if self._can_unroll else self.reduced("ReduceMax", windows)
        return windows, most

    def populations(self, with_padding: bool) -> Any:
        """How many elements each window holds. What lies past the pads never counts."""
        g, counts = self.g, []
        if not any(self.overhangs) and (with_padding or not any(it.head or it.tail for it in self.slides)):
            return g.constant(self.taps)
        for axis, (slide, count) in enumerate(zip(self.slides, self.counts, strict=True), self.first):
            low, high = (slide.head * -1, self.shape[axis] + slide.tail) if with_padding else (0, self.shape[axis])
            starts = g.on_axis(g.count(count, slide.head * -1, slide.stride), axis, len(self.shape))
            room = g.Sub(high + -1, starts), starts - low
            ahead, behind = (it if slide.dilation == 1 else g.FloorDiv(it, slide.dilation) for it in room)
            counts.append(g.Minimum(ahead, slide.taps - 1) + g.Minimum(behind, 0) + 1)
        return reduce(g.Mul, counts)


def folded(g: Writer, x: Value, sizes: Sequence[Size], window: Sequence[Size], slides: Sequence[Slide]) -> Any:
    """Images of these sizes, channels first, from [images, channels * taps, windows]. Overlaps are summed.

    The `window` may be dynamic, so it stands in for the slides' taps.
    """
    axes = list(zip(slides, sizes, strict=True))
    counts = [
        floor_div(minus(size + it.head + it.tail, (taps + -1) * it.dilation + 1), it.stride) + 1
        for (it, size), taps in zip(axes, window, strict=True)
    ]
    rows, inside = g.constant(0, "int64"), g.constant(True)
    for axis, (slide, size) in enumerate(axes):
        strides = [step * (other == axis) for step in (slide.dilation, slide.stride) for other in range(len(axes))]
        places = g.Position(shape=[*window, *counts], strides=strides, offset=slide.head * -1)
        rows, inside = rows * size + places, g.LogicalAnd(inside, g.LogicalAnd(places >= 0, places < size))
    images, channels = x.shape[0], floor_div(x.shape[1], product(window))
    terms = g.reshape(x, [images, channels * product(window), product(counts)])
    terms = channels_last(g, g.reshape(terms, [1, images * channels, product(rows.shape)]))
    segments = g.reshape(g.Select(inside, rows, -1), terms.shape[:2])
    total = g.UnsortedSegmentSum(terms, segments, num_segments=product(sizes))
    return g.reshape(g.transpose(total, [1, 0]), [images, channels, *sizes])


Pair = tuple[PositiveInt, PositiveInt]


@expander("Pool2D", level=STRUCTURED)
def pool(
    g: Writer,
    x: Value,
    *,
    pool_type: Literal["max", "avg"],
    data_layout: Annotated[str, Where(pattern=r"^(NHWC|NCHW(\d*c)?)$")] = "NCHW",
    kernel_size: Pair = (1, 1),
    strides: Pair = (1, 1),
    pad: tuple[NonNegativeInt, ...] = (),
    round_mode: bool = False,
    global_: bool = False,
) -> Any:
    """`pad` is top, left, bottom, right, and counts in a mean. `round_mode` keeps a last, partial window."""
    rank, axes = len(x.shape), (1, 2) if data_layout == "NHWC" else (2, 3)
    if rank != 4 + data_layout.endswith("c") or len(pad) not in (0, 4):
        raise InputError(f"shape {list(x.shape)} is not {data_layout}, or pad {list(pad)} does not have four entries")
    if x.dtype not in REALS:
        raise InputError(f"it does not take {x.dtype}")
    if global_:
        return (g.ReduceMax if pool_type == "max" else g.ReduceMean)(x, axis=axes, keep_dims=True)
    slides = list(map(Slide, kernel_size, strides, (1, 1), pad[:2] or (0, 0), pad[2:] or (0, 0)))
    counts = []
    for axis, slide in zip(axes, slides, strict=True):
        slack = x.shape[axis] + slide.head + slide.tail + (round_mode * (slide.stride - 1) - slide.taps)
        if isinstance(slack, int) and slack < 0:
            raise InputError(f"a window of {list(kernel_size)} does not fit in shape {list(x.shape)}")
        counts.append(floor_div(slack, slide.stride) + 1)
    windows = Windows(g, x.shape, slides, counts, [round_mode] * 2, axes[0])
    if pool_type == "max":
        return windows.maxima(x)[1]
    divisor = g.cast(g.Maximum(windows.populations(with_padding=True), 1), x.dtype) if round_mode else windows.taps
    return windows.sums(x) / divisor
