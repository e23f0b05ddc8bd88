"""Lazy definitions must behave as the standard ones do."""

import copy
import dataclasses
import inspect
import pickle
import re
from dataclasses import FrozenInstanceError, asdict, field, replace

import pytest

from kernelyard import lazy
from kernelyard.backends.ir.graph import Tensor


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


def test_a_pattern_is_compiled_with_its_flags():
    assert lazy.pattern("^b", re.MULTILINE).findall("a\nb") == ["b"]
