"""Definitions that cost next to nothing until they are used. Most of a warm start is the time to import our modules.

The standard `dataclass` compiles six methods for each class as it is defined, and `NamedTuple` one and every
annotation. `re.compile` is as slow.
"""

import dataclasses
import re
from collections import namedtuple
from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, fields
from functools import cache, partial
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar

__all__ = ["NamedTuple", "dataclass", "pattern", "resolve_name"]

_MOST_FIELDS = 24


def _dataclass(cls: Any = None, /, *, frozen: bool = False, eq: bool = True, **layout: bool) -> Any:
    """The standard one, but that only `__init__` is compiled, when it is first used."""
    if cls is None:
        return partial(_dataclass, frozen=frozen, eq=eq, **layout)
    # Freezing compiles two methods, and the standard one would insist on it if it saw a frozen base.
    bases = [it.__dataclass_params__ for it in cls.__mro__ if frozen and hasattr(it, "__dataclass_params__")]
    for it in bases:
        it.frozen = False
    cls = dataclasses.dataclass(cls, init=False, repr=False, eq=False, **layout)
    for it in (*bases, cls.__dataclass_params__):
        it.frozen = frozen
    methods: dict[str, Any] = {"__init__": _Init(cls, frozen), "__repr__": _repr}
    if eq:
        key = attrgetter("__class__", *[it.name for it in fields(cls) if it.compare])
        methods["__eq__"] = lambda self, other: key(self) == key(other) if type(self) is type(other) else NotImplemented
        methods["__hash__"] = (lambda self: hash(key(self))) if frozen else None
    if frozen:
        methods |= {"__setattr__": _refuse, "__delattr__": _refuse}
        methods |= {"__setstate__": _set_slots} if layout.get("slots") else {}
    for name in methods.keys() - vars(cls).keys():
        setattr(cls, name, methods[name])
    return cls


class _Init:
    """Puts the real `__init__` in its place, for a call or for `inspect.signature`."""

    def __init__(self, cls: Any, frozen: bool) -> None:
        self._cls, self._frozen = cls, frozen

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        self._cls.__init__ = init = _compiled_init(self._cls, self._frozen)
        return init.__get__(instance, owner)


class _Factory:
    def __repr__(self) -> str:
        return "<factory>"


_FACTORY = _Factory()


def _compiled_init(cls: Any, frozen: bool) -> Callable[..., None]:
    scope: dict[str, Any] = {"_set": object.__setattr__, "_FACTORY": _FACTORY}
    positional, named, lines = list[str](), list[str](), list[str]()
    for it in fields(cls):
        name, made = it.name, it.default_factory is not MISSING
        scope[f"_{name}_"] = it.default_factory if made else it.default
        default = "=_FACTORY" if made else "" if it.default is MISSING else f"=_{name}_"
        value = f"_{name}_() if {name} is _FACTORY else {name}" if made else name
        if it.init:
            (named if it.kw_only else positional).append(name + default)
        elif default:
            value = f"_{name}_" + "()" * made
        else:
            continue
        lines.append(f"_set(self, {name!r}, {value})" if frozen else f"self.{name} = {value}")
    lines.append("self.__post_init__()" if hasattr(cls, "__post_init__") else "pass")
    parameters = ", ".join(["self", *positional, *["*"] * bool(named), *named])
    exec(f"def __init__({parameters}): {'; '.join(lines)}", scope)
    init: Callable[..., None] = scope["__init__"]
    init.__module__, init.__qualname__ = cls.__module__, f"{cls.__qualname__}.__init__"
    init.__annotations__ = {it.name: it.type for it in fields(cls) if it.init} | {"return": None}
    return init


def _repr(self: Any) -> str:
    shown = ", ".join(f"{it.name}={getattr(self, it.name)!r}" for it in fields(self) if it.repr)
    return f"{type(self).__qualname__}({shown})"


def _refuse(self: object, name: str, value: object = None) -> None:
    raise FrozenInstanceError(f"cannot change field {name!r}")


def _set_slots(self: object, state: tuple[None, dict[str, object]]) -> None:
    for name, value in state[1].items():
        object.__setattr__(self, name, value)


class _NamedTupleType(type):
    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
        if not bases:
            return super().__new__(cls, name, bases, namespace)
        made = type(name, (_Tuple,), {**namespace, "__slots__": ()})
        names = tuple(made.__annotations__)
        members: dict[str, object] = {it: _getters()[place] for place, it in enumerate(names)}
        defaults = {it: namespace[it] for it in names if it in namespace}
        members |= {"_fields": names, "__match_args__": names, "_field_defaults": defaults}
        for member in members.items():
            setattr(made, *member)
        return made


class _NamedTuple(metaclass=_NamedTupleType):
    """The standard one, but that its constructor is compiled when it is first used."""


@cache
def _getters() -> list[object]:
    """By place. They read any tuple, and Python has no other way to make one as quick."""
    names = [f"field{place}" for place in range(_MOST_FIELDS)]
    return list(attrgetter(*names)(namedtuple("template", names)))


class _New:
    """Puts the real `__new__` in its place."""

    def __get__(self, instance: object, owner: Any) -> Any:
        cls = next(it for it in owner.__mro__ if "_fields" in vars(it))
        names, defaults = cls._fields, cls._field_defaults
        parameters = [f"{it}=_defaults[{it!r}]" if it in defaults else it for it in names]
        scope: dict[str, Any] = {"_new": tuple.__new__, "_defaults": defaults}
        values = ", ".join([*names, ""])
        exec(f"def __new__(_cls, {', '.join(parameters)}): return _new(_cls, ({values}))", scope)
        new = scope["__new__"]
        new.__qualname__, new.__annotations__ = f"{cls.__qualname__}.__new__", cls.__annotations__
        cls.__new__ = staticmethod(new)
        return new


class _Tuple(tuple[Any, ...]):
    __slots__ = ()
    __new__: Any = _New()
    _fields: ClassVar[tuple[str, ...]]

    @classmethod
    def _make(cls, values: Any) -> Any:
        made = tuple.__new__(cls, values)
        if len(made) != len(cls._fields):
            raise TypeError(f"{cls.__name__} takes {len(cls._fields)} values, not {len(made)}")
        return made

    def _replace(self, /, **changes: Any) -> Any:
        made = tuple.__new__(type(self), map(changes.pop, self._fields, self))
        if changes:
            raise ValueError(f"{type(self).__name__} has no field {min(changes)!r}")
        return made

    __replace__ = _replace

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map('{}={!r}'.format, self._fields, self))})"

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)


class _Pattern:
    """A regular expression that is compiled at its first use."""

    def __init__(self, *arguments: Any) -> None:
        self._arguments = arguments

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(re.compile(*self._arguments), name))


def resolve_name(reference: str) -> Any:
    """What `MODULE` or `MODULE:NAME` refers to. `pkgutil`'s own compiles a regular expression to find out."""
    module, _, name = reference.partition(":")
    return attrgetter(name)(import_module(module)) if name else import_module(module)


if TYPE_CHECKING:
    from dataclasses import dataclass
    from re import compile as pattern
    from typing import NamedTuple
else:
    NamedTuple, dataclass, pattern = _NamedTuple, _dataclass, _Pattern
