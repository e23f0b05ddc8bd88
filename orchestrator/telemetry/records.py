"""What the history holds, checked as it is read. A row that is damaged or of another version is passed over."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, NamedTuple, TypeAlias, TypeVar

from pydantic import Field, NonNegativeInt, TypeAdapter

from kernelyard.cache.store import METADATA, Metadata
from kernelyard.orchestrator.telemetry import history
from kernelyard.orchestrator.telemetry.history import BUILDS, PROFILES, ROSTERS
from kernelyard.orchestrator.telemetry.profiles import Profile
from kernelyard.orchestrator.telemetry.summary import Resplit

T = TypeVar("T")
Amount: TypeAlias = Annotated[float, Field(ge=0, lt=1e15)]
Moment: TypeAlias = Annotated[float, Field(ge=0, lt=1e11)]

MOST_KERNELS = 5000

_RETIRED = f"{METADATA}kernels"
# Roughly what a kernel's row weighs once it is compressed, and how much its form shrinks.
_ROW_BYTES, _COMPRESSION = 400, 4


class Span(NamedTuple):
    """A part of a build's timeline, in seconds from its start."""

    kind: str
    lane: str
    label: str
    start: Amount
    seconds: Amount


@dataclass(frozen=True)
class Build:
    """One build. `missed` has the reason for each of its misses."""

    time: Moment
    seconds: Amount
    labels: dict[str, str]
    generator: str | None
    first_input: str
    graphs: NonNegativeInt
    executor: str
    errors: list[tuple[str, str]]
    counters: dict[str, Amount]
    missed: dict[str, str]
    spans: list[Span]
    roster: str

    @property
    def target(self) -> str:
        """The target as it was resolved."""
        return self.labels.get("target", "")


@dataclass(frozen=True)
class Roster:
    """A build's final kernels with the microseconds that each took to compile, and the inputs that were split."""

    kernels: dict[str, Amount]
    divided: list[tuple[str, list[Resplit]]]


@dataclass
class Use:
    """What builds have done with one kernel for one target. `form` is the kernel as JSON, if a build gave it."""

    name: str
    target: str
    hits: NonNegativeInt = 0
    misses: NonNegativeInt = 0
    seconds: Amount = 0.0
    last_used: Moment = 0.0
    reason: str = ""
    form: str = ""
    generator: str | None = None


@dataclass(frozen=True)
class Retired:
    """What is left of the builds that the history has dropped, the last of which began at `until`."""

    until: Moment = 0.0
    uses: list[Use] = field(default_factory=list)


@dataclass(frozen=True)
class KeptProfile:
    """The profile has only the slowest of so many `kernels`, which took `seconds` together."""

    time: Moment
    profile: Profile
    kernels: NonNegativeInt
    seconds: Amount


_BUILD, _ROSTER, _TABLE, _FORMS = map(TypeAdapter[Any], (Build, Roster, Retired, dict[str, str]))


class History:
    """The rows that `fetch` gave, as records. The builds are in the order of their ends."""

    def __init__(self, rows: Mapping[str, bytes]) -> None:
        self.retired: Retired = _parsed(_TABLE, _inflated(rows.get(_RETIRED, b""))) or Retired()
        self.builds: list[Build] = []
        self._rosters: dict[str, Roster] = {}
        self._forms: list[bytes] = []
        self._profiles = [body for address, body in sorted(rows.items()) if address.startswith(PROFILES)]
        for address, body in sorted(rows.items()):
            text, _, forms = body.partition(b"\n")
            if address.startswith(BUILDS) and (build := _parsed(_BUILD, text)):
                self.builds.append(build)
                self._forms.append(forms)
            elif address.startswith(ROSTERS) and (roster := _parsed(_ROSTER, text)):
                self._rosters[address] = roster

    @property
    def profiles(self) -> list[KeptProfile]:
        """The latest last."""
        return [it for row in self._profiles if (it := _parsed(TypeAdapter(KeptProfile), _inflated(row)))]

    def roster(self, build: Build) -> Roster:
        """A build's roster; an empty one if it is damaged."""
        return self._rosters.get(build.roster) or Roster({}, [])

    def uses(self, since: float | None = None, with_forms: bool = False) -> list[Use]:
        """Each kernel's uses, by all builds or by those that began since a time."""
        uses = {(use.target, use.name): replace(use) for use in self.retired.uses if since is None}
        chosen = [pair for pair in zip(self.builds, self._forms, strict=True) if pair[0].time >= (since or 0)]
        repeats: dict[tuple[str, str], list[Build]] = {}
        for build, _ in chosen:
            repeats.setdefault((build.target, build.roster), []).append(build)
        for builds in sorted(repeats.values(), key=lambda builds: builds[-1].time):
            last = builds[-1]
            for name, microseconds in self.roster(last).kernels.items():
                use = uses.get((last.target, name)) or uses.setdefault((last.target, name), Use(name, last.target))
                use.hits += len(builds)
                use.seconds, use.last_used = microseconds / 1e6, last.time
                use.generator = last.generator
        for build, forms in chosen:
            for name in build.missed.keys() & self.roster(build).kernels.keys():
                use = uses[build.target, name]
                use.hits, use.misses, use.reason = use.hits - 1, use.misses + 1, build.missed[name]
            for name, form in ((with_forms and forms and _parsed(_FORMS, _inflated(forms))) or {}).items():
                if (build.target, name) in uses:
                    uses[build.target, name].form = form
        return list(uses.values())


def fetch(metadata: Metadata) -> dict[str, bytes]:
    """The history's rows, to be decoded once the cache is unlocked."""
    addresses = [*metadata.addresses(BUILDS), *metadata.addresses(ROSTERS), *metadata.addresses(PROFILES), _RETIRED]
    return {address: history.get(metadata, address) for address in addresses}


def trim(metadata: Metadata, cache_size: int) -> None:
    """Drop the oldest builds, and add their uses to a table of the most recently used kernels. The last build stays."""
    rows, budget = fetch(metadata), history.budget(cache_size)
    total, kept = 0, {_RETIRED, *(it for it in rows if it.startswith(PROFILES))}
    for count, address in enumerate(sorted((it for it in rows if it.startswith(BUILDS)), reverse=True)):
        build = _parsed(_BUILD, rows[address].partition(b"\n")[0])
        added = {address, build.roster if build else address} - kept
        total += sum(len(rows.get(it, b"")) for it in added)
        if count and (count == history.MOST_BUILDS * 3 // 4 or total > budget * 3 // 4):
            break
        kept |= added
    else:
        return
    dropped = History(
        {address: row for address, row in rows.items() if not (address in kept and address.startswith(BUILDS))}
    )
    until = max([dropped.retired.until, *(build.time for build in dropped.builds)])
    _keep(metadata, until, dropped.uses(with_forms=True), budget)
    for address in rows.keys() - kept:
        metadata.remove(address)


def zero(metadata: Metadata, rows: Mapping[str, bytes]) -> None:
    """Drop every build and profile. The kernels' forms stay, since no hit would bring them back."""
    uses = [replace(use, hits=0, misses=0, reason="") for use in History(rows).uses(with_forms=True)]
    _keep(metadata, 0.0, uses, _ROW_BYTES * MOST_KERNELS * 4)
    for address in rows.keys() - {_RETIRED}:
        metadata.remove(address)


def _keep(metadata: Metadata, until: float, uses: list[Use], budget: int) -> None:
    kept = sorted(uses, key=lambda use: -use.last_used)[: min(MOST_KERNELS, budget // _ROW_BYTES)]
    room = budget * _COMPRESSION
    for use in kept:
        room -= len(use.form)
        use.form = use.form if room > 0 else ""
    text = json.dumps({"until": until, "uses": list(map(vars, kept))})
    history.put(metadata, _RETIRED, zlib.compress(text.encode(), 1))


def _inflated(data: bytes) -> bytes:
    try:
        return zlib.decompress(data)
    except zlib.error:
        return b""


def _parsed(adapter: TypeAdapter[T], text: bytes) -> T | None:
    # pydantic's own parser refuses the lone surrogates that stand for a file name's stray bytes.
    try:
        return adapter.validate_python(json.loads(text))
    except (ValueError, RecursionError):
        return None
