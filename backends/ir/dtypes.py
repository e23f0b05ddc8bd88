"""The element types. A dtype is its NumPy name."""

import numpy as np

BOOL = frozenset({"bool"})
INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOATS = frozenset({"float16", "float32", "float64"})
COMPLEX = frozenset({"complex64"})
REALS = INTEGERS | FLOATS
DTYPES = BOOL | REALS | COMPLEX

ITEMSIZE = {name: np.dtype(name).itemsize for name in DTYPES}


def computed_in(dtype: str) -> str:
    """The dtype in which arithmetic on `dtype` is done."""
    return "float32" if dtype == "float16" else dtype
