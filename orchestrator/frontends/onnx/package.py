"""The two parts of `onnx` that reading a model needs: its messages, and the extension that holds its schemas.

Importing the package imports ml_dtypes, which takes longer than the rest of a small build. So these are loaded without
it, and handed over if the program imports `onnx` later, since an extension can be set up only once.
"""

import sys
import threading
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = [
    "AttributeProto",
    "FunctionProto",
    "GraphProto",
    "InferenceError",
    "ModelProto",
    "NodeProto",
    "OpSchema",
    "OperatorSetIdProto",
    "SparseTensorProto",
    "StringStringEntryProto",
    "TensorProto",
    "TensorShapeProto",
    "TypeProto",
    "ValueInfoProto",
    "defs",
]

_PARTS = ("onnx.onnx_ml_pb2", "onnx.onnx_cpp2py_export")


class _Handover:
    """A finder and a loader, which gives the import system the parts that were loaded here."""

    def __init__(self) -> None:
        self.loaded: dict[str, tuple[ModuleType, ModuleSpec]] = {}
        self.lock = threading.RLock()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _PARTS:
            return None
        with self.lock:
            return ModuleSpec(name, self) if name in self.loaded else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return self.loaded[spec.name][0]

    def exec_module(self, module: ModuleType) -> None:
        module.__spec__ = self.loaded[module.__name__][1]


def _load_parts() -> list[Any]:
    handover = _Handover()
    with handover.lock:
        # In this order, a thread that imports `onnx` meanwhile is either seen here or waits for the lock.
        sys.meta_path.insert(0, handover)
        if "onnx" not in sys.modules and (package := find_spec("onnx")):
            for name in _PARTS:
                if (spec := PathFinder.find_spec(name, package.submodule_search_locations)) and spec.loader:
                    spec.loader.exec_module(module := module_from_spec(spec))
                    handover.loaded[name] = module, spec
                    # An older extension enters itself here, and the package would then never get it as an attribute.
                    sys.modules.pop(name, None)
    return [handover.loaded[name][0] if name in handover.loaded else import_module(name) for name in _PARTS]


_messages, _extension = _load_parts()
defs: Any = _extension.defs
InferenceError: type[Exception] = _extension.shape_inference.InferenceError

if TYPE_CHECKING:
    from onnx import (
        AttributeProto,
        FunctionProto,
        GraphProto,
        ModelProto,
        NodeProto,
        OperatorSetIdProto,
        SparseTensorProto,
        StringStringEntryProto,
        TensorProto,
        TensorShapeProto,
        TypeProto,
        ValueInfoProto,
    )
    from onnx.defs import OpSchema
else:
    OpSchema = defs.OpSchema
    globals().update({name: getattr(_messages, name) for name in __all__ if name.endswith("Proto")})
