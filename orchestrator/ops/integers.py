"""The products that a pass writes for CPUs, as ops, so that a graph which is saved after it can be read again."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.graph import Tensor
from kernelyard.backends.ir.ops import PRIMITIVES
from kernelyard.orchestrator.ops.call import Call
from kernelyard.orchestrator.ops.table import OPS, PRODUCT, OpDefinition

INTEGER_PRODUCTS: dict[str, dict[str, type]] = {
    "IntegerConv": {
        **dict.fromkeys(("window", "stride", "dilation", "pads"), tuple),
        **dict.fromkeys(("filters", "groups"), int),
        **dict.fromkeys(("depthwise", "centred", "mild"), bool),
    },
    "IntegerMatMul": {},
    "BlockMatMul": {"columns": int, "bits": int, "block_size": int, "scale_dtype": str, "has_zeros": bool},
}
"""Each primitive's attributes."""


def has_near_taps(stride: Sequence[int], dilation: Sequence[int], **_: Any) -> bool:
    """Whether an `IntegerConv` may be `depthwise`, for which all of a patch of the image is copied."""
    return max(stride) <= 16 and dilation[0] <= 64 and dilation[1] <= 4096


def _primitive(name: str, call: Call) -> Tensor:
    call.expect(count := len(PRIMITIVES[name].operands))
    attributes: dict[str, Any] = {
        key: call.integers(key) if kind is tuple else call.attribute(key, kind)
        for key, kind in INTEGER_PRODUCTS[name].items()
    }
    if any(number >= 2**31 for it in attributes.values() if isinstance(it, tuple) for number in it):
        raise InputError("its window, stride, dilation and padding must be below 2^31")
    result = call.emit(name, *map(call.tensor, range(count)), **attributes)
    if attributes.get("depthwise") and not has_near_taps(**attributes):
        raise InputError("its stride or dilation is too large for it to be depthwise")
    return result


OPS.update({f"math.{name}": OpDefinition(partial(_primitive, name), PRODUCT) for name in INTEGER_PRODUCTS})
