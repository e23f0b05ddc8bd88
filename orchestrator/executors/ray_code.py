"""Runs the driver's kernelyard on a Ray worker that has another or none.

This module is sent by value, so it imports nothing of ours.
"""

import hashlib
import os
import pkgutil
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import ray

# A digest of the package's files, and Ray's reference to them. In a tuple, Ray fetches that only if it is asked to.
Code = tuple[str, Any]

# What every task needs: each module, its distribution, and the least version.
REQUIRED = (("numpy", "numpy", "2.0"), ("ml_dtypes", "ml-dtypes", "0.5"), ("xxhash", "xxhash", "3.4"))
_PACKAGE = "kernelyard"
# These differ from one installation to the next. The driver takes prebuilt libraries itself.
_LOCAL = ("__pycache__", "prebuilt")
_UNUSED_SECONDS = 7 * 86400


def publish() -> Code:
    """Offers this process's kernelyard to the cluster, for as long as the result is kept."""
    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # type: ignore[no-untyped-call]
    files = _installed()
    return _digest(files), ray.put(files)


def kernelyard_task(code: Code, payload: bytes) -> Iterator[tuple[str, str, bytes | str]]:
    """Tells where a pickled task has started, and then how it ended."""
    node = ray.get_runtime_context().get_node_id()
    yield node, "started", ""
    try:
        _require_packages()
        with _importable(code):
            kind, body = import_module(f"{_PACKAGE}.orchestrator.executors.worker").perform(payload)
    except Exception as error:
        kind, body = "unfit", str(error)
    yield node, kind, body


class Hosted:
    """An actor that holds an object of one of our classes, named as `module:Class`. Only plain values pass."""

    def __init__(self, code: Code, name: str, computes: bool) -> None:
        self._code, self._name, self._computes = code, name, computes
        self._object: Any = None

    def call(self, method: str, *arguments: object) -> Any:
        """Calls a method of the object."""
        with _importable(self._code):
            if self._object is None:
                if self._computes:
                    _require_packages()
                self._object = pkgutil.resolve_name(self._name)()
            return getattr(self._object, method)(*arguments)


def _require_packages() -> None:
    """Names all that is missing or too old, since mending a cluster's image is slow."""
    lacking = []
    for module, distribution, least in REQUIRED:
        try:
            imported = import_module(module)
        except ImportError:
            lacking.append(f"{distribution}>={least}")
            continue
        version = getattr(imported, "__version__", None) or imported.VERSION
        if _release(version) < _release(least):
            lacking.append(f"{distribution}>={least} (it has {version})")
    if lacking:
        raise ImportError(f"it lacks {', '.join(lacking)}; install that there, or name it in your runtime_env")


def _release(version: str) -> list[int]:
    return [int(number) for number in version.split(".")[:2]]


@contextmanager
def _importable(code: Code) -> Iterator[None]:
    """Within the block, `kernelyard` is the driver's. The user's own tasks on this worker keep the one they had."""
    # Each build sends this module anew, so what the process knows is kept elsewhere.
    copies: dict[str, dict[str, ModuleType] | None] = vars(sys).setdefault("_kernelyard_copies", {})
    if (digest := code[0]) not in copies:
        copies[digest] = None if _digest(_installed()) == digest else {}
    if (modules := copies[digest]) is None:
        yield
        return
    folder = _folder(digest)
    if not (modules and folder.exists()):
        _unpack(code, folder)
    folder.touch()
    theirs = _swap(modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        copies[digest] = _swap(theirs)


def _swap(modules: dict[str, ModuleType]) -> dict[str, ModuleType]:
    """Puts these in place of the package's imported modules, and returns those."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] == _PACKAGE]
    before = {name: sys.modules.pop(name) for name in names}
    sys.modules.update(modules)
    return before


def _folder(digest: str) -> Path:
    """Where a copy goes. It will be run, so no other user may be able to write there."""
    home = Path(tempfile.gettempdir(), f"kernelyard-code-of-{os.geteuid()}")
    home.mkdir(0o700, exist_ok=True)
    status = home.lstat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise OSError(f"others can write to {home}, where it would keep kernelyard; remove that, or set TMPDIR")
    return home / digest


def _unpack(code: Code, folder: Path) -> None:
    """Writes a copy unless it is whole. Other workers may be doing the same, or importing from it."""
    if _digest(_read(folder / _PACKAGE)) == code[0]:
        return
    files: Any = ray.get(code[1])
    for name, content in files.items():
        path = folder / _PACKAGE / name
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{secrets.token_hex(8)}")
        partial.write_bytes(content)
        partial.replace(path)
    folder.touch()
    for other in folder.parent.iterdir():
        with suppress(OSError):
            if other.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                shutil.rmtree(other)


def _installed() -> dict[str, bytes]:
    """The files of the package that this process would import."""
    spec = find_spec(_PACKAGE)
    return _read(Path(spec.origin).parent) if spec and spec.origin and spec.submodule_search_locations else {}


def _read(root: Path) -> dict[str, bytes]:
    files = {}
    for folder, folders, names in os.walk(root, followlinks=True):
        folders[:] = [name for name in folders if name not in _LOCAL and not name.startswith(".")]
        below = folder[len(str(root)) + 1 :]
        for name in names:
            if not name.startswith("."):
                files[f"{below}/{name}".lstrip("/")] = Path(folder, name).read_bytes()
    return files


def _digest(files: dict[str, bytes]) -> str:
    digest = hashlib.sha256()
    for name, content in sorted(files.items()):
        digest.update(b"%b\0%d\0%b" % (os.fsencode(name), len(content), content))
    return digest.hexdigest()[:32]
