"""Outcomes in the cache: which are kept, and in what form."""

from collections.abc import Iterable, Mapping

from pydantic import TypeAdapter, ValidationError

from kernelyard.backends.base import Artifact, Exhausted, Labels, Library, Outcome, Rejected, Split, Unit
from kernelyard.backends.process import Limits
from kernelyard.cache import Cache, Entry, Key

_KINDS: dict[type, str] = {Split: "split", Rejected: "rejected", Exhausted: "exhausted"}
_ADAPTERS: dict[str, TypeAdapter[Outcome]] = {kind: TypeAdapter(outcome) for outcome, kind in _KINDS.items()}


class Memo:
    """What is remembered of the units that one backend compiles."""

    def __init__(self, cache: Cache, labels: Labels, limits: Limits) -> None:
        self._cache, self._labels, self._limits = cache, labels, limits

    def recall(self, units: Iterable[Unit]) -> dict[str, Outcome]:
        """The outcomes that are cached and still hold, by name."""
        outcomes = {}
        for key, entry in self._cache.get_many(Key(unit.name, self._labels) for unit in units).items():
            try:
                outcome = _outcome(entry)
            except (KeyError, ValidationError):
                self._cache.discard([key])
                continue
            if not (isinstance(outcome, Exhausted) and self._allows_more(outcome.limits)):
                outcomes[key.name] = outcome
        return outcomes

    def remember(self, outcomes: Mapping[Unit, Outcome]) -> None:
        """Store those outcomes that another try would only repeat."""
        entries = {Key(unit.name, self._labels): _entry(unit, outcome) for unit, outcome in outcomes.items()}
        self._cache.put_many({key: entry for key, entry in entries.items() if entry})

    def forget(self, names: Iterable[str]) -> None:
        self._cache.discard(Key(name, self._labels) for name in names)

    def _allows_more(self, limits: Limits) -> bool:
        return self._limits.seconds > limits.seconds or self._limits.memory > limits.memory


def _entry(unit: Unit, outcome: Outcome) -> Entry | None:
    if isinstance(outcome, Artifact):
        kind = "library" if isinstance(unit, Library) else "artifact"
        return Entry(kind, outcome.symbol.encode(), outcome.code, outcome.seconds)
    kind = _KINDS.get(type(outcome), "")
    return Entry(kind, _ADAPTERS[kind].dump_json(outcome)) if kind else None


def _outcome(entry: Entry) -> Outcome:
    if entry.blob is not None:
        return Artifact(entry.data.decode(), entry.seconds, entry.blob)
    return _ADAPTERS[entry.kind].validate_json(entry.data)
