"""Options: from keywords or flags, then `KERNELYARD_*` variables, then a TOML file, then defaults."""

import os
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ByteSize, ConfigDict, Field, PositiveInt, ValidationError, field_validator

from kernelyard.backends.cores import usable_cores
from kernelyard.backends.errors import InputError, UsageError
from kernelyard.orchestrator.importers.documents import read_text

_PREFIX = "KERNELYARD_"


def _default_cache_dir() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "kernelyard").expanduser()


class Options(BaseModel):
    """Every option. docs/configuration.md says what each does."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    target: str = "cpu"
    generator: str | None = None
    cache_dir: Path = Field(default_factory=_default_cache_dir)
    cache_size: ByteSize = ByteSize(5 * 2**30)
    executor: Literal["auto", "local", "ray"] = "auto"
    ray_address: str | None = None
    jobs: PositiveInt = Field(default_factory=usable_cores)
    threads: PositiveInt = Field(default_factory=usable_cores)
    timeout: Annotated[float, Field(gt=0, le=10**6)] = 300.0
    compiler_memory: Annotated[ByteSize, Field(ge=2**27)] = ByteSize(8 * 2**30)
    strict: bool = False

    @field_validator("cache_dir")
    @classmethod
    def _in_home(cls, path: Path) -> Path:
        return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)


def load_options(config: str | os.PathLike[str] | None = None, **given: Any) -> Options:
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
        value, source = chosen[str(problem["loc"][0])]
        if problem["type"] == "extra_forbidden":
            raise UsageError(f"{source} does not exist; the options are: {', '.join(Options.model_fields)}") from None
        raise UsageError(f"{source} cannot be {value!r}: {problem['msg'].lower()}") from None


def _read(path: Path) -> dict[str, Any]:
    try:
        settings = tomllib.loads(read_text(path))
    except (InputError, tomllib.TOMLDecodeError) as error:
        raise UsageError(f"{path} is not a configuration that can be used: {error}") from None
    if isinstance(folder := settings.get("cache_dir"), str) and not folder.startswith("~"):
        settings["cache_dir"] = path.parent / folder
    return settings
