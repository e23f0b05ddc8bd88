"""Direct mode: from a file's bytes straight to its finished plan."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from kernelyard.backends.base import Outcome
from kernelyard.backends.errors import KernelyardError
from kernelyard.backends.generators import source_digest
from kernelyard.backends.ir.graph import Tensor
from kernelyard.backends.ir.meanings import Array
from kernelyard.cache import Entry, Key
from kernelyard.cache.division import Division
from kernelyard.orchestrator.build.account import Account, Finished
from kernelyard.orchestrator.build.contents import Bytes, Mark, contents, mapped_from, unchanged_since
from kernelyard.orchestrator.build.inputs import Listed
from kernelyard.orchestrator.build.setting import Setting
from kernelyard.orchestrator.config import OPTIONS, Options
from kernelyard.orchestrator.importers.documents import MAX_FILE_BYTES
from kernelyard.orchestrator.runtime import outline_json
from kernelyard.orchestrator.runtime.outline import Outline
from kernelyard.orchestrator.runtime.program import Origin, Program

# Every other option enters a plan's key, and so will any new one.
_INDIFFERENT = {
    *("cache_dir", "cache_size", "cache_days", "read_only", "fail_on_miss", "retry_failures", "toolchain"),
    *("shared", "shared_read_only", "shared_secret", "shared_timeout", "shared_options"),
    *("executor", "ray_address", "jobs", "threads", "timeout", "compiler_memory", "strict", "trace"),
}
_FRONT_END = ("*.py", "importers/**/*.py", "vocabulary/*.py", "passes/*.py", "build/*.py", "runtime/*.py")
_LARGEST_MODEL, _LARGEST_PLAN, _SHARE_OF_CACHE = 2**31, 2**28, 8
_LINE = 64


def applies(options: Options) -> bool:
    """A dump needs the passes to run, and nothing can vouch for what a user's expander does."""
    table = sys.modules.get("kernelyard.orchestrator.vocabulary.table")
    expanders = [getattr(word.rule, "_function", applies) for word in getattr(table, "VOCABULARY", {}).copy().values()]
    ours = all(str(getattr(it, "__module__", "")).startswith("kernelyard.") for it in expanders)
    return options.direct and not options.dump and ours


def _is_model(name: str) -> bool:
    """Only a model's constants stay in its files. A mapping holds a descriptor, so no other is kept."""
    return name.lower().endswith(".onnx")


class Direct:
    """The cached plans of one build's files. An entry is a line for the account, and then the outline."""

    def __init__(self, inputs: Mapping[int, Listed], setting: Setting, options: Options) -> None:
        self._setting, self._options, self._began = setting, options, time.time_ns()
        self._files: dict[int, tuple[Path, Mark, Key]] = {}
        self._models: dict[int, Bytes] = {}
        paths = {number: it.given for number, it in inputs.items() if isinstance(it.given, Path)}
        context = self._context() if paths else ""
        for number, path in paths.items():
            name = path.name
            if found := contents(path, _LARGEST_MODEL if (model := _is_model(name)) else MAX_FILE_BYTES):
                # The name decides the format, and is given to nodes that have none.
                digest = xxh3_128_hexdigest(os.fsencode(context + found.mark.digest + name))
                self._files[number] = path, found.mark, Key(f"plan_{digest}", ())
                if model:
                    self._models[number] = found.data

    def _context(self) -> str:
        source = source_digest("*.py", *(f"../orchestrator/{pattern}" for pattern in _FRONT_END))
        chosen = [(name, getattr(self._options, name)) for name in OPTIONS if name not in _INDIFFERENT]
        return xxh3_128_hexdigest(ascii((source, np.__version__, self._setting.memo.labels, chosen)).encode())

    def recall(self, outcomes: dict[str, Outcome]) -> dict[int, Finished]:
        """The plans that are cached. What is known of the kernels that they rest on is added to `outcomes`."""
        keys, found = [key for _, _, key in self._files.values()], {}
        entries = self._setting.local.get_many(keys) if keys else {}
        names: dict[str, None] = {}
        for number, (path, _, key) in self._files.items():
            own = self._models.pop(number, b"")
            if (entry := entries.get(key)) is None:
                continue
            try:
                *parts, divisions, companions = json.loads(entry.data[: entry.data.index(b"\n")].decode())
                account = Account._make([*parts, [Division(*row) for row in divisions]])
                files = _companions(path, companions)
                needed = dict.fromkeys([*account.libraries, *account.kernels, *[it.kernel for it in account.divisions]])
            except outline_json.MALFORMED:
                self._setting.local.discard([key])
                continue
            if files is not None:
                names |= needed
                outline = partial(_outline, path, entry, [entry.blob or b"", own, *files])
                origin = partial(_origin, path, self._options, self._setting.backend, outcomes)
                found[number] = Finished(path, account, partial(Program, path, outline, origin=origin))
        outcomes |= self._setting.memo.recall(names) if names else {}
        return found

    def remember(self, made: Mapping[int, tuple[Finished, Program]]) -> None:
        """Store the new plans that any build of the same bytes would come to."""
        entries = {}
        for number, (finished, program) in made.items():
            if number in self._files and finished.account.lasts:
                _, before, key = self._files[number]
                if entry := self._entry(finished, program, before):
                    entries[key] = entry
        self._setting.local.put_many(entries)
        # So they count as older than their kernels, which are dearer to make again.
        for key in entries:
            self._setting.local.outdate(key)

    def _entry(self, finished: Finished, program: Program, before: Mark) -> Entry | None:
        path = finished.path
        if not (after := contents(path, before.size)) or after.mark != before:
            return None
        companions = []
        # These were not known before they were read, so only their times can tell that they have held still.
        for companion in finished.companions:
            found = companion.is_relative_to(path.parent) and contents(companion)
            if not (found and unchanged_since(companion, self._began)):
                return None
            companions.append((str(companion.relative_to(path.parent)), found.mark.digest))
        constants = _Constants([path, *finished.companions] if _is_model(path.name) else [])
        documents = [*finished.account, companions], outline_json.write(program._outline, constants.place)
        data = "\n".join(json.dumps(it, separators=(",", ":")) for it in documents).encode()
        if len(data) + constants.size > min(_LARGEST_PLAN, self._options.cache_size // _SHARE_OF_CACHE):
            return None
        return Entry("plan", data, b"".join(constants.parts) or None)


class _Constants:
    """Places constants by source and offset. Source 0 is the plan's own bytes, and the others are the files."""

    def __init__(self, files: Sequence[Path]) -> None:
        self.parts: list[bytes | memoryview] = []
        self.size = 0
        self._files = files

    def place(self, tensor: Tensor, value: Array) -> tuple[int, int]:
        if (mapped := mapped_from(value)) and mapped[0] in (paths := list(map(os.path.realpath, self._files))):
            return 1 + paths.index(mapped[0]), mapped[1]
        offset, padding = self.size, -value.nbytes % _LINE
        self.parts += [value.reshape(-1).view(np.uint8).data, bytes(padding)]
        self.size += value.nbytes + padding
        return 0, offset


def _companions(path: Path, stated: Any) -> list[Bytes] | None:
    """Their bytes, if all are as they were."""
    files = []
    for name, digest in stated:
        found = contents(path.parent / name)
        if not found or found.mark.digest != digest:
            return None
        files.append(found.data)
    return files


def _outline(path: Path, entry: Entry, sources: Sequence[Bytes]) -> Outline:
    """An entry has passed its checksum, so reading this part can wait until the program is used."""
    try:
        document = json.loads(entry.data.partition(b"\n")[2])
        return outline_json.read(document, lambda at: np.frombuffer(sources[at[0]], np.uint8, offset=at[1]))
    except outline_json.MALFORMED as error:
        raise KernelyardError(f"{path}: its cached plan cannot be read ({error!r}); clear the cache") from None


def _origin(*given: Any) -> Origin:
    from kernelyard.orchestrator.build.afresh import origin_of

    return origin_of(*given)
