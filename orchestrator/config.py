"""Options: from keywords or flags, then `KERNELYARD_*` variables, then a TOML file, then defaults."""

import json
import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ByteSize, ConfigDict, Field, PositiveInt, SecretStr, ValidationError, field_validator

from kernelyard.backends.cores import usable_cores
from kernelyard.backends.errors import InputError, UsageError
from kernelyard.cache import Sharing
from kernelyard.orchestrator.importers.documents import read_text

StrPath: TypeAlias = str | os.PathLike[str]

_PREFIX = "KERNELYARD_"
_NEVER_SHOWN = ("shared_secret", "shared_options")


def _default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kernelyard").expanduser()


class Options(BaseModel):
    """Every option. docs/configuration.md says what each does."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    target: str = "cpu"
    generator: str | None = None
    cache_dir: Path = Field(default_factory=_default_cache_dir)
    cache_size: ByteSize = ByteSize(5 * 2**30)
    cache_days: Annotated[float, Field(ge=0, le=10**6)] | None = None
    read_only: bool = False
    fail_on_miss: bool = False
    retry_failures: bool = False
    toolchain: str | None = None
    shared: str | None = None
    shared_read_only: bool = False
    shared_secret: Annotated[SecretStr, Field(min_length=16)] | None = None
    shared_timeout: Annotated[float, Field(gt=0, le=10**6)] = 10.0
    shared_options: dict[str, Any] = Field(default_factory=dict, repr=False)
    executor: Literal["auto", "local", "ray"] = "auto"
    ray_address: str | None = None
    jobs: PositiveInt = Field(default_factory=usable_cores)
    threads: PositiveInt = Field(default_factory=usable_cores)
    timeout: Annotated[float, Field(gt=0, le=10**6)] = 300.0
    compiler_memory: Annotated[ByteSize, Field(ge=2**27)] = ByteSize(8 * 2**30)
    strict: bool = False
    cost_split: bool = False
    op_level: Annotated[int, Field(ge=0)] = 2
    enable_ops: tuple[str, ...] = ()
    disable_ops: tuple[str, ...] = ()
    enable_ops_only: tuple[str, ...] = ()
    dump: Path | None = None
    devices: Annotated[tuple[Annotated[int, Field(gt=0, le=10**6)], ...], Field(min_length=1, max_length=64)] = (1,)
    specialise: bool = False
    direct: bool = True
    trace: Path | None = None

    @field_validator("cache_dir", "dump", "trace")
    @classmethod
    def _in_home(cls, path: Path) -> Path:
        return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)

    @field_validator("enable_ops", "disable_ops", "enable_ops_only", mode="before")
    @classmethod
    def _from_commas(cls, names: object) -> object:
        return names.replace(",", " ").split() if isinstance(names, str) else names

    @field_validator("devices", mode="before")
    @classmethod
    def _as_shares(cls, stated: object) -> object:
        words = stated.replace(",", " ").split() if isinstance(stated, str) else stated
        count = int(words[0]) if isinstance(words, list) and len(words) == 1 and str(words[0]).isdecimal() else words
        return (1,) * min(count, 65) if type(count) is int else words

    @field_validator("shared", mode="before")
    @classmethod
    def _as_text(cls, url: object) -> object:
        return os.fspath(url) if isinstance(url, os.PathLike) else url

    @field_validator("shared_options", mode="before")
    @classmethod
    def _from_json(cls, table: object) -> object:
        return json.loads(table) if isinstance(table, str) else table

    @property
    def max_age(self) -> float | None:
        """`cache_days` in seconds."""
        return None if self.cache_days is None else self.cache_days * 86400

    @property
    def secret(self) -> bytes | None:
        """`shared_secret` as a signing key."""
        return os.fsencode(self.shared_secret.get_secret_value()) if self.shared_secret else None

    @property
    def sharing(self) -> Sharing | None:
        """The shared tier, if there is one."""
        if not self.shared:
            return None
        return Sharing(self.shared, self.shared_read_only, self.secret, self.shared_timeout, self.shared_options)


def load_options(config: StrPath | None = None, **given: Any) -> Options:
    """The options in force. A keyword that is None counts as not given."""
    config = config or os.environ.get(f"{_PREFIX}CONFIG")
    variables = {name: f"{_PREFIX}{name.upper()}" for name in Options.model_fields}
    layers = [
        *([(name, value, f"{name} in {config}") for name, value in _read(Path(config)).items()] if config else []),
        ("ray_address", os.environ.get("RAY_ADDRESS") or None, "RAY_ADDRESS"),
        *((name, os.environ.get(variable) or None, variable) for name, variable in variables.items()),
        *((name, value, f"the option {name}") for name, value in given.items()),
    ]
    chosen = {name: (value, source) for name, value, source in layers if value is not None}
    try:
        return Options.model_validate({name: value for name, (value, _) in chosen.items()})
    except ValidationError as error:
        problem = error.errors()[0]
        value, source = chosen[name := str(problem["loc"][0])]
        if problem["type"] == "extra_forbidden":
            raise UsageError(f"{source} does not exist; the options are: {', '.join(Options.model_fields)}") from None
        shown = "that" if name in _NEVER_SHOWN else repr(value)
        raise UsageError(f"{source} cannot be {shown}: {problem['msg'].lower()}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(read_text(path))
    except (InputError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"{path} is not a configuration that can be used: {error}") from None
    for name in ("cache_dir", "shared", "dump", "trace"):
        if isinstance(folder := settings.get(name), str) and folder[:1] not in ("", "~") and "://" not in folder:
            settings[name] = path.parent / folder
    return settings
