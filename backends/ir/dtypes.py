"""The element types. A dtype is its NumPy name."""

from importlib import import_module
from typing import Any

import numpy as np

BOOL = frozenset({"bool"})
INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
HALVES = frozenset({"float16", "bfloat16"})
FLOATS = HALVES | {"float32", "float64"}
COMPLEX = frozenset({"complex64"})
REALS = INTEGERS | FLOATS
DTYPES = BOOL | REALS | COMPLEX

ITEMSIZE = {name: np.dtype(name).itemsize for name in DTYPES - HALVES} | dict.fromkeys(HALVES, 2)


def numpy_dtype(name: str) -> np.dtype[Any]:
    """NumPy knows bfloat16, by name too, once ml_dtypes is imported. That takes as long as a warm build."""
    return np.dtype(import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name)


def computed_in(dtype: str) -> str:
    """The dtype in which arithmetic on `dtype` is done."""
    return "float32" if dtype in HALVES else dtype
