"""Checks a value from an input against a type."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from functools import cache, partial
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import numpy as np

from kernelyard.backends.base.errors import InputError

if TYPE_CHECKING:
    from pydantic import TypeAdapter

T = TypeVar("T")
Converter = Callable[[Any], Any]
"""Gives what pydantic would for a value that plainly has some type, and `UNUSUAL` for any other."""
UNUSUAL = object()

_TESTS: dict[str, Callable[[Any, Any], Any]] = {
    "gt": operator.gt,
    "ge": operator.ge,
    "le": operator.le,
    "min_length": lambda value, least: len(value) >= least,
    "max_length": lambda value, most: len(value) <= most,
    "pattern": lambda value, pattern: re.fullmatch(pattern, value),
}
_WHOLE = (int, np.int64)
_SCALARS: dict[Any, Converter] = {
    Any: lambda value: value,
    NoneType: lambda value: value if value is None else UNUSUAL,
    str: lambda value: value if type(value) is str else UNUSUAL,
    bool: lambda value: bool(value) if type(value) in (bool, int) and value in (0, 1) else UNUSUAL,
    int: lambda value: int(value) if type(value) in _WHOLE else UNUSUAL,
    float: lambda it: float(it) if isinstance(it, float) or (type(it) in _WHOLE and abs(it) < 2**53) else UNUSUAL,
}


class Where:
    """Limits an annotated type, as pydantic's `Field` does with the same keywords."""

    def __init__(self, **limits: Any) -> None:
        self._limits = limits

    def holds(self, value: Any) -> bool:
        return all(_TESTS[name](value, limit) for name, limit in self._limits.items())

    def __get_pydantic_core_schema__(self, kind: Any, handler: Callable[[Any], dict[str, Any]]) -> dict[str, Any]:
        return handler(kind) | self._limits


PositiveInt = Annotated[int, Where(gt=0)]
NonNegativeInt = Annotated[int, Where(ge=0)]


def checked(kind: Any, value: Any, what: str) -> Any:
    """A value in this type. Importing pydantic is much of a small build, so only an unusual value goes there."""
    convert = _converter(kind)
    if convert and (result := convert(value)) is not UNUSUAL:
        return result
    return validated(_adapter(kind), value, what)


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


@cache
def _converter(kind: Any) -> Converter | None:
    """None for a type that only pydantic knows."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is None:
        return _SCALARS.get(kind)
    if origin is Literal:
        allowed = [(type(it), it) for it in arguments]
        return lambda value: value if type(value) in (str, int) and (type(value), value) in allowed else UNUSUAL
    if origin is Annotated:
        inner, limits = _converter(arguments[0]), [it for it in arguments[1:] if not isinstance(it, str)]
        return partial(_limited, inner, limits) if inner and all(isinstance(it, Where) for it in limits) else None
    parts = [part for it in arguments if it is not ... and (part := _converter(it))]
    if not parts or len(parts) + (... in arguments) < len(arguments):
        return None
    if origin in (Union, UnionType):
        return partial(_one_of, parts)
    return partial(_listed, origin, parts, origin is list or ... in arguments) if origin in (tuple, list) else None


def _limited(convert: Converter, limits: list[Where], value: Any) -> Any:
    result = convert(value)
    return result if result is UNUSUAL or all(it.holds(result) for it in limits) else UNUSUAL


def _one_of(converters: list[Converter], value: Any) -> Any:
    results = [result for convert in converters if (result := convert(value)) is not UNUSUAL]
    return results[0] if len(results) == 1 else UNUSUAL


def _listed(kind: type, converters: list[Converter], repeats: bool, value: Any) -> Any:
    if type(value) not in (list, tuple) or not (repeats or len(value) == len(converters)):
        return UNUSUAL
    items = list(map(converters[0], value) if repeats else map(operator.call, converters, value))
    return UNUSUAL if id(UNUSUAL) in map(id, items) else kind(items)


def validated(adapter: TypeAdapter[T], value: Any, what: str = "") -> T:
    """A value in the adapter's type. The error says where the first problem is, and in which op."""
    from pydantic import ValidationError

    try:
        return adapter.validate_python(value)
    except ValidationError as error:
        problem = error.errors(include_url=False)[0]
        where, op = what, ""
        for step in problem["loc"]:
            inside = isinstance(value, list | dict) and step in (
                value if isinstance(value, dict) else range(len(value))
            )
            if inside or problem["type"] == "missing":
                named_op = where.endswith(("op_desc", "ops"))
                where += f"[{step}]" if isinstance(step, int) else f".{step}"
                value = value[step] if inside else None
                op = f" (op {value.get('op', value.get('name'))!s:.60})" if named_op and isinstance(value, dict) else op
        got = "" if problem["type"] in ("missing", "extra_forbidden") else f", not {problem['input']!r:.60}"
        raise InputError(f"{where.lstrip('.') or 'the document'}{op}: {problem['msg'].lower()}{got}") from None
