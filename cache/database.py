"""diskcache, held to bytes and to a transaction that its caller owns."""

import os
import sqlite3
import threading

import diskcache
from diskcache.core import MODE_RAW

from kernelyard.cache.store import PINNED

# Roughly what a row's key, columns and index entries add to the file.
_ROW_OVERHEAD = 384


class BytesDisk(diskcache.Disk):  # type: ignore[misc]
    """Keeps every value in its row, and follows no row to a pickle or a file."""

    def get(self, key: object, raw: bool) -> object:
        """A key as it is stored."""
        return key

    def store(self, value: bytes, read: bool, key: str) -> tuple[int, int, None, bytes]:
        """A value's size, mode, file name and column."""
        return 0 if key.startswith(PINNED) else len(value) + _ROW_OVERHEAD, MODE_RAW, None, value

    def fetch(self, mode: int, filename: str | None, value: object, read: bool) -> bytes:
        """A row's value. One that we could not have written reads as empty, and so fails its checksum."""
        return value if mode == MODE_RAW and isinstance(value, bytes) else b""

    def remove(self, file_path: str) -> None:
        """Leave files alone: a row that names one is damaged or planted."""


class Database(diskcache.Cache):  # type: ignore[misc]
    """A diskcache on a connection that is already in a transaction.

    diskcache's own constructor commits some thirty writes on every open, which is slow, races with other processes
    and fails on a read-only or full disk. Here it runs only to create the tables, in that one transaction.
    """

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        if not connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
            self._create_tables()
        self._disk = BytesDisk(None)
        self._txn_id = threading.get_ident()
        # Reads must not write, and writes must not evict: both wait for the end of the build.
        self.statistics, self.eviction_policy, self.cull_limit = 0, "none", 0

    @property
    def _con(self) -> sqlite3.Connection:
        return self._connection

    def _create_tables(self) -> None:
        pragmas = {
            name: self._connection.execute(f"PRAGMA {name.removeprefix('sqlite_')}").fetchone()[0]
            for name in diskcache.DEFAULT_SETTINGS
            if name.startswith("sqlite_")
        }
        # It gets no real directory: it has no files to keep, and would expand a "$NAME" in the path and create that.
        super().__init__(os.sep, disk=BytesDisk, eviction_policy="least-recently-used", tag_index=1, **pragmas)
        self._connection.execute(f"PRAGMA user_version = {int.from_bytes(os.urandom(4), signed=True)}")
