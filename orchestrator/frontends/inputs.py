"""What a build is given, before any front end reads it. It imports no reader, since a warm build needs none."""

import os
import stat
from collections.abc import Iterator
from dataclasses import field
from operator import attrgetter
from pathlib import Path

from kernelyard.backends.base.files import read_if_plain
from kernelyard.lazy import dataclass

BUNDLE_MAGIC = b"\x89KYB\r\n\x1a\n"
EMPTY_FOLDER = "the folder holds no description (.info), graph (.json) or model (.onnx, .pt2)"

_SUFFIXES = (".info", ".json", ".onnx", ".pt2")


@dataclass(frozen=True, eq=False)
class Input:
    """A file's path, a `Graph` or a `Source`."""

    given: object
    data: bytes | None = field(default=None, repr=False)
    """A plain file's bytes, read once, so that what is hashed is what is built. A model's are in its snapshot.
    For a `Source`, its digest."""
    optional: bool = False
    """Whether it is a JSON file in a folder, which may be no input at all."""


def inputs_of(given: object) -> list[Input]:
    """The one input that is given, or a folder's files, sorted by path."""
    if not isinstance(given, Path):
        return [Input(given, getattr(given, "digest", None))]
    file = _file(given, optional=False)
    if file.data is None and os.path.isdir(given):  # noqa: PTH112 (unlike Path.is_dir, this does not raise)
        return [_file(path, optional=path.suffix.lower() == ".json") for path in _candidates(given)]
    return [file]


def is_model(path: Path) -> bool:
    """Whether it is an ONNX model or an exported program, whose constants stay in its files."""
    return path.suffix.lower() in (".onnx", ".pt2")


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def is_bundle(path: Path) -> bool:
    """Whether a file is meant to be one, by its name or its first bytes."""
    if path.suffix.lower() == ".kyb":
        return True
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # noqa: PTH113 (this does not raise)
        return False
    with path.open("rb") as file:
        return file.read(len(BUNDLE_MAGIC)) == BUNDLE_MAGIC


def _file(path: Path, optional: bool) -> Input:
    return Input(path, None if is_model(path) else read_if_plain(path), optional)


def _candidates(folder: Path) -> Iterator[Path]:
    """Without what is hidden. What cannot be listed or examined is kept, so that it is reported."""
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=attrgetter("name"))
    except OSError:
        yield folder
        return
    for entry in entries:
        if entry.name.startswith("."):
            continue
        try:
            is_folder, is_pipe = entry.is_dir(), not entry.is_file() and stat.S_ISFIFO(entry.stat().st_mode)
        except OSError:
            is_folder = is_pipe = False
        if is_folder and not entry.is_symlink():
            yield from _candidates(folder / entry.name)
        elif not (is_folder or is_pipe) and _is_wanted(entry.name):
            yield folder / entry.name


def _is_wanted(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES) and not name.endswith("_split.json")
