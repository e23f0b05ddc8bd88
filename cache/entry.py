"""What the cache holds, and the bytes that stand for it in a store."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import field, replace
from operator import itemgetter
from typing import Any

from xxhash import xxh3_128_hexdigest

from kernelyard.cache.key import ENTRIES, Key, Labels, name_prefix
from kernelyard.cache.store import BLOBS, METADATA, DamageError, Store, seal, unseal
from kernelyard.lazy import NamedTuple, dataclass

VERSION = b"1"
OWN, UNKNOWN = "own", ""
_LABELS, _MOST_LABELS = f"{METADATA}labels", 256
# Asking for one address takes about as long as walking past so many.
_PROBE_COST = 10
_SEQUENCES = (list, tuple)
_NOT_KERNELS = ("library", "plan")
_header_fields = itemgetter("name", "labels", "kind", "blob", "seconds")
_from_json = json.JSONDecoder().raw_decode
_to_json = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True)
class Entry:
    """One outcome: its small `data`, a `blob` that other entries may share, and the `seconds` it took to make."""

    kind: str
    data: bytes
    blob: bytes | None = None
    seconds: float = 0.0
    origin: str = field(default=OWN, compare=False)
    """`OWN` if it was made here, `signed_by` if it came with a signature that was checked, else `UNKNOWN`."""


def count_kernels(entries: Iterable[Entry]) -> int:
    """How many are kernels' outcomes. Every number of entries that a user sees counts only those."""
    return sum(entry.kind not in _NOT_KERNELS for entry in entries)


class Located(NamedTuple):
    """An entry with the address of its blob, so that a blob is hashed only once."""

    entry: Entry
    blob_address: str | None


class Row(NamedTuple):
    """A value as a store takes it."""

    address: str
    value: bytes
    blob: str | None


class Header(NamedTuple):
    """All of a stored entry but its data."""

    name: str
    labels: Labels
    kind: str
    blob: str | None
    seconds: float
    origin: str

    @property
    def key(self) -> Key:
        """What the entry is looked up by."""
        return Key(self.name, self.labels)


def encode(entries: Mapping[Key, Located]) -> list[Row]:
    """The rows that stand for the entries, and for each of their blobs once."""
    rows, blobs = [], {}
    for key, (entry, address) in entries.items():
        header = _checked(Header(key.name, key.labels, entry.kind, address, entry.seconds, entry.origin)._asdict())
        fields = header._asdict()
        if entry.origin == UNKNOWN:
            del fields["origin"]
        body = b"\n".join([VERSION, _to_json(fields).encode(), entry.data])
        rows.append(Row(key.address, seal(key.address, body), address))
        if address is not None and entry.blob is not None:
            blobs[address] = Row(address, entry.blob, None)
    return [*rows, *blobs.values()]


def decode(address: str, record: bytes) -> tuple[Header, bytes] | None:
    """The header and data of a record, or None if it is of another version."""
    version, _, rest = unseal(address, record).partition(b"\n")
    if version != VERSION:
        return None
    header, _, data = rest.partition(b"\n")
    try:
        return _checked(_from_json(header.decode())[0]), data
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise DamageError(f"{address} has an invalid header") from error


def holds_kernel(address: str, record: bytes) -> bool:
    """Whether a stored record is sound, and one that `count_kernels` would count."""
    try:
        decoded = decode(address, record)
    except DamageError:
        return False
    return decoded is not None and decoded[0].kind not in _NOT_KERNELS


def _checked(fields: Any) -> Header:
    """Fields that a later release adds are ignored. Importing pydantic for this would cost more than a warm build."""
    name, labels, kind, blob, seconds = _header_fields(fields)
    if not (isinstance(name, str) and isinstance(kind, str) and (blob is None or isinstance(blob, str))):
        raise ValueError("an entry's name, kind and blob must be text")
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not abs(seconds) < 1e300:
        raise ValueError(f"an entry's seconds cannot be {seconds!r}")
    if type(labels) not in _SEQUENCES:
        raise ValueError("an entry's labels must be a list")
    for pair in labels:
        if type(pair) not in _SEQUENCES or len(pair) != 2 or type(pair[0]) is not str or type(pair[1]) is not str:
            raise ValueError("an entry's labels must be pairs of text")
    return Header(name, tuple(map(tuple, labels)), kind, blob, float(seconds), str(fields.get("origin", UNKNOWN)))


def locate(entries: Mapping[Key, Entry]) -> dict[Key, Located]:
    """Give each entry the address of its blob."""
    blobs = {id(entry.blob): entry.blob for entry in entries.values() if entry.blob is not None}
    addresses = {identity: _blob_address(blob) for identity, blob in blobs.items()}
    return {key: Located(entry, addresses.get(id(entry.blob))) for key, entry in entries.items()}


def share_blobs(entries: Mapping[Key, Located]) -> dict[Key, Entry]:
    """The entries, with one object for each different blob."""
    blobs = {address: entry.blob for entry, address in entries.values()}
    return {
        key: entry if entry.blob is blobs[address] else replace(entry, blob=blobs[address])
        for key, (entry, address) in entries.items()
    }


def write(store: Store, entries: Mapping[Key, Located], rows: Iterable[Row]) -> None:
    """Store the entries' rows, even a blob that is already there: that copy may be damaged."""
    _note_labels(store, {key.labels for key in entries})
    for row in rows:
        store.put(*row)


def read(store: Store, address: str, blobs: dict[str, bytes | None]) -> tuple[Header, Located] | None:
    """The entry at an address, if any. `blobs` holds the blobs checked so far, with None for the lost and damaged."""
    record = store.get(address)
    if record is None or (decoded := decode(address, record)) is None:
        return None
    header, data = decoded
    blob = None
    if (needed := header.blob) is not None:
        if needed not in blobs:
            stored = store.get(needed)
            blobs[needed] = stored if stored is not None and _blob_address(stored) == needed else None
        if (blob := blobs[needed]) is None:
            raise DamageError(f"{needed} is missing or fails its checksum")
    return header, Located(Entry(header.kind, data, blob, header.seconds, header.origin), needed)


def keys_named(store: Store, names: Collection[str], but: Collection[str] = ()) -> list[Key]:
    """The keys of the sound entries that have one of these names, `but` for those at some addresses.

    diskcache finds no keys by prefix, so a large store is asked for each name with each set of labels that it has had.
    """
    known = _known_labels(store)
    if known is not None and len(names) * len(known) * _PROBE_COST < len(store):
        addresses = [Key(name, labels).address for name in names for labels in known]
    else:
        prefixes, length = set(map(name_prefix, names)), len(name_prefix(""))
        addresses = [address for address in store.keys(ENTRIES) if address[:length] in prefixes]
    return [header.key for header in _headers(store, (it for it in addresses if it not in but)) if header.name in names]


def _headers(store: Store, addresses: Iterable[str]) -> Iterator[Header]:
    for address in addresses:
        with suppress(DamageError):
            if (record := store.get(address)) and (decoded := decode(address, record)):
                yield decoded[0]


def _known_labels(store: Store) -> list[Labels] | None:
    """None if they have not been listed yet, or are too many to be of use."""
    listed = json.loads(store.metadata.get(_LABELS) or "null")
    return None if listed is None else [tuple(map(tuple, labels)) for labels in listed]


def _note_labels(store: Store, added: set[Labels]) -> None:
    if not store.metadata.get(_LABELS):
        added = added | {header.labels for header in _headers(store, store.keys(ENTRIES))}
    elif (known := _known_labels(store)) is None or added.issubset(known):
        return
    else:
        added = added.union(known)
    store.metadata.put(_LABELS, _to_json(sorted(added) if len(added) <= _MOST_LABELS else None).encode())


def trusted_origins(secret: bytes) -> set[str]:
    """What whoever holds the secret may use, and so sign."""
    return {OWN, signed_by(secret)}


def signed_by(secret: bytes) -> str:
    """The origin of an entry that arrived with this secret's signature."""
    import hmac  # it loads OpenSSL, which a build without a secret does not need

    return hmac.digest(secret, b"origin", "sha256")[:16].hex()


def _blob_address(blob: bytes) -> str:
    return BLOBS + xxh3_128_hexdigest(blob)
