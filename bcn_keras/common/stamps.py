"""What has been found out about a file, kept for as long as the file stays the same."""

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
CREATE = f"CREATE TABLE IF NOT EXISTS {FACTS_TABLE}"


def stamp(path: str) -> bytes:
    """Names one version of a file: it changes with the file's size and times."""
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
        self._table = sqlite3.connect(self._file, timeout=600)
        self._run(CREATE, [()])

    def recall(self, stamp: bytes) -> Any:
        rows = self._run("SELECT json, checksum FROM facts WHERE stamp = ?", [(stamp,)])
        return next((json.loads(x) for x, sum_ in rows if sum_ == _checksum(stamp, x)), None)

    def add(self, facts: Mapping[bytes, object]) -> None:
        """In one transaction."""
        rows = ((stamp, json.dumps(value).encode()) for stamp, value in facts.items())
        self._run(
            "INSERT OR REPLACE INTO facts VALUES (?, ?, ?)", [(*x, _checksum(*x)) for x in rows]
        )

    def close(self) -> None:
        self._table.close()

    def _run(self, query: str, arguments: Sequence[tuple[object, ...]]) -> list[tuple[Any, ...]]:
        try:
            with self._table:
                return [row for each in arguments for row in self._table.execute(query, each)]
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise UserError(
                    f"The cache's file {self._file} cannot be used: {error}. Delete that file, or "
                    "set BCN_KERAS_CACHE to another folder."
                ) from None
        self.close()
        self._file.unlink(missing_ok=True)
        self._table = sqlite3.connect(self._file, timeout=600)
        self._table.execute(CREATE)
        return []


def _checksum(*cells: object) -> int:
    return zlib.crc32(repr(cells).encode())
