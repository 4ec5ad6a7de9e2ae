"""The pictures that passed their check, so that a later run need not open them again."""

import hashlib
import os
import sqlite3
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from bcn_keras.data.dataset import digest_of
from bcn_keras.errors import UserError

VERSION = 3  # Rises when the same file would get another verdict or another copy.
CREATE = "CREATE TABLE IF NOT EXISTS good (stamp BLOB PRIMARY KEY, digest, copy, checksum)"


def stamp(path: str) -> bytes:
    """Names one version of a file: it changes with the file's size and times."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return b""
    version = f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return hashlib.sha256(os.fsencode(os.path.abspath(path) + version)).digest()[:16]


class KnownGood:
    """Under each stamp, the digest of the contents, and the converted copy if there is one.

    What is damaged counts as unknown, be it a copy, a row or the whole table.
    """

    def __init__(self, folder: Path) -> None:
        self._file = folder / f"checked-{VERSION}.sqlite"
        self._table = sqlite3.connect(self._file, timeout=600)
        self._run(CREATE, [()])

    def recall(self, stamp: bytes) -> tuple[str, str] | None:
        query = "SELECT digest, copy, checksum FROM good WHERE stamp = ?"
        for digest, copy, checksum in self._run(query, [(stamp,)]):
            if checksum == _checksum(stamp, digest, copy) and _is_whole(file := os.fsdecode(copy)):
                return digest.decode(), file
        return None

    def add(self, rows: Iterable[tuple[bytes, str, str]]) -> None:
        """Takes (stamp, digest, copy) rows, in one transaction."""
        encoded = [(stamp, digest.encode(), os.fsencode(copy)) for stamp, digest, copy in rows]
        query = "INSERT OR REPLACE INTO good VALUES (?, ?, ?, ?)"
        self._run(query, [(*row, _checksum(*row)) for row in encoded])

    def close(self) -> None:
        self._table.close()

    def _run(self, query: str, arguments: Sequence[tuple[object, ...]]) -> list[tuple[Any, ...]]:
        try:
            with self._table:
                return [row for each in arguments for row in self._table.execute(query, each)]
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise UserError(
                    f"The cache in {self._file.parent} cannot be used: {error}. Delete it, or set "
                    "BCN_KERAS_CACHE to another folder."
                ) from None
        self.close()
        self._file.unlink(missing_ok=True)
        self._table = sqlite3.connect(self._file, timeout=600)
        self._table.execute(CREATE)
        return []


def _checksum(*cells: object) -> int:
    return zlib.crc32(repr(cells).encode())


def _is_whole(copy: str) -> bool:
    """A copy is named by its own digest."""
    if not copy:
        return True
    file = Path(copy)
    return file.is_file() and file.name.startswith(digest_of(file.read_bytes()))
