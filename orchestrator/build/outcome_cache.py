"""The outcomes of compiling, in a cache that knows only labels and bytes: which are kept, and who compiles a miss."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from operator import index
from pathlib import Path
from typing import TYPE_CHECKING, Any

from xxhash import xxh3_128_hexdigest

from kernelyard.backends.api import (
    Artifact,
    Backend,
    Exhausted,
    Failure,
    Labels,
    Library,
    Outcome,
    Prebuilding,
    RecordedCompiler,
    Rejected,
    Split,
    Unit,
    find_family,
    variant_of,
)
from kernelyard.backends.base.collector import importing
from kernelyard.backends.base.errors import SetupError, UsageError
from kernelyard.backends.base.files import read_if_plain
from kernelyard.backends.base.process import Limits
from kernelyard.cache.entry import Entry
from kernelyard.cache.key import Key
from kernelyard.cache.tiers import KernelCache
from kernelyard.orchestrator.config.options import Options
from kernelyard.orchestrator.telemetry.counters import add_counters
from kernelyard.orchestrator.telemetry.status import BuildStatus

if TYPE_CHECKING:
    from kernelyard.backends.plan.assemble import Step

_NO_LIMIT = 2**62
_KINDS: dict[type, str] = {Split: "split", Rejected: "rejected", Exhausted: "exhausted"}
_READERS: dict[str, Callable[[str, Any], Outcome]] = {
    "split": lambda message, it: Split(message, tuple(tuple(map(index, piece)) for piece in it["pieces"])),
    "rejected": lambda message, it: Rejected(message, None if it.get("culprit") is None else index(it["culprit"])),
    "exhausted": lambda message, it: Exhausted(
        message, Limits(float(it["limits"]["seconds"]), index(it["limits"]["memory"]))
    ),
}


@contextmanager
def open_cache(options: Options, status: BuildStatus | None = None) -> Iterator["OutcomeCache"]:
    """The cache of one build, for the options' target. It is brought up to date when the block ends."""
    with importing():
        cache = OutcomeCache(options, status or BuildStatus())
    with cache.tiers, nullcontext() if cache.local is cache.tiers else cache.local:
        yield cache


class OutcomeCache:
    """What is known of the units that one backend compiles. Every key has the same `labels`."""

    def __init__(self, options: Options, status: BuildStatus) -> None:
        self.family = find_family(options.target, options.generator)
        self.backend = self.family.backend(variant_of(options.target))
        self.tiers = KernelCache(
            options.cache_dir,
            options.cache_size,
            max_age=options.max_age,
            read_only=options.read_only,
            sharing=options.sharing,
            secret=options.secret,
            listener=add_counters,
        )
        self.local = self.tiers
        """Without the shared tier, for what stays on this machine: a plan may hold a model's constants."""
        if options.shared:
            self.local = KernelCache(
                options.cache_dir, _NO_LIMIT, read_only=options.read_only, secret=options.secret, listener=add_counters
            )
        if options.toolchain:
            self.backend = _with_recorded_toolchain(self.backend, options.toolchain, self.tiers)
        self.labels = _fingerprint(self.backend, self.local) if options.direct else self.backend.fingerprint()
        self.limits, self.status = Limits(options.timeout, options.compiler_memory), status
        self.outcomes: dict[str, Outcome] = {}
        """By name, all that this build has found or stored, even what is not kept for the next."""
        self.units: dict[str, Unit] = {}
        """By name, all that `missing` was asked about."""
        self._retry_failures = options.retry_failures
        self._unusable: set[str] = set()
        self._keys: dict[str, Key] = {}

    def key(self, name: str) -> Key:
        """The key of a unit. It is kept, so that it is hashed once."""
        if name not in self._keys:
            self._keys[name] = Key(name, self.labels)
        return self._keys[name]

    def look_up(self, names: Iterable[str]) -> set[str]:
        """Add to `outcomes` those that are cached and still hold, and give their names."""
        found, keys = set(), [self.key(name) for name in names if name not in self.outcomes]
        for key, entry in (self.tiers.get_many(keys) if keys else {}).items():
            try:
                outcome = _outcome(entry)
            except (KeyError, TypeError, ValueError):
                self.tiers.discard([key])
                continue
            if self._holds(outcome):
                self.outcomes[key.name] = outcome
                found.add(key.name)
            else:
                self.tiers.outdate(key)
        return found

    def missing(self, units: Mapping[str, Unit]) -> dict[str, Unit]:
        """Look these up, and give the misses by name. A library that is prebuilt is no miss, and is stored."""
        self.units |= units
        self.look_up(units)
        misses = {name: unit for name, unit in units.items() if name not in self.outcomes}
        if found := self.find_prebuilt(misses.values()):
            self.remember(found)
        return {name: unit for name, unit in misses.items() if name not in self.outcomes}

    def find_prebuilt(self, units: Iterable[Unit]) -> dict[Unit, Artifact]:
        """Those of these units that the backend has prebuilt."""
        libraries = [it for it in units if isinstance(it, Library) and it.name not in self._unusable]
        if not libraries or not isinstance(backend := self.backend, Prebuilding):
            return {}
        return {it: artifact for it in libraries if (artifact := backend.prebuilt(it, self.labels))}

    def failures(self, names: Iterable[str]) -> dict[str, Failure]:
        """Those of these units that are known to fail."""
        return {name: it for name in names if (it := self.outcomes.get(name)) and not isinstance(it, Artifact)}

    def claim(self, misses: Mapping[str, Unit]) -> Iterator[list[Unit]]:
        """The misses that this build must compile and store, in turns. The rest come from other builds.

        It waits for those only while it holds no claim, so no wait is circular.
        """
        self.status.expect(misses)
        wanted = dict(misses)
        while wanted:
            with self.tiers.claim([self.key(name) for name in wanted]) as keys:
                mine = {key.name: wanted.pop(key.name) for key in keys}
                # Another build may have finished some between our lookup and our claim.
                found = self.look_up(mine)
                self.tiers.release(map(self.key, found))
                self.status.advance(len(found))
                yield [unit for name, unit in mine.items() if name not in found]
            if wanted:
                with self.status.waiting(wanted.values()):
                    free = self.tiers.wait([self.key(name) for name in wanted])
                found = self.look_up(key.name for key in free)
                self.status.advance(len(found))
                wanted = {name: unit for name, unit in wanted.items() if name not in found}

    def store(self, outcomes: Mapping[Unit, Outcome]) -> None:
        """Take in the outcomes of some claimed misses."""
        with self.status.timeline.phase("store"):
            self.remember(outcomes)
        self.status.advance(len(outcomes))

    def remember(self, outcomes: Mapping[Unit, Outcome]) -> None:
        """Add to `outcomes`, and keep for other builds those that another try would only repeat."""
        entries = {self.key(unit.name): _entry(unit, outcome) for unit, outcome in outcomes.items()}
        self.tiers.put_many({key: entry for key, entry in entries.items() if entry})
        self.outcomes |= {unit.name: outcome for unit, outcome in outcomes.items()}

    def forget(self, names: Iterable[str]) -> None:
        """Remove outcomes that proved unusable."""
        keys = [self.key(name) for name in names]
        self.tiers.discard(keys)
        for key in keys:
            del self.outcomes[key.name]
            self._unusable.add(key.name)

    def _holds(self, outcome: Outcome) -> bool:
        if self._retry_failures and isinstance(outcome, Rejected | Exhausted):
            return False
        if isinstance(outcome, Exhausted):
            return self.limits.seconds <= outcome.limits.seconds and self.limits.memory <= outcome.limits.memory
        return True


def units_of(steps: Iterable["Step"], backend: Backend) -> dict[str, Unit]:
    """By name: the libraries that these steps need, then their kernels."""
    kernels = {step.kernel.name: step.kernel for step in steps}
    return {**{it.name: it for kernel in kernels.values() for it in backend.libraries(kernel)}, **kernels}


def _entry(unit: Unit, outcome: Outcome) -> Entry | None:
    if isinstance(outcome, Artifact):
        kind = "library" if isinstance(unit, Library) else "artifact"
        return Entry(kind, outcome.symbol.encode(), outcome.code, outcome.seconds)
    kind = _KINDS.get(type(outcome), "")
    return Entry(kind, json.dumps(asdict(outcome)).encode()) if kind else None


def _outcome(entry: Entry) -> Outcome:
    if entry.blob is not None:
        return Artifact(entry.data.decode(), entry.seconds, entry.blob)
    stated = json.loads(entry.data)
    return _READERS[entry.kind](str(stated["message"]), stated)


def _fingerprint(backend: Backend, cache: KernelCache) -> Labels:
    """The backend's labels. A compiler that holds its own answers, as gcc does, is asked once for each binary."""
    if not isinstance(backend, RecordedCompiler) or not (found := backend.compiler_program()):
        return backend.fingerprint()
    program, asker = Path(found[0]), found[1]
    before, binary = _stamp(program), read_if_plain(program, math.inf)
    if not binary or binary[:4] != b"\x7fELF":
        return backend.fingerprint()
    key = Key(f"compiler_{xxh3_128_hexdigest(binary)}", (("asked by", asker),))
    if entry := cache.get_many([key]).get(key):
        return backend.with_identity(entry.data.decode(errors="replace")).fingerprint()
    labels = backend.fingerprint()
    identity = dict(labels)["compiler"]
    held_still = _stamp(program) == before and read_if_plain(program, math.inf) == binary
    if held_still and backend.decides_identity(binary, identity):
        cache.put_many({key: Entry("plan", identity.encode())})
    return labels


def _stamp(path: Path) -> tuple[int, int] | None:
    """Tells whether a file has been changed and changed back."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns


def _with_recorded_toolchain(backend: Backend, wanted: str, cache: KernelCache) -> Backend:
    """The backend with the one compiler identity in the cache that contains `wanted`, or with "any", that there is."""
    if not isinstance(backend, RecordedCompiler):
        raise UsageError("--toolchain stands in for a C compiler, which this target does not use")
    # All labels but the compiler must be this machine's.
    known = {}
    for key in cache.keys_named([backend.runtime.name]):
        identity = dict(key.labels).get("compiler", "")
        if (candidate := backend.with_identity(identity)).fingerprint() == key.labels:
            known[identity] = candidate
    matches = [candidate for identity, candidate in known.items() if wanted == "any" or wanted in identity]
    if len(matches) == 1:
        return matches[0]
    listed = "".join(f"\n  {identity}" for identity in sorted(known)) or " none"
    target = dict(backend.with_identity("").fingerprint())["target"]
    raise SetupError(
        f"--toolchain {wanted!r} must match one compiler, but matches {len(matches)}. "
        f"For {target} and this version of kernelyard, the cache has recorded:{listed}"
    )
