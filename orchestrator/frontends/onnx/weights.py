"""A model's tensors as arrays: read-only views of snapshots of its files, where they are large."""

import math
import os
from pathlib import Path

import numpy as np

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.dtypes import ITEMSIZE, SUB_BYTE, numpy_dtype
from kernelyard.backends.ir.graph import check_limits
from kernelyard.backends.ir.meanings import Array, unpacked
from kernelyard.cache.snapshots import Snapshots
from kernelyard.orchestrator.frontends.onnx.package import SparseTensorProto, TensorProto
from kernelyard.orchestrator.frontends.onnx.tracing.dtypes import dtype_of
from kernelyard.orchestrator.frontends.onnx.wire import OWN_FILE, is_lfs_pointer

_FIELDS = {
    **dict.fromkeys(("float32", "complex64"), ("float_data", "float32")),
    **dict.fromkeys(("uint32", "uint64"), ("uint64_data", "uint64")),
    "float64": ("double_data", "float64"),
    "int64": ("int64_data", "int64"),
}
"""Where a tensor without raw data keeps its elements, and as what. The other dtypes keep their bits in int32s."""


def _inline(tensor: TensorProto, dtype: str) -> Array:
    """The elements that a tensor holds itself, in a row."""
    if tensor.HasField("segment"):
        raise ValueError
    if tensor.HasField("raw_data"):
        return np.frombuffer(tensor.raw_data, numpy_dtype(dtype))
    field, stored = _FIELDS.get(dtype, ("int32_data", "int32"))
    values = np.array(getattr(tensor, field), stored)
    return (values if values.dtype.kind == "f" else values.astype(f"u{ITEMSIZE[dtype]}")).view(numpy_dtype(dtype))


class Weights:
    """Reads each file once. `path` is the model's, unless it was given in memory."""

    def __init__(self, path: Path | None, snapshots: Snapshots) -> None:
        self._path, self._snapshots = path, snapshots
        self._files: dict[str, tuple[Path, Array]] = {}
        self.copying = False
        """Whether arrays are copies, which do not keep a whole file in memory."""

    @property
    def companions(self) -> tuple[Path, ...]:
        """The external data files that have been used."""
        return tuple(dict.fromkeys(path for path, _ in self._files.values() if path != self._path))

    def file(self, location: str) -> tuple[Path, Array]:
        """The path and the bytes of the model's own file, or of one that it names."""
        if location not in self._files:
            path = self._located(location)
            subject = "it" if path == self._path else f"its external data file {path}"
            try:
                data = self._snapshots.take(path).data
            except OSError as error:
                beside = path != self._path and isinstance(error, FileNotFoundError)
                advice = "; keep it beside the model" if beside else ""
                raise InputError(f"{subject} cannot be read: {error.strerror}{advice}") from None
            if not data.size:
                raise InputError(f"{subject} is empty")
            self._files[location] = path, data
        return self._files[location]

    def array(self, tensor: TensorProto) -> Array:
        dtype, shape = dtype_of(tensor.data_type), tuple(tensor.dims)
        check_limits(dtype, shape)
        if dtype in SUB_BYTE:
            return (
                unpacked(self.packed(tensor), SUB_BYTE[dtype])[: math.prod(shape)]
                .astype(numpy_dtype(dtype))
                .reshape(shape)
            )
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor, dtype, shape)
            return _inline(tensor, dtype).reshape(shape)
        except ValueError:
            raise InputError(f"the tensor {tensor.name!r:.80} does not hold the data of {dtype}{list(shape)}") from None

    def dense(self, sparse: SparseTensorProto) -> Array:
        """Its indices are flat, or a row of coordinates for each value."""
        values, indices, shape = self.array(sparse.values), self.array(sparse.indices), tuple(sparse.dims)
        check_limits(dtype_of(sparse.values.data_type), shape)
        result = np.zeros(math.prod(shape), values.dtype)
        try:
            places = (tuple(indices.T), shape) if indices.ndim == 2 else ((indices,), result.shape)
            result[np.ravel_multi_index(*places)] = values.reshape(len(indices))
        except (ValueError, TypeError):
            raise InputError(f"the indices of the sparse tensor {sparse.values.name!r:.80} do not fit it") from None
        return result.reshape(shape)

    def packed(self, tensor: TensorProto) -> Array:
        """The bytes of a tensor whose elements are narrower than those, as the file has them."""
        dtype = dtype_of(tensor.data_type)
        check_limits(dtype, tuple(tensor.dims))
        as_bytes = TensorProto()
        as_bytes.CopyFrom(tensor)
        as_bytes.data_type, as_bytes.dims[:] = TensorProto.UINT8, [-(-math.prod(tensor.dims) * SUB_BYTE[dtype] // 8)]
        return self.array(as_bytes).view("uint8" if dtype.startswith("u") else "int8")

    def _external(self, tensor: TensorProto, dtype: str, shape: tuple[int, ...]) -> Array:
        place = {entry.key: entry.value for entry in tensor.external_data}
        offset, length = int(place.get("offset") or 0), math.prod(shape) * ITEMSIZE[dtype]
        # As in ONNX Runtime, a length of 0 is one that is not stated.
        if offset < 0 or int(place.get("length") or 0) not in (0, length):
            raise ValueError
        if not length:
            return np.zeros(shape, numpy_dtype(dtype))
        path, file = self.file(place.get("location", OWN_FILE))
        if is_lfs_pointer(file):
            raise InputError(f"its external data file {path} is a Git LFS pointer; fetch it with `git lfs pull`")
        if offset + length > file.size:
            raise InputError(
                f"its external data file {path} is truncated: it has {file.size:,} bytes, "
                f"and {tensor.name!r:.80} ends at {offset + length:,}"
            )
        view: Array = np.ndarray(shape, numpy_dtype(dtype), file, offset)
        return view.copy() if self.copying else view

    def _located(self, location: str) -> Path:
        """A link may also lead to where the model's own link leads, as in Hugging Face's cache."""
        if self._path is None:
            raise InputError("a model given in memory must hold its weights; load it with its external data")
        if location == OWN_FILE:
            return self._path
        path = self._path.parent / location
        folders = (Path(os.path.realpath(self._path.parent)), Path(os.path.realpath(self._path)).parent)
        if Path(location).is_absolute() or not any(map(Path(os.path.realpath(path)).is_relative_to, folders)):
            raise InputError(f"its external data {location!r:.200} lies outside the model's folder")
        return path
