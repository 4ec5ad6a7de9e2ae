"""Caches what has been found out about a file, for as long as the file stays the same."""

import hashlib
import json
import os
import sqlite3
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from bcn_keras.common.cache import FACTS_TABLE, cache_folder
from bcn_keras.common.errors import UserError

VERSION = 5  # Rises when the same file would get other facts.
CREATE_TABLE = f"CREATE TABLE IF NOT EXISTS {FACTS_TABLE}"


def stamp(path: str) -> bytes:
    """Returns a key for one version of a file, which changes with its path, size and times.

    It is empty if the file cannot be found.
    """
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return b""
    version = f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return hashlib.sha256(os.fsencode(os.path.abspath(path) + version)).digest()[:16]


class FileFacts:
    """A table from stamps to JSON values. A damaged row or table counts as unknown."""

    def __init__(self) -> None:
        self._file = cache_folder("pictures") / f"facts-{VERSION}.sqlite"
        self._connection = self._connect()
        self._execute(CREATE_TABLE, [()])

    def recall(self, stamp: bytes) -> Any:
        """Returns the value that is stored for a stamp, or `None`."""
        rows = self._execute("SELECT json, checksum FROM facts WHERE stamp = ?", [(stamp,)])
        for encoded, checksum in rows:
            if checksum == _checksum(stamp, encoded):
                return json.loads(encoded)
        return None

    def add(self, facts: Mapping[bytes, object]) -> None:
        """Stores a value for each stamp, in one transaction."""
        rows = []
        for stamp, value in facts.items():
            encoded = json.dumps(value).encode()
            rows.append((stamp, encoded, _checksum(stamp, encoded)))
        self._execute("INSERT OR REPLACE INTO facts VALUES (?, ?, ?)", rows)

    def close(self) -> None:
        """Closes the database."""
        self._connection.close()

    def _execute(self, query: str, bindings: Sequence[tuple[object, ...]]) -> list[tuple[Any, ...]]:
        """Runs a query once for each of the `bindings`, in one transaction, and returns all rows.

        A damaged database is replaced by an empty one, and gives no rows.
        """
        try:
            with self._connection:
                return [
                    row for values in bindings for row in self._connection.execute(query, values)
                ]
        except sqlite3.DatabaseError as error:
            primary_code = error.sqlite_errorcode & 0xFF
            if primary_code not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise UserError(
                    f"The cache's file {self._file} cannot be used: {error}. Delete that file, or "
                    "set BCN_KERAS_CACHE to another folder."
                ) from None
        self._replace_damaged_database()
        return []

    def _replace_damaged_database(self) -> None:
        self.close()
        self._file.unlink(missing_ok=True)
        self._connection = self._connect()
        self._connection.execute(CREATE_TABLE)

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(self._file, timeout=600)


def _checksum(*cells: object) -> int:
    return zlib.crc32(repr(cells).encode())
