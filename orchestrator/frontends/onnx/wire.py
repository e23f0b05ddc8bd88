"""Parses a model file without reading its weights, by walking protobuf's wire format."""

from collections.abc import Iterator

from google.protobuf.message import DecodeError, Message  # type: ignore[import-untyped, unused-ignore]

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.meanings import Array
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.frontends.onnx.package import ModelProto, StringStringEntryProto, TensorProto

OWN_FILE = ""
"""The location of external data that lies in the model file itself."""

_LEAST_MAPPED = 1024
_VARINT, _DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
# For each kind of message, the fields that lead to tensors.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
}
# Packed floats and doubles have the layout of raw data.
_DATA_FIELDS = (4, 9, 10)
_UNREAD = {"doc_string", "metadata_props", "producer_name", "producer_version", "value_info"}
_NOT_ONNX = "it is not an ONNX model, or it is damaged"


class _Field(NamedTuple):
    number: int
    start: int
    payload: int
    """Where the contents of a length-delimited field begin; for any other, its end."""
    end: int


def is_lfs_pointer(file: Array) -> bool:
    return file[:24].tobytes() == b"version https://git-lfs."


def parse(file: Array) -> ModelProto:
    """The model in a file's bytes. Each large tensor in it is restated as external data, at `OWN_FILE`."""
    data = file.data
    if is_lfs_pointer(file):
        raise InputError("it is a Git LFS pointer, not the model; fetch the model with `git lfs pull`")
    try:
        model: ModelProto = ModelProto.FromString(_lightened(data, 0, len(data), "model"))
    except (DecodeError, RecursionError, UnicodeDecodeError):
        raise InputError(_NOT_ONNX) from None
    if not model.HasField("graph"):
        raise InputError(f"{_NOT_ONNX}: it holds no graph")
    # Protobuf gives a string that is not UTF-8 as bytes.
    if bytes in map(type, parts_of(model)):
        raise InputError(f"{_NOT_ONNX}: a name in it is not UTF-8")
    return model


def parts_of(model: ModelProto) -> Iterator[object]:
    """The messages and strings in a model, at any depth, but for those that we never read."""
    messages: list[Message] = [model]
    while messages:
        for field, value in messages.pop().ListFields():
            if field.name not in _UNREAD and field.type in (field.TYPE_MESSAGE, field.TYPE_STRING):
                values = [value] if isinstance(value, Message | str | bytes) else value
                messages += values if field.type == field.TYPE_MESSAGE else ()
                yield from values


def _lightened(data: memoryview, start: int, end: int, kind: str) -> bytes:
    fields = list(_fields(data, start, end))
    if kind == "tensor":
        return _without_data(data, fields)
    parts: list[bytes | memoryview] = []
    for field in fields:
        child = _CHILDREN[kind].get(field.number)
        if child and field.end - field.payload >= _LEAST_MAPPED:
            inner = _lightened(data, field.payload, field.end, child)
            parts += [_encoded(field.number << 3 | _DELIMITED), _encoded(len(inner)), inner]
        else:
            parts.append(data[field.start : field.end])
    return b"".join(parts)


def _without_data(data: memoryview, fields: list[_Field]) -> bytes:
    held = [field for field in fields if field.number in _DATA_FIELDS]
    if len(held) != 1 or held[0].end - held[0].payload < _LEAST_MAPPED:
        return bytes(data[fields[0].start : fields[-1].end])
    place = {"location": OWN_FILE, "offset": held[0].payload, "length": held[0].end - held[0].payload}
    entries = [StringStringEntryProto(key=key, value=str(value)) for key, value in place.items()]
    reference = TensorProto(data_location=TensorProto.EXTERNAL, external_data=entries).SerializeToString()
    return b"".join([*(data[field.start : field.end] for field in fields if field is not held[0]), reference])


def _fields(data: memoryview, start: int, end: int) -> Iterator[_Field]:
    while start < end:
        tag, payload = _varint(data, start, end)
        if tag & 7 == _DELIMITED:
            length, payload = _varint(data, payload, end)
            stop = payload + length
        elif tag & 7 == _VARINT:
            payload = stop = _varint(data, payload, end)[1]
        elif tag & 7 in _FIXED_WIDTHS:
            payload = stop = payload + _FIXED_WIDTHS[tag & 7]
        else:
            raise InputError(_NOT_ONNX)
        # Every writer starts a model with field 1, its IR version.
        if stop > end == len(data) and data[0] == 1 << 3:
            raise InputError(f"it is truncated: it has {end:,} bytes of at least {stop:,}; download it again")
        if stop > end or tag < 8:
            raise InputError(_NOT_ONNX)
        yield _Field(tag >> 3, start, payload, stop)
        start = stop


def _varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    """A number, and where it ends."""
    value = 0
    for count, byte in enumerate(data[start : min(start + 10, end)]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, start + count + 1
    raise InputError(_NOT_ONNX)


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)
