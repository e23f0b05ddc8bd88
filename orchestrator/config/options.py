"""Options: from keywords or flags, then `KERNELYARD_*` variables, then a TOML file, then defaults."""

import os
from collections.abc import Callable
from dataclasses import field, fields
from pathlib import Path
from typing import Any, Literal, TypeAlias

from kernelyard.backends.base.cores import usable_cores
from kernelyard.backends.base.errors import InputError, UsageError
from kernelyard.backends.base.files import read_text
from kernelyard.cache.config import DiskConfig, SharedConfig
from kernelyard.lazy import dataclass

StrPath: TypeAlias = str | os.PathLike[str]

_PREFIX = "KERNELYARD_"
_NEVER_SHOWN = ("shared_secret", "shared_options")
_PATHS = ("cache_dir", "dump", "trace")


def as_path(given: object, expected: str = "a path") -> Path:
    """A caller's argument as a path that the system can be given."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or "\0" in text:
        raise UsageError(f"expected {expected}, not {given!r:.60}")
    return given if isinstance(given, Path) else Path(text)


def _default_cache_dir() -> Path:
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kernelyard").expanduser()
    except RuntimeError:
        raise UsageError(f"there is no home folder for the cache; give --cache-dir or set {_PREFIX}CACHE_DIR") from None


@dataclass(frozen=True)
class Options:
    """Every option. docs/configuration.md says what each does, and rules.py what it may be."""

    target: str = "cpu"
    generator: str | None = None
    cache_dir: Path = field(default_factory=_default_cache_dir)
    cache_size: int = 5 * 2**30
    cache_days: float | None = None
    read_only: bool = False
    fail_on_miss: bool = False
    retry_failures: bool = False
    toolchain: str | None = None
    shared: str | None = None
    shared_read_only: bool = False
    shared_secret: str | None = field(default=None, repr=False)
    shared_timeout: float = 10.0
    shared_options: dict[str, Any] = field(default_factory=dict, repr=False)
    executor: Literal["auto", "local", "ray"] = "auto"
    ray_address: str | None = None
    jobs: int = field(default_factory=usable_cores)
    threads: int = field(default_factory=usable_cores)
    timeout: float = 300.0
    compiler_memory: int = 8 * 2**30
    strict: bool = False
    cost_split: bool = False
    op_level: int = 2
    enable_ops: tuple[str, ...] = ()
    disable_ops: tuple[str, ...] = ()
    enable_ops_only: tuple[str, ...] = ()
    dump: Path | None = None
    devices: tuple[int, ...] = (1,)
    direct: bool = True
    trace: Path | None = None

    @property
    def max_age(self) -> float | None:
        """`cache_days` in seconds."""
        return None if self.cache_days is None else self.cache_days * 86400

    @property
    def disk(self) -> DiskConfig:
        """The disk tier."""
        return DiskConfig(self.cache_dir, self.cache_size, self.max_age, self.read_only)

    @property
    def secret(self) -> bytes | None:
        """`shared_secret` as a signing key."""
        return os.fsencode(self.shared_secret) if self.shared_secret else None

    @property
    def sharing(self) -> SharedConfig | None:
        """The shared tier, if there is one."""
        if not self.shared:
            return None
        return SharedConfig(self.shared, self.shared_read_only, self.secret, self.shared_timeout, self.shared_options)


OPTIONS: dict[str, Any] = {it.name: it.type for it in fields(Options)}
"""The annotation of each."""

# The usual values, which need neither conversion nor pydantic.
_AS_GIVEN: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys([name for name, kind in OPTIONS.items() if kind is bool], lambda it: type(it) is bool),
    **dict.fromkeys(("target", "generator", "toolchain", "shared", "ray_address"), lambda it: type(it) is str),
    **dict.fromkeys(("jobs", "threads"), lambda it: type(it) is int and it > 0),
    **dict.fromkeys(_PATHS, lambda it: isinstance(it, str | Path)),
    "executor": lambda it: type(it) is str and it in OPTIONS["executor"].__args__,
}


def load_options(config: StrPath | None = None, **given: Any) -> Options:
    """The options in force. A keyword that is None counts as not given."""
    config = config or os.environ.get(f"{_PREFIX}CONFIG")
    settings = _read(as_path(config, "the path of a configuration")) if config else {}
    variables = {name: f"{_PREFIX}{name.upper()}" for name in OPTIONS}
    layers = [
        *((name, value, f"{name} in {config}") for name, value in settings.items()),
        ("ray_address", _ray_address(), "RAY_ADDRESS"),
        *((name, os.environ.get(variable) or None, variable) for name, variable in variables.items()),
        *((name, value, f"the option {name}") for name, value in given.items()),
    ]
    chosen = {name: (value, source) for name, value, source in layers if value is not None}
    return Options(**{name: _accepted(name, value, source) for name, (value, source) in chosen.items()})


def converted(name: str, value: object) -> Any:
    """A value as its option holds it. Raises `ValueError` with the reason if it cannot be."""
    from kernelyard.orchestrator.config.rules import validated

    return validated(name, OPTIONS[name], value)


def _ray_address() -> str | None:
    """`RAY_ADDRESS`, unless it is the URL of a dashboard, which is meant for Ray's Jobs client."""
    address = os.environ.get("RAY_ADDRESS", "").strip()
    return None if not address or address.lower().startswith(("http://", "https://")) else address


def _accepted(name: str, value: Any, source: str) -> Any:
    if name not in OPTIONS:
        raise UsageError(f"{source} does not exist; the options are: {', '.join(OPTIONS)}")
    if not (name in _AS_GIVEN and _AS_GIVEN[name](value)):
        try:
            value = converted(name, value)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{source} cannot be {'that' if name in _NEVER_SHOWN else repr(value)}: {error}") from None
    if name not in _PATHS:
        return value
    # Path.expanduser raises for an unknown user.
    return Path(os.path.expanduser(as_path(value, f"a path for {source}")))  # noqa: PTH111


def _read(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        settings = tomllib.loads(read_text(path))
    except (InputError, ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a configuration that can be used: {error}") from None
    for name in (*_PATHS, "shared"):
        if isinstance(folder := settings.get(name), str) and folder[:1] not in ("", "~") and "://" not in folder:
            settings[name] = path.parent / folder
    return settings
