"""Weights in GGUF's block formats. Each format says where in a block the fields of each element lie."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernelyard.backends.base.errors import InputError
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.frontends.onnx.rules.table import rule
from kernelyard.orchestrator.frontends.onnx.tracing.dtypes import dtype_of
from kernelyard.orchestrator.frontends.onnx.tracing.writer import ModelWriter
from kernelyard.orchestrator.ops.expression import Value

_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_TWICE_E2M1 = [sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]
_HALF_E8M0 = [2.0 ** (code - 128) for code in range(256)]
_HALF_UE4M3 = [
    math.ldexp(code % 8 + 8 * (code % 128 > 7), max(code // 8 % 16, 1) - 11) * (code != 127) for code in range(256)
]


class _Blocks:
    """Each method gives a field for every element of every block."""

    def __init__(self, g: ModelWriter, rows: Value, count: int) -> None:
        self.g, self._rows, self.places = g, rows, np.arange(count)

    def bits(self, byte: Any, shift: Any = 0, width: Any = 8) -> Any:
        g = self.g
        stored = g.cast(g.Gather(self._rows, g.constant(np.atleast_1d(byte), "int32"), axis=1), "int32")
        return g.BitwiseAnd(g.ShiftRight(stored, g.constant(shift, "int32")), g.constant(2**width - 1, "int32"))

    def planes(self, start: int, width: int, run: int, shared: int = 1) -> Any:
        """So many bytes hold a `run` of fields in their lowest bits, then the next run. Elements may share a field."""
        layer, place = np.divmod(self.places // shared, run)
        return self.bits(start + layer // (8 // width) * run + place, layer % (8 // width) * width, width)

    def signed(self, start: int, shared: int = 1) -> Any:
        return self.g.cast(self.bits(start + self.places // shared), "int8")

    def real(self, start: int, size: int = 2) -> Any:
        g = self.g
        word = g.cast(g.AddN(*(g.ShiftLeft(self.bits(start + n), 8 * n) for n in range(size))), f"uint{8 * size}")
        return g.widened(g.math.BitCast(word, dtype=f"float{8 * size}"))

    def chosen(self, table: Sequence[float], codes: Value) -> Any:
        return self.g.Gather(self.g.constant(table, "float32"), codes)

    def times(self, first: Value, *factors: Value) -> Any:
        for factor in factors:
            first = first * self.g.cast(factor, "float32")
        return first


def _with_six_bit_scales(b: _Blocks, codes: Value) -> Any:
    """The last four scales and minima keep their top bits in the spare bits of the first four."""
    group = b.places // 32
    late = group >= 4

    def six_bits(start: int, shift: int) -> Any:
        low = b.bits(np.where(late, 8 + group, start + group), late * shift, 4)
        return low + b.bits(start + group % 4, 4 + 2 * late, 2) * 16

    return b.times(b.real(0), six_bits(4, 0), codes) - b.times(b.real(2), six_bits(8, 4))


def _ternary(b: _Blocks) -> Any:
    """A byte is a fraction in base 3."""
    runs = [
        (start + place, 3**digit)
        for start, run, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4))
        for digit in range(digits)
        for place in range(run)
    ]
    byte, power = np.array(runs, np.int32).T
    return b.times(b.real(52), b.g.ShiftRight(b.g.BitwiseAnd(b.bits(byte) * power, 255) * 3, 8) - 1)


def _q2_k(b: _Blocks) -> Any:
    scale, least = (b.bits(b.places // 16, shift, 4) for shift in (0, 4))
    return b.times(b.real(80), scale, b.planes(16, 2, 32)) - b.times(b.real(82), least)


def _q3_k(b: _Blocks) -> Any:
    scale = b.planes(96, 4, 8, 16) + b.planes(104, 2, 4, 16) * 16 - 32
    return b.times(b.real(108), scale, b.planes(32, 2, 32) + b.planes(0, 1, 32) * 4 - 4)


def _iq4_xs(b: _Blocks) -> Any:
    scale = b.planes(4, 4, 1, 32) + b.planes(2, 2, 1, 32) * 16 - 32
    return b.times(b.real(0), scale, b.chosen(_NONLINEAR, b.planes(8, 4, 16)))


class _Format(NamedTuple):
    elements: int
    size: int
    decode: Callable[[_Blocks], Any]


FORMATS = {
    "q1_0": _Format(128, 18, lambda b: b.times(b.real(0), b.planes(2, 1, 1) * 2 - 1)),
    "q2_0": _Format(64, 18, lambda b: b.times(b.real(0), b.planes(2, 2, 1) - 1)),
    "q4_0": _Format(32, 18, lambda b: b.times(b.real(0), b.planes(2, 4, 16) - 8)),
    "q4_1": _Format(32, 20, lambda b: b.times(b.real(0), b.planes(4, 4, 16)) + b.real(2)),
    "q5_0": _Format(32, 22, lambda b: b.times(b.real(0), b.planes(6, 4, 16) + b.planes(2, 1, 1) * 16 - 16)),
    "q5_1": _Format(32, 24, lambda b: b.times(b.real(0), b.planes(8, 4, 16) + b.planes(4, 1, 1) * 16) + b.real(2)),
    "q8_0": _Format(32, 34, lambda b: b.times(b.real(0), b.signed(2))),
    "q8_1": _Format(32, 36, lambda b: b.times(b.real(0), b.signed(4))),
    "q2_k": _Format(256, 84, _q2_k),
    "q3_k": _Format(256, 110, _q3_k),
    "q4_k": _Format(256, 144, lambda b: _with_six_bit_scales(b, b.planes(16, 4, 32))),
    "q5_k": _Format(256, 176, lambda b: _with_six_bit_scales(b, b.planes(48, 4, 32) + b.planes(16, 1, 32) * 16)),
    "q6_k": _Format(
        256, 210, lambda b: b.times(b.real(208), b.signed(192, 16), b.planes(0, 4, 64) + b.planes(128, 2, 32) * 16 - 32)
    ),
    "q8_k": _Format(256, 292, lambda b: b.times(b.real(0, 4), b.signed(4))),
    "iq4_nl": _Format(32, 18, lambda b: b.real(0) * b.chosen(_NONLINEAR, b.planes(2, 4, 16))),
    "iq4_xs": _Format(256, 136, _iq4_xs),
    "tq1_0": _Format(256, 54, _ternary),
    "tq2_0": _Format(256, 66, lambda b: b.times(b.real(64), b.planes(0, 2, 32) - 1)),
    "mxfp4": _Format(32, 17, lambda b: b.chosen(_HALF_E8M0, b.bits(0)) * b.chosen(_TWICE_E2M1, b.planes(1, 4, 16))),
    "nvfp4": _Format(
        64, 36, lambda b: b.chosen(_HALF_UE4M3, b.bits(b.places // 16)) * b.chosen(_TWICE_E2M1, b.planes(4, 4, 8))
    ),
}


@rule("DequantizePacked")
def dequantize_packed(g: ModelWriter, x: Value, *, format: str, shape: Sequence[int], output_dtype: int) -> Any:
    if not format.startswith("gguf:") or (name := format.removeprefix("gguf:")) not in FORMATS:
        raise InputError(f"the format {format!r:.40} is not supported; these of GGUF are: {', '.join(FORMATS)}")
    elements, size, decode = FORMATS[name]
    if x.dtype != "uint8" or shape[-1] % elements:
        raise InputError(f"it takes bytes, and a shape whose rows are whole blocks of {elements}")
    blocks = _Blocks(g, g.reshape(x, [math.prod(shape) // elements, size]), elements)
    return g.cast(g.reshape(decode(blocks), shape), dtype_of(output_dtype))
