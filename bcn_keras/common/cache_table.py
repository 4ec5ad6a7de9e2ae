"""A table of many small values in the cache, which a file for each would make slow."""

import contextlib
import errno
import os
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bcn_keras.common.errors import UserError
from bcn_keras.common.parallel import in_lists

TABLE_FILE = "table.sqlite"
SCHEMA = "cached_values (key BLOB PRIMARY KEY, checksum INTEGER, value BLOB)"
KEYS_PER_QUERY = 512
LOCK_WAIT_SECONDS = 600


class CacheTable:
    """Maps bytes to bytes, in an SQLite file that threads and jobs can share.

    A damaged value counts as absent, and a damaged file is replaced.

    Args:
        entry: The cache entry's folder, which need not exist yet.
    """

    def __init__(self, entry: Path) -> None:
        self.file = entry / TABLE_FILE

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Returns the values of those `keys` that have one."""
        if keys and self.file.exists():
            with contextlib.suppress(_DamagedError), self._transaction() as database:
                rows = _select(database, keys)
                found = {key: value for key, checksum, value in rows if _fits(checksum, key, value)}
                # Writing a value again mends it only if the pages around it are sound.
                if len(found) < len(rows) and not _is_sound(database):
                    raise sqlite3.DatabaseError
                return found
        return {}

    def put(self, values: Mapping[bytes, bytes]) -> None:
        """Stores the `values`: all of them, or none if the job is killed meanwhile."""
        if not values:
            return
        rows = [(key, _checksum(key, value), value) for key, value in values.items()]
        self.file.parent.mkdir(parents=True, exist_ok=True)
        for _ in range(2):  # The first attempt may find that the file is damaged.
            with contextlib.suppress(_DamagedError), self._transaction() as database:
                database.executemany("INSERT OR REPLACE INTO cached_values VALUES (?, ?, ?)", rows)
                return

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Opens the file for one transaction. If it is damaged, that deletes it."""
        try:
            connection = sqlite3.connect(self.file, timeout=LOCK_WAIT_SECONDS)
            with contextlib.closing(connection), connection:
                connection.text_factory = bytes  # Damage can turn a value into broken text.
                connection.execute("PRAGMA synchronous = OFF")  # All of it can be made again.
                connection.execute(f"CREATE TABLE IF NOT EXISTS {SCHEMA}")
                yield connection
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            # An error without a code is ours, or a message that quotes a garbled schema.
            code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF
            if self._means_damage(code):
                self.file.unlink(missing_ok=True)
                raise _DamagedError from None
            if code == sqlite3.SQLITE_FULL:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.file)) from None
            raise UserError(
                f"The cache's file {self.file} cannot be used: {error}. Free some disk space, "
                "delete that file, or set BCN_KERAS_CACHE to another folder."
            ) from None

    def _means_damage(self, code: int) -> bool:
        if code == sqlite3.SQLITE_READONLY:  # A damaged header can say so of a writable file.
            return os.access(self.file, os.W_OK) and os.access(self.file.parent, os.W_OK)
        return code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)


class _DamagedError(Exception):
    """The table's file was damaged, and has been deleted."""


def holds_table(entry: Path) -> bool:
    """Returns whether a folder holds the file of a `CacheTable`, and not one of a user's own."""
    # Through SQLite, since to open and close the file would drop this process's locks on it.
    address = f"{(entry / TABLE_FILE).absolute().as_uri()}?immutable=1"
    with (
        contextlib.suppress(sqlite3.DatabaseError, UnicodeDecodeError),
        contextlib.closing(sqlite3.connect(f"{address}&mode=ro", uri=True)) as database,
    ):
        schemas = database.execute("SELECT sql FROM sqlite_master").fetchall()
        return (f"CREATE TABLE {SCHEMA}",) in schemas
    return False


def _select(database: sqlite3.Connection, keys: Sequence[bytes]) -> list[Any]:
    """Returns the rows of those `keys` that have one."""
    rows = []
    for some_keys in in_lists(keys, KEYS_PER_QUERY):
        marks = ",".join("?" * len(some_keys))
        query = f"SELECT key, checksum, value FROM cached_values WHERE key IN ({marks})"
        rows += database.execute(query, some_keys).fetchall()
    return rows


def _is_sound(database: sqlite3.Connection) -> bool:
    return database.execute("PRAGMA integrity_check(1)").fetchall() == [(b"ok",)]


def _checksum(key: bytes, value: bytes) -> int:
    return zlib.crc32(value, zlib.crc32(key))


def _fits(checksum: object, key: object, value: object) -> bool:
    """Returns whether a row is as it was written. Damage can change the types of its cells too."""
    return isinstance(key, bytes) and isinstance(value, bytes) and checksum == _checksum(key, value)
