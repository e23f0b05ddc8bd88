"""Resizing, one axis at a time. Coordinates are float32, as in ONNX Runtime, so that the same neighbours are picked."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from kernelyard.backends.errors import InputError
from kernelyard.backends.ir.dtypes import FLOATS
from kernelyard.backends.ir.sizes import Size
from kernelyard.orchestrator.importers.onnx_model.algebra import floor_div
from kernelyard.orchestrator.importers.onnx_model.folding import Ratio
from kernelyard.orchestrator.importers.onnx_model.table import rule
from kernelyard.orchestrator.importers.onnx_model.writer import Listed, ModelWriter
from kernelyard.orchestrator.vocabulary.call import axis_of
from kernelyard.orchestrator.vocabulary.expression import Value

MOST_TAPS = 256


class _Axis(NamedTuple):
    """As float32 scalars: the old length, the new one, the scale, and the region's ends."""

    old: Any
    new: Any
    scale: Any
    start: float
    end: float


def _half_pixel(g: ModelWriter, x: Value, axis: _Axis) -> Any:
    return (x + 0.5) / axis.scale - 0.5


def _cropped(g: ModelWriter, x: Value, axis: _Axis) -> Any:
    last = axis.old - 1
    spread = axis.start * last + x * (axis.end - axis.start) * last / (axis.new - 1)
    return g.Select(axis.new > 1, spread, 0.5 * (axis.start + axis.end) * last)


_SOURCES: dict[str, Callable[[ModelWriter, Value, _Axis], Any]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda g, x, it: it.old / 2 * (1 - it.new / (it.scale * it.old)) + _half_pixel(g, x, it),
    "pytorch_half_pixel": lambda g, x, it: g.Select(it.new > 1, _half_pixel(g, x, it), 0),
    "align_corners": lambda g, x, it: g.Select(it.new > 1, x * (it.old - 1) / (it.new - 1), 0),
    "asymmetric": lambda g, x, it: x / it.scale,
    "tf_half_pixel_for_nn": lambda g, x, it: (x + 0.5) / it.scale,
    "tf_crop_and_resize": _cropped,
}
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
    reach = math.ceil({"linear": 1, "cubic": 2}[how.mode] / squeeze)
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


def _picked(g: ModelWriter, x: Value, axis: int, places: Value) -> Any:
    indices = g.Minimum(g.Maximum(g.cast(places, "int64"), 0), x.shape[axis] + -1)
    return g.Gather(x, g.reshape(indices, places.shape[:1]), axis=axis)


def _resized(
    g: ModelWriter, x: Value, plan: dict[int, tuple[Size, float | None]], roi: list[float], how: _Sampling
) -> Any:
    """`plan` gives each axis's new length, and its scale unless that follows from the lengths."""
    if how.mode != "nearest" and x.dtype not in FLOATS:
        raise InputError(f"interpolating {x.dtype} is not supported")
    crops, outside = how.coordinate_transformation_mode == "tf_crop_and_resize", []
    for number, (axis, (length, scale)) in enumerate(plan.items()):
        ends = (roi[number], roi[number + len(plan)]) if crops else (0, 1)
        if length == x.shape[axis] and scale in (None, 1) and ends == (0, 1):
            continue
        old, new = g.number(x.shape[axis], "float32"), g.number(length, "float32")
        facts = _Axis(old, new, new / old if scale is None else g.constant(scale, "float32"), *ends)
        targets = g.along(g.cast(g.count(length), "float32"), axis, len(x.shape))
        sources = _SOURCES[how.coordinate_transformation_mode](g, targets, facts)
        outside += [sources < 0, sources > old - 1] if crops else []
        if how.mode == "nearest":
            x = _picked(g, x, axis, _NEAREST[how.nearest_mode](g, sources))
        else:
            squeeze = min(*g.numbers(facts.scale), 1) if how.antialias else 1
            x = _interpolated(g, partial(_picked, g, x, axis), sources, old, squeeze, how)
    return g.Select(reduce(g.LogicalOr, outside), how.extrapolation_value, x) if outside else x


def _scaled(g: ModelWriter, size: Size, scale: float) -> Size:
    if not scale > 0:
        raise InputError(f"a scale cannot be {scale}")
    if (ratio := Ratio(*scale.as_integer_ratio())).is_exact:
        return floor_div(size * ratio.top, ratio.bottom)
    return int(np.float32(g.static(size, f"a size that is scaled by {scale:g}")) * np.float32(scale))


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
        factors = g.numbers(roi if scales is None and g.version < 11 else scales)
        new = [_scaled(g, size, factor) for size, factor in zip(old, factors, strict=True)]
        if g.version < 11 and how.mode == "nearest" and min(factors) < 1:
            raise InputError("shrinking to the nearest element is not defined before opset 11")
    elif keep_aspect_ratio_policy != "stretch":
        before, wanted = ([g.static(size, "with a fixed aspect ratio, a size") for size in it] for it in (old, new))
        scale = {"not_larger": min, "not_smaller": max}[keep_aspect_ratio_policy](np.divide(wanted, before))
        new, factors = [int(scale * size + 0.5) for size in before], [float(scale)] * len(before)
    region = g.numbers(roi) if how.coordinate_transformation_mode == "tf_crop_and_resize" else []
    return _resized(g, x, dict(zip(chosen, zip(new, factors, strict=True), strict=True)), region, how)
