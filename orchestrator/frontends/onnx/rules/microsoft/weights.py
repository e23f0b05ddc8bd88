"""Products with, and lookups in, quantised weights whose results are floats."""

import math
from typing import Any

import numpy as np

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import SUB_BYTE
from kernelyard.backends.ir.meanings import unpacked
from kernelyard.backends.ir.sizes import product
from kernelyard.orchestrator.frontends.onnx.rules.microsoft.table import microsoft, plus, refuse
from kernelyard.orchestrator.frontends.onnx.tracing.writer import ModelWriter
from kernelyard.orchestrator.ops.algebra import ceil_div
from kernelyard.orchestrator.ops.call import axis_of
from kernelyard.orchestrator.ops.expression import Value
from kernelyard.orchestrator.ops.products import matmul
from kernelyard.orchestrator.ops.slicing import Cut, cut

_LEAST_BLOCK = 16
_IN_BYTES = 4
"""The accuracy level at which activations are quantised too."""
_FP4 = [sign * twelfths / 12 for sign in (1, -1) for twelfths in (0, 1 / 16, 8, 12, 4, 6, 2, 3)]
_NF4 = [-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0]
_NF4 += [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]


def _decoded(g: ModelWriter, x: Value, scale: Value, zero: Value | None) -> Any:
    """A vector of parameters goes along the last axis; any other shape is broadcast."""
    if all(it is None or len(it.shape) < 2 for it in (scale, zero)):
        return g.nn.Dequantize(x, g.widened(scale), zero, axis=-1)
    return (g.cast(x, "float32") - (0 if zero is None else g.cast(zero, "float32"))) * scale


@microsoft("MatMulIntegerToFloat")
def dequantised_product(
    g: ModelWriter,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Any:
    """The scales are applied after the product, where either may vary along the columns."""
    one = g.constant(1, "float32")
    y = matmul(g, _decoded(g, a, one, a_zero), _decoded(g, b, one, b_zero))
    return g.cast(plus(y * (g.widened(a_scale) * b_scale), bias), a_scale.dtype)


def dynamically_quantised(g: ModelWriter, a: Value) -> tuple[Value, Value, Value]:
    """Unsigned bytes that span the values and 0, with their scale and zero point."""
    axes = {"axis": tuple(range(len(a.shape)))}
    least, most = g.Minimum(g.ReduceMin(a, **axes), 0), g.Maximum(g.ReduceMax(a, **axes), 0)
    scale = g.Select(most == least, 1, (most - least) / 255)
    zero = g.nn.Quantize(-least, scale, to="uint8")
    return g.nn.Quantize(a, scale, zero, to="uint8"), scale, zero


@microsoft("DynamicQuantizeMatMul")
def dynamic_product(
    g: ModelWriter, a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Any:
    codes, scale, zero = dynamically_quantised(g, a)
    return dequantised_product(g, codes, b, scale, b_scale, zero, b_zero, bias)


def _packed_product(g: ModelWriter, a: Value, depth: int, *weights: Value, rounds: bool = False, **form: Any) -> Any:
    rows = g.reshape(g.widened(a), [product(a.shape[:-1]), depth])
    rows = g.nn.RoundToBytes(rows, block_size=form["block_size"]) if rounds else rows
    y = g.PackedMatMul(rows, *weights, transpose_b=True, **form)
    return g.reshape(y, [*a.shape[:-1], y.shape[1]])


def _by_group(g: ModelWriter, a: Value, b: Value, groups: Value, bits: int, block_size: int) -> tuple[Any, Any]:
    """Both factors with their depth reordered, so that each group is one block."""
    packed, numbers = g.peek(b), np.array(g.numbers(groups))[: a.shape[-1]]
    order = np.argsort(numbers, kind="stable")
    if packed is None or not np.array_equal(numbers[order], np.arange(len(order)) // block_size):
        raise InputError("its input 'g_idx' is supported only with constant weights, and groups of the block's size")
    if np.array_equal(order, np.arange(len(order))):
        return a, b
    packed = packed.reshape(len(packed), -1)
    fields = unpacked(packed, bits)
    fields[:, : len(order)] = fields[:, order]
    shifted = fields.reshape(*packed.shape, -1) << np.arange(0, 8, bits, dtype="uint8")
    return g.Gather(a, g.constant(order), axis=len(a.shape) - 1), g.constant(shifted.sum(-1, "uint8"))


@microsoft("MatMulNBits")
def matmul_n_bits(
    g: ModelWriter,
    a: Value,
    b: Value,
    scales: Value,
    zeros: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Any:
    """At the lowest `accuracy_level`, `a` is rounded as ONNX Runtime rounds it, which changes results visibly."""
    refuse(weight_prepacked=weight_prepacked)
    if product(b.shape) == 0:  # a projection that is left out
        return plus(g.expand(g.constant(0, a.dtype), [*a.shape[:-1], N]), bias)
    blocks = ceil_div(K, block_size)
    rounds = accuracy_level == _IN_BYTES and bits > 2 and g_idx is None and (zeros is None or zeros.dtype == "uint8")
    if g_idx is not None:
        a, b = _by_group(g, g.reshape(a, [*a.shape[:-1], K]), b, g_idx, bits, block_size)
    codes, scales = g.reshape(b, [N, blocks * (block_size * bits // 8)]), g.reshape(g.widened(scales), [N, blocks])
    if zeros is None:
        zeros = g.constant([[2 ** (bits - 1)]], "float32")
    else:
        zeros = g.reshape(g.widened(zeros), [N, ceil_div(blocks * bits, 8) if zeros.dtype == "uint8" else blocks])
    y = _packed_product(g, a, K, codes, scales, zeros, rounds=rounds, bits=bits, block_size=block_size)
    return g.cast(plus(y, bias), a.dtype)


@microsoft("MatMulBnb4")
def matmul_bnb4(
    g: ModelWriter,
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Any:
    """Here the high half of a byte comes first, and blocks run on from one row into the next."""
    refuse(transB=not transB)
    levels = g.constant({0: _FP4, 1: _NF4}[quant_type], "float32")
    codes = g.reshape(g.BitwiseOr(g.ShiftLeft(b, 4), g.ShiftRight(b, 4)), [ceil_div(N * K, 2)])
    scales, block = g.reshape(g.widened(absmax), [ceil_div(N * K, block_size)]), math.gcd(K, block_size)
    if block != block_size:
        scales = g.Gather(scales, g.constant(np.arange(0, N * K, block) // block_size))
    scales = g.reshape(scales, [N, K // block])
    if block % _LEAST_BLOCK == 0:
        form: dict[str, Any] = {"bits": 4, "block_size": block, "zero_form": "levels"}
        return g.cast(_packed_product(g, a, K, g.reshape(codes, [N, K // 2]), scales, levels, **form), a.dtype)
    chosen = g.cast(g.nn.Unpack(codes, to="uint4", sizes=[N, K // block, block]), "int32")
    matrix = g.reshape(g.Gather(levels, chosen) * g.reshape(scales, [N, K // block, 1]), [N, K])
    return g.cast(matmul(g, g.widened(a), g.transpose(matrix, [1, 0])), a.dtype)


@microsoft("GatherBlockQuantized")
def gather_block_quantized(
    g: ModelWriter,
    data: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Any:
    """Bytes hold several codes along the last axis, whose zero point is by default their middle."""
    axis, along = (axis_of(it, len(data.shape)) for it in (gather_axis, quantize_axis))
    if data.dtype not in SUB_BYTE and (data.dtype != "uint8" or bits not in (2, 4, 8) or axis):
        raise InputError(f"it cannot gather {bits} bits from {data.dtype} along axis {axis}")
    g.guards.index(indices, data.shape[axis])
    if data.dtype == "uint8" and bits < 8:

        def unpack(x: Value) -> Any:
            return g.nn.Unpack(x, to=f"uint{bits}", sizes=[*x.shape[:-1], x.shape[-1] * (8 // bits)])

        last, data = len(data.shape) - 1, unpack(data)
        zeros = None if zeros is None else cut(g, unpack(zeros), {last: Cut(0, scales.shape[last])})
        zeros = g.constant(2 ** (bits - 1), "uint8") if zeros is None else zeros
    elif data.dtype == "uint8" and zeros is None:
        zeros = g.constant(128, "uint8")
    blocks = [ceil_div(size, block_size) if it == along else size for it, size in enumerate(data.shape)]
    table = g.nn.Dequantize(data, g.reshape(scales, blocks), zeros, axis=along, block_size=block_size)
    return g.cast(g.Gather(table, indices, axis=axis), scales.dtype)
