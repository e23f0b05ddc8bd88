"""Lazy definitions must behave as the standard ones do."""

import copy
import dataclasses
import inspect
import pickle
import re
import subprocess
import sys
import typing
from dataclasses import FrozenInstanceError, asdict, field, replace

import pytest

from kernelyard import lazy
from kernelyard.backends.ir.graph import Tensor
from kernelyard.backends.plan.frame import ArrayType


def classes(dataclass):
    @dataclass(frozen=True)
    class Point:
        x: int
        tags: tuple = field(default_factory=tuple)
        note: str = field(default="", compare=False, repr=False)
        scale: int = field(default=1, kw_only=True)
        double: int = field(init=False)

        def __post_init__(self):
            object.__setattr__(self, "double", 2 * self.x)

    @dataclass(frozen=True, kw_only=True)
    class Named(Point):
        name: str

    @dataclass
    class Open:
        items: list = field(default_factory=list)

    return Point, Named, Open


@pytest.mark.parametrize("dataclass", [dataclasses.dataclass, lazy.dataclass])
def test_a_lazy_dataclass_is_like_a_standard_one(dataclass):
    Point, Named, Open = classes(dataclass)
    assert asdict(Named(1, name="a")) == {"x": 1, "tags": (), "note": "", "scale": 1, "double": 2, "name": "a"}
    assert repr(Point(1, (2,), "n", scale=3)).endswith("Point(x=1, tags=(2,), scale=3, double=2)")
    assert len({Point(1), Point(1, note="other"), Point(2), replace(Point(1), x=2), Named(1, name="")}) == 3
    assert Point(1) != (1, (), 1, 2) and Point.__match_args__ == ("x", "tags", "note")
    assert Open() == Open([]) and Open().items is not Open().items
    for wrong in (Point, lambda: Point(1, (), "", 2), lambda: Named(1), lambda: Point(1, y=2), lambda: hash(Open())):
        with pytest.raises(TypeError):
            wrong()
    for change in (lambda it: setattr(it, "x", 2), lambda it: delattr(it, "x")):
        with pytest.raises(FrozenInstanceError):
            change(Point(1))


def test_a_lazy_dataclass_has_its_signature_before_its_first_call():
    for standard, ours in zip(classes(dataclasses.dataclass), classes(lazy.dataclass), strict=True):
        assert str(inspect.signature(ours)) == str(inspect.signature(standard))


def test_a_standard_dataclass_may_extend_a_lazy_one():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Tagged(classes(lazy.dataclass)[0]):
        tag: str

    assert replace(Tagged(2, tag="a"), x=3).double == 6


def test_a_frozen_class_with_slots_is_copied_and_pickled():
    it = Tensor("x", "int8", (2, 3))
    for other in (copy.copy(it), copy.deepcopy(it), pickle.loads(pickle.dumps(it))):
        assert (other.name, other.size) == ("x", 6) and other != it


@pytest.mark.parametrize("base", [typing.NamedTuple, lazy.NamedTuple])
def test_a_lazy_named_tuple_is_like_a_standard_one(base):
    class Span(base):
        """Some places."""

        start: int
        count: int = 1

        @property
        def end(self):
            return self.start + self.count

    class Marked(Span):
        pass

    assert (type(Marked(2)), Marked(2).end, Span(count=4, start=1).end) == (Marked, 3, 5)
    assert (Span._fields, Span._field_defaults, Span.__doc__) == (("start", "count"), {"count": 1}, "Some places.")
    assert str(inspect.signature(Span)) == "(start: int, count: int = 1)"
    assert repr(Span(1)._replace(count="a")) == "Span(start=1, count='a')"
    assert Span._make([1, 2])._asdict() == {"start": 1, "count": 2}
    assert {Span(1), (1, 1), copy.deepcopy(Span(1))} == {(1, 1)}
    match Span(5, 6):
        case Span(start, count):
            assert (start, count) == (5, 6)
    for wrong in (Span, lambda: Span(1, 2, 3), lambda: Span._make([1]), lambda: Span(1)._replace(end=2)):
        with pytest.raises((TypeError, ValueError)):
            wrong()
    for name in ("start", "other"):
        with pytest.raises(AttributeError):
            setattr(Span(1), name, 2)


def test_a_named_tuple_is_unpickled_by_a_process_that_has_made_none():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer))"
    shown = subprocess.check_output([sys.executable, "-c", code], input=pickle.dumps(ArrayType("int8", (2,))))
    assert shown == b"ArrayType(dtype='int8', shape=(2,))\n"


def test_a_pattern_is_compiled_with_its_flags():
    assert lazy.pattern("^b", re.MULTILINE).findall("a\nb") == ["b"]
