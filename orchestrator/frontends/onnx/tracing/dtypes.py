"""ONNX's element types."""

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import STORABLE
from kernelyard.orchestrator.frontends.onnx.package import TensorProto

_NUMPY_NAMES = {"float": "float32", "double": "float64"}
_NAMES: dict[int, str] = {
    code: _NUMPY_NAMES.get(name.lower(), name.lower()) for name, code in TensorProto.DataType.items()
}


def dtype_name(code: int) -> str:
    """Our name for one of ONNX's element types, which we may not support."""
    return _NAMES.get(code, f"number {code}")


def dtype_of(code: int) -> str:
    """Our dtype for one of ONNX's element types."""
    if (name := dtype_name(code)) not in STORABLE:
        raise InputError(f"the element type {name} is not supported")
    return name


def code_of(dtype: str) -> int:
    """ONNX's element type for one of our dtypes."""
    return next(code for code, name in _NAMES.items() if name == dtype)
