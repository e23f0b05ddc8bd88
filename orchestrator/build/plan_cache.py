"""Direct mode: what preparing an input came to, cached under its bytes, so that a warm build runs no front end."""

import json
import math
import os
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_128_hexdigest

from kernelyard.backends.api import Artifact, Outcome
from kernelyard.backends.base.errors import KernelyardError
from kernelyard.backends.generators import source_digest
from kernelyard.backends.ir.graph import Tensor
from kernelyard.backends.ir.meanings import Array
from kernelyard.backends.plan import stored
from kernelyard.backends.plan.instructions import Plan
from kernelyard.cache.entry import Entry
from kernelyard.cache.key import Key
from kernelyard.cache.snapshots import Snapshots
from kernelyard.lazy import NamedTuple
from kernelyard.orchestrator.build.outcome_cache import OutcomeCache
from kernelyard.orchestrator.config.options import OPTIONS, Options
from kernelyard.orchestrator.frontends.inputs import Input, is_model, is_onnx
from kernelyard.orchestrator.runtime.program import Lowered
from kernelyard.orchestrator.telemetry.summary import Resplit

# Every other option enters a plan's key, and so will any new one.
_INDIFFERENT = {
    *("cache_dir", "cache_size", "cache_days", "read_only", "fail_on_miss", "retry_failures", "toolchain"),
    *("shared", "shared_read_only", "shared_secret", "shared_timeout", "shared_options"),
    *("executor", "ray_address", "jobs", "threads", "timeout", "compiler_memory", "strict", "trace"),
}
# From `backends`, whose IR and loop nests every digest covers.
FRONT_END = (
    *("*.py", "base/files.py", "plan/*.py", "../orchestrator/telemetry/summary.py"),
    *(f"../orchestrator/{it}/**/*.py" for it in ("frontends", "ops", "passes", "build", "config")),
)
_LARGEST_PLAN, _SHARE_OF_CACHE = 2**28, 8
_LINE = 64


class PlanInfo(NamedTuple):
    """What a plan rests on, and all that a summary says of it: the same whether it was made or found."""

    nodes: int = 0
    chains: Sequence[int] = ()
    kernels: Sequence[str] = ()
    libraries: Sequence[str] = ()
    earlier: Sequence[Sequence[str]] = ()
    """The kernels that it had in each round in which one of them failed."""
    resplits: Sequence[Resplit] = ()

    def holds(self, outcomes: Mapping[str, Outcome]) -> bool:
        """Whether a build that knows these outcomes would come to this plan, and compile nothing."""
        for resplit in self.resplits:
            now = outcomes.get(resplit.kernel)
            if now is None or isinstance(now, Artifact):
                return False
            if (type(now).__name__.lower(), now.message) != (resplit.cause, resplit.message):
                return False
        return all(isinstance(outcomes.get(name), Artifact) for name in (*self.kernels, *self.libraries))


class CachedPlan(NamedTuple):
    """An entry has passed its checksum, so decoding its plan can wait until the program is used."""

    path: Path
    info: PlanInfo
    decode: Callable[[], Plan]


class Planned(NamedTuple):
    """An input that needs nothing more from the loop. Unless it has an error, it has a plan or was read here."""

    path: Path
    info: PlanInfo
    plan: Plan | Callable[[], Plan] | None = None
    lowered: Callable[[], Lowered] | None = None
    error: str | None = None
    companions: Sequence[Path] | None = None
    """If it was read here, the other files that it was read from."""


class PlanCache:
    """The cached plans of one build's files. An entry is a line of `PlanInfo`, and then the plan."""

    def __init__(self, inputs: Iterable[Input], cache: OutcomeCache, options: Options, snapshots: Snapshots) -> None:
        self._cache, self._options, self._snapshots = cache, options, snapshots
        self._files: dict[Input, tuple[Path, Key]] = {}
        self._hashed: dict[Input, str] = {}
        self.most = min(_LARGEST_PLAN, options.cache_size // _SHARE_OF_CACHE)
        """The most bytes that an entry may take."""
        paths = {it: path for it in inputs if (path := _cached_under(it))} if _applies(options) else {}
        context = self._context() if paths else ""
        readers = {it: "onnx" if is_onnx(path) else "torch" for it, path in paths.items() if is_model(path)}
        versions = {reader: package_version(reader) for reader in set(readers.values())}
        for it, path in paths.items():
            if content := self._model_digest(path) if it.data is None else xxh3_128_hexdigest(it.data):
                # The name decides the format, and is given to nodes that have none.
                name = f"plan_{xxh3_128_hexdigest(os.fsencode(context + content + path.name))}"
                reader, self._hashed[it] = readers.get(it), content
                self._files[it] = path, self._model_key(name, reader, versions[reader]) if reader else Key(name, ())

    def find(self) -> dict[Input, CachedPlan]:
        """The plans that are cached. The kernels that they rest on are looked up too."""
        keys, found = [key for _, key in self._files.values()], {}
        entries = self._cache.local.get_many(keys) if keys else {}
        names: dict[str, None] = {}
        for it, (path, key) in self._files.items():
            if (entry := entries.get(key)) is None:
                continue
            try:
                *parts, resplits, companions, packed = json.loads(entry.data[: entry.data.index(b"\n")].decode())
                info = PlanInfo._make([*parts, [Resplit(*row) for row in resplits]])
                files = self._files_of(it, companions, packed)
                needed = dict.fromkeys([*info.libraries, *info.kernels, *[row.kernel for row in info.resplits]])
            except stored.MALFORMED:
                self._cache.local.discard([key])
                continue
            if files is not None:
                names |= needed
                found[it] = CachedPlan(path, info, partial(decode_plan, path, entry, files))
        self._cache.look_up(names)
        for it, (path, _) in self._files.items():
            if it.data is None and it not in found:
                self._snapshots.take_soon(path)
        return found

    def takes(self, it: Input, info: PlanInfo) -> bool:
        """Whether a plan is worth storing: any build of the same bytes would meet the same failures."""
        lasts = all(resplit.cause in ("split", "rejected") for resplit in info.resplits)
        if not lasts or it not in self._files or self._options.read_only:
            return False
        # A model may have been saved over between its hashing and its reading.
        return it.data is not None or self._snapshots.digest(self.path(it)) == self._hashed[it]

    def store(self, entries: Mapping[Input, Entry | None]) -> None:
        """Those of them that are not too large."""
        kept = {
            self._files[it][1]: entry
            for it, entry in entries.items()
            if entry and len(entry.data) + len(entry.blob or b"") <= self.most
        }
        self._cache.local.put_many(kept)
        # So they count as older than their kernels, which are dearer to make again.
        for key in kept:
            self._cache.local.outdate(key)

    def most_packed(self, it: Input, info: PlanInfo) -> int:
        """The most bytes of constants that a plan may have, if any are to be packed: they must not be held twice."""
        return max(_LARGEST_PLAN, self._snapshots.room if self.takes(it, info) else 0)

    def path(self, it: Input) -> Path:
        """That of an input whose plan it takes."""
        return self._files[it][0]

    def _context(self) -> str:
        chosen = [(name, getattr(self._options, name)) for name in OPTIONS if name not in _INDIFFERENT]
        # The source of another package's family is in no digest of ours.
        family = self._cache.family.machine, self._cache.family.flat_plans
        parts = source_digest(*FRONT_END), np.__version__, self._cache.labels, family, chosen
        return xxh3_128_hexdigest(ascii(parts).encode())

    def _model_digest(self, path: Path) -> str | None:
        with suppress(OSError):
            return self._snapshots.digest(path) if is_model(path) else None
        return None

    def _model_key(self, name: str, reader: str, version: str | None) -> Key:
        """The package that reads it defines some ops. Without it, as in a lean image, any version's plan serves."""
        known = [] if version else self._cache.local.keys_named([name])
        # PyTorch's metadata may lack the "+cpu" of its `__version__`.
        return known[0] if known else Key(name, ((reader, (version or "").partition("+")[0]),))

    def _files_of(self, it: Input, companions: Any, packed: str) -> list[Array] | None:
        """The bytes that a plan's constants lie in, if these and the model's external data are as they were."""
        if it.data is not None and not packed:
            return []
        path, snapshots = self._files[it][0], self._snapshots
        digests = {path.parent / name: digest for name, digest in companions} if it.data is None else {}
        if packed:
            snapshots.expect(packed)
        with suppress(OSError):
            if all(snapshots.digest(file) == digest for file, digest in digests.items()):
                if not packed:
                    taken = [snapshots.take(file) for file in (path, *digests)]
                    unchanged = [file.digest for file in taken] == [self._hashed[it], *digests.values()]
                    return [file.data for file in taken] if unchanged else None
                return [kept.data] if (kept := snapshots.kept(packed)) else None
        return None


def plan_entry(
    plan: Plan,
    info: PlanInfo,
    digests: Sequence[tuple[str, str]] = (),
    files: Sequence[Array] = (),
    most: float = math.inf,
    packed: str = "",
) -> Entry | None:
    """A constant that lies in one of the `files` stays there. None if the others take over `most` bytes.

    The files are the model's, or else the one whose digest is `packed`.
    """
    constants = ConstantPlaces(files)
    documents = [*info, digests, packed], stored.write(plan, constants.place)
    data = "\n".join(json.dumps(document, separators=(",", ":")) for document in documents).encode()
    return Entry("plan", data, b"".join(constants.parts) or None) if constants.size <= most else None


def decode_plan(path: Path, entry: Entry, files: Sequence[Array] = ()) -> Plan:
    """The plan in an entry."""
    try:
        document, sources = json.loads(entry.data.partition(b"\n")[2]), list[Any]([entry.blob or b"", *files])
        return stored.read(document, lambda at: np.frombuffer(sources[at[0]], np.uint8, offset=at[1]))
    except stored.MALFORMED as error:
        raise KernelyardError(f"{path}: its cached plan cannot be read ({error!r}); clear the cache") from None


def has_own_ops() -> bool:
    """Whether this process has an expander of its user's."""
    ops = getattr(sys.modules.get("kernelyard.orchestrator.ops.table"), "OPS", {})
    return not all(op.built_in for op in ops.copy().values())


def _cached_under(it: Input) -> Path | None:
    """A file's path, or that of a `Source` with a digest."""
    return it.given if isinstance(it.given, Path) else getattr(it.given, "path", None) if it.data else None


def _applies(options: Options) -> bool:
    """A dump needs the passes to run, and nothing can vouch for what a user's expander does."""
    return options.direct and not options.dump and not has_own_ops()


class ConstantPlaces:
    """Places constants by source and offset. Source 0 is the plan's own bytes, and the others are the files."""

    def __init__(self, files: Sequence[Array]) -> None:
        self.parts: list[bytes | memoryview] = []
        self.size = 0
        self._spans = sorted((file.ctypes.data, file.size, number) for number, file in enumerate(files, 1))

    def find(self, value: Array) -> tuple[int, int] | None:
        """Its place, if it is dense and lies in a file."""
        address = value.ctypes.data
        if value.flags.c_contiguous and (preceding := bisect_right(self._spans, address, key=lambda span: span[0])):
            start, size, source = self._spans[preceding - 1]
            if address + value.nbytes <= start + size:
                return source, address - start
        return None

    def place(self, tensor: Tensor, value: Array) -> tuple[int, int]:
        if found := self.find(value):
            return found
        offset, padding = self.size, -value.nbytes % _LINE
        self.parts += [value.reshape(-1).view(np.uint8).data, bytes(padding)]
        self.size += value.nbytes + padding
        return 0, offset


def package_version(name: str) -> str | None:
    """Its `__version__`, if it is installed. `importlib.metadata` would take as long as a warm build."""
    if loaded := getattr(sys.modules.get(name), "__version__", None):
        return str(loaded)
    if find_spec(name) is None:
        return None
    starts = f"{name}-", f"{name}_weekly-"
    for folder in sys.path:
        with suppress(OSError):
            entries = (it for it in os.listdir(folder or ".") if it.startswith(starts))  # noqa: PTH208
            for entry in sorted(it for it in entries if it.endswith(".dist-info")):
                _, found, rest = Path(folder, entry, "METADATA").read_bytes().partition(b"\nVersion:")
                if found and (words := rest[:200].split()):
                    return words[0].decode(errors="replace")
    return getattr(import_module(name), "__version__", None)
