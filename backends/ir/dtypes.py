"""The element types. A dtype is its NumPy name."""

from functools import lru_cache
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
SUB_BYTE = {"int4": 4, "uint4": 4, "int2": 2, "uint2": 2}
"""Their bits. These are only cast and moved. As in ml_dtypes, an element lies in the low bits of a byte of its own."""
STORABLE = DTYPES | frozenset(SUB_BYTE)
BEYOND_NUMPY = frozenset({"bfloat16", *SUB_BYTE})

ITEMSIZE = {name: np.dtype(name).itemsize for name in DTYPES - HALVES} | dict.fromkeys(HALVES, 2)
ITEMSIZE |= dict.fromkeys(SUB_BYTE, 1)


def numpy_dtype(name: str) -> np.dtype[Any]:
    """NumPy knows the others, by name too, once ml_dtypes is imported. That takes longer than a small build."""
    return np.dtype(getattr(import_module("ml_dtypes"), name) if name in BEYOND_NUMPY else name)


@lru_cache(maxsize=256)
def name_of(dtype: np.dtype[Any]) -> str:
    """NumPy works its `name` out anew each time, in Python."""
    return dtype.name


def integer_range(dtype: str) -> tuple[int, int]:
    """The least and the greatest value."""
    count = 1 << SUB_BYTE.get(dtype, 8 * ITEMSIZE[dtype])
    return (0, count - 1) if dtype.startswith("u") else (-count // 2, count // 2 - 1)


def computed_in(dtype: str) -> str:
    """The dtype in which arithmetic on `dtype` is done."""
    return "float32" if dtype in HALVES else dtype
