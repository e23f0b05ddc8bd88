"""Resizing, one axis at a time.

A coordinate is one quotient of whole numbers. Where it decides which element is taken, float64 keeps a tie exact.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial, reduce
from typing import Any

import numpy as np

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import FLOATS, INTEGERS, ITEMSIZE
from kernelyard.backends.ir.graph import MAX_RANK
from kernelyard.backends.ir.sizes import Size, product, quotient
from kernelyard.lazy import NamedTuple, dataclass
from kernelyard.orchestrator.frontends.onnx.rules.table import rule
from kernelyard.orchestrator.frontends.onnx.tracing.propagation import Ratio
from kernelyard.orchestrator.frontends.onnx.tracing.writer import Listed, ModelWriter
from kernelyard.orchestrator.ops.algebra import floor_div, minus
from kernelyard.orchestrator.ops.call import axis_of
from kernelyard.orchestrator.ops.expression import Value
from kernelyard.orchestrator.ops.pooling import channels_first, channels_last

MOST_TAPS = 256
_REACH = {"linear": 1, "cubic": 2}
_DENOMINATOR_BITS = 24
_WHOLE = Fraction(0), Fraction(1)
_SLACK = 2.0**-18
"""More than float64 can lose of a weighted sum of 32-bit integers."""


class _Axis(NamedTuple):
    """As float scalars: the old length and the new one; the scale, as `up / down`; and the region's ends."""

    old: Any
    new: Any
    up: Any
    down: Any
    start: Fraction
    end: Fraction


def _meant(number: float) -> Fraction:
    """The simplest fraction that a float32 stands for: 3/5 for 0.6."""
    candidates = (Fraction(number).limit_denominator(2**bits) for bits in range(_DENOMINATOR_BITS))
    return next((it for it in candidates if np.float32(it) == np.float32(number)), Fraction(number))


def _half_pixel(g: ModelWriter, x: Value, axis: _Axis, shift: Any = 0) -> Any:
    return ((2 * x + 1) * axis.down + (shift - axis.up)) / (2 * axis.up)


def _cropped(g: ModelWriter, x: Value, axis: _Axis) -> Any:
    parts = math.lcm(axis.start.denominator, axis.end.denominator)
    start, end, last, steps = float(axis.start * parts), float(axis.end * parts), axis.old - 1, axis.new - 1
    spread = (start * steps + x * (end - start)) * last / (float(parts) * steps)
    return g.Select(axis.new > 1, spread, (start + end) * last / (2.0 * parts))


_SOURCES: dict[str, Callable[[ModelWriter, Value, _Axis], Any]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda g, x, it: _half_pixel(g, x, it, it.old * it.up - it.new * it.down),
    "pytorch_half_pixel": lambda g, x, it: g.Select(it.new > 1, _half_pixel(g, x, it), 0),
    "align_corners": lambda g, x, it: g.Select(it.new > 1, x * (it.old - 1) / (it.new - 1), 0),
    "asymmetric": lambda g, x, it: x * it.down / it.up,
    "tf_half_pixel_for_nn": lambda g, x, it: (x + 0.5) * it.down / it.up,
    "tf_crop_and_resize": _cropped,
}
_CENTRED, _FLOORED = (
    ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    ("asymmetric", "tf_half_pixel_for_nn"),
)
"""At a whole scale, these take the element that a new one lies in: if they round, and if they take the floor."""
_NEAREST: dict[str, Callable[[ModelWriter, Value], Any]] = {
    "round_prefer_floor": lambda g, x: -g.Floor(0.5 - x),
    "round_prefer_ceil": lambda g, x: g.Floor(x + 0.5),
    "floor": lambda g, x: g.Floor(x),
    "ceil": lambda g, x: -g.Floor(-x),
}


@dataclass(frozen=True, kw_only=True)
class _Sampling:
    """The defaults are those of the opsets that lack the attribute."""

    mode: str
    coordinate_transformation_mode: str = "asymmetric"
    nearest_mode: str = "floor"
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation_value: float = 0.0

    def weight(self, g: ModelWriter, distance: Value) -> Any:
        if self.mode == "linear":
            return g.Maximum(1 - distance, 0)
        a = self.cubic_coeff_a
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
        return g.Select(distance <= 1, near, g.Select(distance < 2, far, 0))


def _interpolated(
    g: ModelWriter, pick: Callable[[Value], Any], sources: Value, old: Value, squeeze: float, how: _Sampling
) -> Any:
    """`squeeze` is below 1 where the filter is stretched against aliasing."""
    reach = math.ceil(_REACH[how.mode] / squeeze)
    if 2 * reach > MOST_TAPS:
        raise InputError(f"each element would need {2 * reach} neighbours along an axis; the limit is {MOST_TAPS}")
    places = [g.Floor(sources) + tap for tap in range(1 - reach, reach + 1)]
    weights = [how.weight(g, g.Abs(place - sources) * squeeze) for place in places]
    if how.exclude_outside:
        weights = [g.Select(g.LogicalAnd(at >= 0, at < old), it, 0) for at, it in zip(places, weights, strict=True)]
    if how.exclude_outside or squeeze < 1:
        total = reduce(g.Add, weights)
        weights = [it / total for it in weights]
    return reduce(g.Add, [pick(place) * it for place, it in zip(places, weights, strict=True)])


def _filtered(g: ModelWriter, x: Value, axis: int, sources: Value, squeeze: Value, how: _Sampling) -> Any:
    """As `_interpolated`, where each call has its own `squeeze`. So the neighbours lie along an axis of their own."""
    old, new, on = x.shape[axis], sources.shape[0], g.algebra
    reach = floor_div(on.maximum(old, new) * _REACH[how.mode], on.maximum(new, 1)) + 1
    centres = g.reshape(sources, [new, 1])
    places = g.cast(g.Floor(centres), "int64") + g.count(reach * 2, minus(1, reach))
    weights = how.weight(g, g.Abs(g.cast(places, x.dtype) - centres) * squeeze)
    inside = g.Minimum(g.Maximum(places, 0), old + -1)
    if how.exclude_outside:
        weights = g.Select(g.Equal(inside, places), weights, 0)
    weights = weights / g.ReduceSum(weights, axis=1, keep_dims=True)
    weights = g.reshape(weights, [*weights.shape, *sources.shape[1:]])
    return g.ReduceSum(g.Gather(x, inside, axis=axis) * weights, axis=axis + 1)


def _picked(g: ModelWriter, x: Value, axis: int, places: Value) -> Any:
    indices = g.Minimum(g.Maximum(g.cast(places, "int64"), 0), x.shape[axis] + -1)
    return g.Gather(x, g.reshape(indices, places.shape[:1]), axis=axis)


def _ratio(g: ModelWriter, scale: Fraction | Value, dtype: str) -> list[Any]:
    if isinstance(scale, Value):
        return [g.cast(scale, dtype), g.constant(1, dtype)]
    return [g.constant(float(it), dtype) for it in scale.as_integer_ratio()]


def _repeats(old: Size, new: Size, scale: Any, how: _Sampling) -> Size | None:
    """How many times each element along an axis is repeated, if resizing does no more than that."""
    transformation, rounds = how.coordinate_transformation_mode, how.nearest_mode.startswith("round")
    takes_own = transformation in (_CENTRED if rounds else _FLOORED) and how.nearest_mode != "ceil"
    if how.mode != "nearest" or not takes_own or isinstance(scale, Value) or old == 0:
        return None
    times = quotient(new, old)
    return times if isinstance(times, int) and times > 0 and scale in (None, times) else None


def _repeated(g: ModelWriter, x: Value, times: Sequence[Any]) -> Any:
    """As a broadcast. Channels that stay as they are come last meanwhile, as they do in convolutions and pools."""
    if len(times) > 2 and times[1] == 1 and times[-1] != 1:
        return channels_first(g, _broadcast(g, channels_last(g, x), [times[0], *times[2:], 1]))
    return _broadcast(g, x, times)


def _broadcast(g: ModelWriter, x: Value, times: Sequence[int]) -> Any:
    axes = [(size, count) if count > 1 else (size,) for size, count in zip(x.shape, times, strict=True)]
    single = g.reshape(x, [size for axis in axes for size in (axis[0], 1)[: len(axis)]])
    return g.reshape(g.expand(single, [size for axis in axes for size in axis]), list(map(product, axes)))


def _resized(g: ModelWriter, x: Value, plan: dict[int, tuple[Size, Any]], roi: list[Fraction], how: _Sampling) -> Any:
    """`plan` gives each axis's new length, and its scale unless that follows from the lengths: a fraction, or data."""
    times = {axis: _repeats(x.shape[axis], *wanted, how) for axis, wanted in plan.items()}
    if all(times.values()) and 2 * len(x.shape) <= MAX_RANK:
        return _repeated(g, x, [times.get(axis, 1) for axis in range(len(x.shape))])
    crops, outside = how.coordinate_transformation_mode == "tf_crop_and_resize", []
    dtype = "float64" if crops or how.mode == "nearest" else x.dtype
    for number, (axis, (length, scale)) in enumerate(plan.items()):
        ends = (roi[number], roi[number + len(plan)]) if crops else _WHOLE
        computed = isinstance(scale, Value)
        if length == x.shape[axis] and not computed and scale in (None, 1) and ends == _WHOLE:
            continue
        g.guards.at_most(1, x.shape[axis], f"axis {axis} is empty, so it cannot be enlarged", length)
        old, new = g.number(x.shape[axis], dtype), g.number(length, dtype)
        up, down = (new, old) if scale is None else _ratio(g, scale, dtype)
        targets = g.on_axis(g.cast(g.count(length), dtype), axis, len(x.shape))
        sources = _SOURCES[how.coordinate_transformation_mode](g, targets, _Axis(old, new, up, down, *ends))
        if computed:  # rounding makes a tie of what the float's last bit kept from being one
            sources = g.cast(g.cast(sources, "float32"), dtype)
        outside += [sources < 0, sources > old - 1] if crops else []
        if how.mode == "nearest":
            # Opset 10 does not say which element; ONNX Runtime rounds up where an axis shrinks.
            places = _NEAREST[how.nearest_mode](g, sources)
            if g.version == 10 and scale is not None:
                places = g.Select(up < down, _NEAREST["ceil"](g, sources), places)
            x = _picked(g, x, axis, places)
        elif how.antialias and g.peek(up / down) is None:
            x = _filtered(g, x, axis, sources, g.Minimum(up / down, 1), how)
        else:
            squeeze = min(*g.numbers(up / down), 1) if how.antialias else 1
            sources, old = g.cast(sources, x.dtype), g.cast(old, x.dtype)
            x = _interpolated(g, partial(_picked, g, x, axis), sources, old, squeeze, how)
    if not outside:
        return x
    return g.Select(reduce(g.LogicalOr, outside), g.cast(g.constant(how.extrapolation_value), x.dtype), x)


def _as_integers(g: ModelWriter, y: Value, dtype: str, how: _Sampling) -> Any:
    """As in ONNX Runtime, a plain linear result is truncated, and any other is rounded."""
    truncated = how.mode == "linear" and not how.antialias
    y = y + g.Select(y < 0, g.constant(-_SLACK), _SLACK) if truncated else g.Round(y)
    return g.cast(g.Minimum(g.Maximum(y, np.iinfo(dtype).min), np.iinfo(dtype).max), dtype)


def _scaled(g: ModelWriter, size: Size, scale: float | Value) -> Size:
    if not isinstance(scale, Value):
        if not 0 < scale < math.inf:
            raise InputError(f"a scale cannot be {scale}")
        if (ratio := Ratio(*scale.as_integer_ratio())).is_exact:
            return floor_div(size * ratio.top, ratio.bottom)
        if isinstance(size, int) or not g.control:
            return int(np.float32(g.static(size, f"a size that is scaled by {scale:g}")) * np.float32(scale))
        scale = g.constant(scale, "float32")
    g.guards.between(g.cast(scale > 0, "int64"), 1, 1, "a scale is not positive")
    [length] = g.lengths(g.Maximum(g.cast(g.number(size, "float32") * scale, "int64"), 0))
    return length


def _factors(g: ModelWriter, scales: Listed) -> list[Any]:
    """Numbers, and values for those that a call computes."""
    known = g.known(scales)
    if not isinstance(scales, Value):
        return known
    return [it if isinstance(it, int | float) else g.Gather(scales, place) for place, it in enumerate(known)]


@rule("Resize", "Upsample", widen=True, also=_Sampling)
def resize(
    g: ModelWriter,
    x: Value,
    roi: Listed = None,
    scales: Listed = None,
    sizes: Listed = None,
    *,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    **attributes: Any,
) -> Any:
    how, chosen = _Sampling(**attributes), [axis_of(axis, len(x.shape)) for axis in axes or range(len(x.shape))]
    old, new = [x.shape[axis] for axis in chosen], g.sizes(sizes)
    factors: list[Any] = [None] * len(new)
    if not new:
        # Before opset 11 there was no region, and the scales stood in its place.
        factors = _factors(g, roi if scales is None and g.version < 11 else scales)
        new = [_scaled(g, size, factor) for size, factor in zip(old, factors, strict=True)]
        if g.version < 10 and how.mode == "nearest" and any(not isinstance(it, Value) and it < 1 for it in factors):
            raise InputError("it cannot shrink an axis; Resize can")
        factors = [it if isinstance(it, Value) else _meant(it) for it in factors]
    elif keep_aspect_ratio_policy != "stretch":
        before, wanted = ([g.static(size, "with a fixed aspect ratio, a size") for size in it] for it in (old, new))
        scale = {"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy](map(Fraction, wanted, before))
        new, factors = [int(scale * size + Fraction(1, 2)) for size in before], [scale] * len(before)
    region = [*map(_meant, g.numbers(roi))] if how.coordinate_transformation_mode == "tf_crop_and_resize" else []
    plan = dict(zip(chosen, zip(new, factors, strict=True), strict=True))
    if how.mode == "nearest" or x.dtype in FLOATS:
        return _resized(g, x, plan, region, how)
    if x.dtype not in INTEGERS or ITEMSIZE[x.dtype] > 4:
        raise InputError(f"interpolating {x.dtype} is not supported")
    return _as_integers(g, _resized(g, g.cast(x, "float64"), plan, region, how), x.dtype, how)
