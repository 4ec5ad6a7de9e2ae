"""The pictures that passed their check, so that a later run need not open them again."""

import hashlib
import os
import sqlite3
from collections.abc import Iterable
from pathlib import Path

VERSION = 2  # Rises when the same file would get another verdict or another copy.


def stamp(path: str) -> bytes:
    """Names one version of a file: it changes with the file's size and times."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return b""
    version = f" {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return hashlib.sha256(os.fsencode(os.path.abspath(path) + version)).digest()[:16]


class KnownGood:
    """Under each stamp, the digest of the contents, and the converted copy if there is one."""

    def __init__(self, folder: Path) -> None:
        self._table = sqlite3.connect(folder / f"checked-{VERSION}.sqlite", timeout=600)
        self._table.execute(
            "CREATE TABLE IF NOT EXISTS good (stamp BLOB PRIMARY KEY, digest, copy)"
        )

    def recall(self, stamp: bytes) -> tuple[str, str] | None:
        query = "SELECT digest, copy FROM good WHERE stamp = ?"
        for digest, copy in self._table.execute(query, [stamp]):
            if not copy or os.path.exists(copy):
                return digest, copy
        return None

    def add(self, rows: Iterable[tuple[bytes, str, str]]) -> None:
        """Takes (stamp, digest, copy) rows, in one transaction."""
        with self._table:
            self._table.executemany("INSERT OR REPLACE INTO good VALUES (?, ?, ?)", rows)

    def close(self) -> None:
        self._table.close()
