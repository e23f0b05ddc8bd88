"""ONNX's sequences and optionals. A graph has only tensors, so these are made of tensors while a model is read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import TypeAlias

import numpy as np

from kernelyard.backends.base.errors import InputError
from kernelyard.backends.ir.sizes import Size, is_late, product
from kernelyard.lazy import NamedTuple, dataclass
from kernelyard.orchestrator.frontends.onnx.tracing.writer import ModelWriter
from kernelyard.orchestrator.ops.expression import Value

Common: TypeAlias = tuple[Size | None, ...] | None
"""The sizes that all of a sequence's items have, with None where they may differ. None if there is never an item."""


@dataclass(frozen=True, eq=False)
class Items:
    """A sequence whose length is known."""

    dtype: str
    items: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Packed:
    """Any other sequence: its items' elements in one vector, and a row for each item of its size and then its shape."""

    dtype: str
    elements: Value
    table: Value
    common: Common


@dataclass(frozen=True, eq=False)
class Optional:
    """`present` is a truth."""

    content: Value | Items | Packed | None
    present: Size


Held: TypeAlias = Value | Items | Packed | Optional
"""What a name in a model can stand for."""


class Form(NamedTuple):
    """How something is passed through a branch or a loop, as tensors. `kind` is its class."""

    kind: type[Held]
    dtype: str = ""
    parts: tuple[Form, ...] = ()
    common: Common = None


class RanksDifferError(InputError):
    """No form serves both of two tensors."""


def shared(a: Common, b: Common) -> Common:
    if a is None or b is None:
        return b if a is None else a
    if len(a) != len(b):
        raise RanksDifferError(f"it may have {len(a)} axes or {len(b)}, and that cannot depend on data")
    return tuple(x if x == y else None for x, y in zip(a, b, strict=True))


def common_of(x: Value) -> Common:
    """A late size may have another value by the time that an item is used."""
    return tuple(None if is_late(size) else size for size in x.shape)


def form_of(it: Held) -> Form:
    if isinstance(it, Optional):
        return Form(Optional, parts=() if it.content is None else (form_of(it.content),))
    if isinstance(it, Items):
        return Form(Items, it.dtype, tuple(map(form_of, it.items)))
    return Form(type(it), it.dtype, common=it.common if isinstance(it, Packed) else common_of(it))


def merged(a: Form, b: Form) -> Form:
    """The form that serves both. As in ONNX, what is there can stand for an optional that holds it."""
    if Optional in (a.kind, b.kind):
        parts = [part for it in (a, b) for part in (it.parts if it.kind is Optional else (it,))]
        return Form(Optional, parts=(reduce(merged, parts),) if parts else ())
    if a.dtype != b.dtype or (a.kind is Value) != (b.kind is Value):
        raise InputError(f"it may be {_described(a)} or {_described(b)}")
    if a.kind is Value:
        return a._replace(common=shared(a.common, b.common))
    if a.kind is b.kind is Items and len(a.parts) == len(b.parts):
        return a._replace(parts=tuple(map(merged, a.parts, b.parts)))
    return Form(Packed, a.dtype, common=reduce(shared, [it.common for it in (a, b, *a.parts, *b.parts)]))


def _described(form: Form) -> str:
    return f"a {'tensor' if form.kind is Value else 'sequence'} of {form.dtype}"


def table_row(g: ModelWriter, x: Value) -> Value:
    row: Value = g.reshape(g.vector([product(x.shape), *x.shape]), [1, 1 + len(x.shape)])
    return row


def packed(g: ModelWriter, it: Items | Packed, common: Common = None) -> Packed:
    """The sequence, made ready to hold items of these sizes too."""
    if isinstance(it, Packed) and it.common is not None:
        return replace(it, common=shared(it.common, common))
    items = it.items if isinstance(it, Items) else ()
    common = reduce(shared, map(common_of, items), common)
    none = g.expand(g.constant(0, it.dtype), [0]), g.constant(np.zeros((0, 1 + len(common or ())), "int64"))
    if not items:
        return Packed(it.dtype, none[0], none[1], common)
    elements = g.joined([g.reshape(x, [product(x.shape)]) for x in items])
    return Packed(it.dtype, elements, g.joined([table_row(g, x) for x in items]), common)


def flattened(g: ModelWriter, it: Held | None, form: Form) -> list[Value]:
    """None is what an empty optional holds."""
    if form.kind is Optional:
        content, present = (it.content, it.present) if isinstance(it, Optional) else (it, 1)
        return [g.number(present, "int64"), *(x for part in form.parts for x in flattened(g, content, part))]
    if form.kind is Value:
        return [it if isinstance(it, Value) else g.expand(g.constant(0, form.dtype), [0] * len(form.common or ()))]
    if form.kind is Items:
        items: Sequence[Value | None] = it.items if isinstance(it, Items) else [None] * len(form.parts)
        return [x for item, part in zip(items, form.parts, strict=True) for x in flattened(g, item, part)]
    whole = packed(g, it if isinstance(it, Items | Packed) else Items(form.dtype, ()), form.common)
    return [whole.elements, whole.table]


def rebuilt(g: ModelWriter, tensors: Iterator[Value], form: Form) -> Held:
    """Takes as many tensors as `flattened` gave."""
    if form.kind is Optional:
        [present] = g.sizes(next(tensors))
        content = rebuilt(g, tensors, form.parts[0]) if form.parts else None
        assert not isinstance(content, Optional)
        return Optional(content, present if form.parts else 0)
    if form.kind is Items:
        return Items(form.dtype, tuple(next(tensors) for _ in form.parts))
    return next(tensors) if form.kind is Value else Packed(form.dtype, next(tensors), next(tensors), form.common)
