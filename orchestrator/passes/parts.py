"""Restates a chain of convolutions as independent parts: each makes some rows, or some channels, of its result."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kernelyard.backends.ir.graph import Op, Tensor, apply
from kernelyard.backends.ir.sizes import Size, dense_strides
from kernelyard.backends.plan.devices import portions
from kernelyard.lazy import NamedTuple, dataclass
from kernelyard.orchestrator.passes.epilogues import Chain, Link

ROWS, CHANNELS = 1, 3
_TO_OHWI = (0, 2, 3, 1)
"""The one transpose of its weights that a convolution reads in place."""


class Indivisible(Exception):
    """A chain cannot be split in some way; the message says why."""


class Reach(NamedTuple):
    """The rows of a convolution's image that a part reads, and the rows of zeros above and below them."""

    rows: range
    pads: tuple[int, int]


@dataclass(frozen=True)
class Part:
    """`made` is its range of the result along `axis`. A part of the rows has a reach for each convolution."""

    axis: int
    made: range
    reaches: tuple[Reach, ...] = ()


def static(size: Size, what: str) -> int:
    if not isinstance(size, int):
        raise Indivisible(f"{what} is dynamic")
    return size


def _portions(count: int, shares: Sequence[int], unit: str) -> list[range]:
    if count < len(shares):
        raise Indivisible(f"it has {count} {unit} for {len(shares)} devices")
    return portions(count, shares)


def by_rows(chain: Chain, shares: Sequence[int]) -> list[Part]:
    static(chain[0][0].inputs[0].shape[ROWS], "its height")
    parts = []
    for made in _portions(static(chain[-1][0].output.shape[ROWS], "its height"), shares, "output row(s)"):
        reaches: list[Reach] = []
        for link in reversed(chain):
            reaches.append(_reach(link[0], reaches[-1].rows if reaches else made))
        parts.append(Part(ROWS, made, tuple(reversed(reaches))))
    return parts


def by_channels(convolution: Op, shares: Sequence[int]) -> list[Part]:
    """A group is never divided, unless it is the only one."""
    filters, groups = static(convolution.output.shape[CHANNELS], "its width"), convolution.attributes["groups"]
    count, unit = (groups, "groups") if groups > 1 else (filters, "output channel(s)")
    each = filters // count
    return [Part(CHANNELS, range(it.start * each, it.stop * each)) for it in _portions(count, shares, unit)]


def _reach(convolution: Op, made: range) -> Reach:
    """From the first row of the image that a tap meets to the last."""
    image, weights, *_ = convolution.inputs
    stride, dilation, above = (convolution.attributes[name][0] for name in ("stride", "dilation", "pads"))
    height = static(image.shape[ROWS], "its height")
    tops = range(made.start * stride - above, made.stop * stride - above, stride)
    taps = range(0, static(weights.shape[ROWS], "its window") * dilation, dilation)
    met = [(tap, tops[bisect_left(tops, -tap) : bisect_left(tops, height - tap)]) for tap in taps]
    ends = [tap + inside[end] for tap, inside in met if inside for end in (0, -1)]
    if not ends:
        raise Indivisible("one part would read nothing but padding")
    first, last = min(ends), max(ends)
    return Reach(range(first, last + 1), (first - tops[0], tops[-1] + taps[-1] - last))


class PartWriter:
    """The ops of one part. It repeats the `views` that cost nothing inside a kernel, and would be copies outside."""

    def __init__(self, chain: Chain, part: Part, views: Mapping[Tensor, Op]) -> None:
        self.ops: list[Op] = []
        self._axis, self._views = part.axis, views
        self._own: dict[Tensor, Tensor] = {}
        if part.axis == CHANNELS:
            self._channels(chain[0], part.made)
            return
        made = [*(reach.rows for reach in part.reaches[1:]), part.made]
        for link, reach, rows in zip(chain, part.reaches, made, strict=True):
            (image, weights, *encoding), pads = link[0].inputs, reach.pads + link[0].attributes["pads"][2:]
            self._like(
                link[0],
                self._own.get(image) or self._slice(image, ROWS, reach.rows),
                self._whole(weights, _TO_OHWI),
                *encoding,
                pads=pads,
            )
            self._epilogue(link, rows)

    def _channels(self, link: Link, made: range) -> None:
        (image, *weights), groups = link[0].inputs, link[0].attributes["groups"]
        if groups > 1:
            filters, channels = (static(x.shape[CHANNELS], "its number of channels") for x in (link[0].output, image))
            image = self._slice(
                image, CHANNELS, range(made.start * channels // filters, made.stop * channels // filters)
            )
            groups = groups * len(made) // filters
        self._like(link[0], self._whole(image), *(self._slice(x, 0, made) for x in weights), groups=groups)
        self._epilogue(link, made)

    def _epilogue(self, link: Link, made: range) -> None:
        def operand(x: Tensor) -> Tensor:
            axis = self._axis - 4 + len(x.shape)
            return self._own.get(x) or (
                self._whole(x) if axis < 0 or x.shape[axis] == 1 else self._slice(x, axis, made)
            )

        shape = self.ops[-1].output.shape
        for op in link[1:]:
            self._like(op, *map(operand, op.inputs), **({"shape": shape} if op.name == "Reshape" else {}))

    def _like(self, op: Op, *inputs: Tensor, **changes: Any) -> None:
        self.ops.append(apply(op.name, inputs, op.output.name, op.origin, **{**op.attributes, **changes}))
        self._own[op.output] = self.ops[-1].output

    def _whole(self, x: Tensor, perm: tuple[int, ...] | None = None) -> Tensor:
        """The operand, through this part's own copies of the reshapes, and transposes by `perm`, that lead to it."""
        views = []
        while (view := self._views.get(x)) and view.attributes.get("perm") in (None, perm):
            views.append(view)
            x = view.inputs[0]
        for view in reversed(views):
            self.ops.append(apply(view.name, [x], view.output.name, view.origin, **view.attributes))
            x = self.ops[-1].output
        return x

    def _slice(self, x: Tensor, axis: int, kept: range) -> Tensor:
        if len(kept) == static(x.shape[axis], f"axis {axis} of its operand {x.name!r}"):
            return self._whole(x)
        shape = (*x.shape[:axis], len(kept), *x.shape[axis + 1 :])
        if x.is_scalar:
            return replace(x, shape=shape)
        source, strides = x, dense_strides(x.shape)
        if (view := self._views.get(x)) and view.name == "Transpose":
            source = view.inputs[0]
            strides = tuple(dense_strides(source.shape)[it] for it in view.attributes["perm"])
        while (view := self._views.get(source)) and view.name == "Reshape":
            source = view.inputs[0]
        offset = kept.start * strides[axis]
        self.ops.append(apply("Window", [source], x.name, shape=shape, strides=strides, offset=offset))
        return self.ops[-1].output
