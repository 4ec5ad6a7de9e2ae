"""Helpers for files, above all atomic writes, which a kill cannot leave half done."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def atomic(target: Path, durable: bool = False) -> Iterator[Path]:
    """Gives a hidden path to write a file or folder to, and renames it to `target` at the end.

    A `durable` file reaches the disk before the rename, so it outlasts a power cut too.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".draft-{uuid.uuid4().hex[:8]}{target.suffix}")
    try:
        yield draft
        if durable:
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.errno:
            error.filename = str(target)  # The draft's name would tell a user nothing.
        raise
    finally:
        remove(draft)


def remove(path: Path) -> None:
    """Deletes a file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def file_digest(path: Path) -> str:
    """Returns the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def size_of(path: Path) -> int:
    """Returns the bytes of a file, or of all the files in a folder but the hidden ones."""
    return sum(file.stat().st_size for file in (path, *path.rglob("[!.]*")) if file.is_file())


def printable(text: str) -> str:
    """Replaces each byte of a file's name that is not UTF-8 with a question mark."""
    return text.encode(errors="replace").decode()


def write_text(target: Path, text: str) -> None:
    """Writes UTF-8 text atomically and durably."""
    with atomic(target, durable=True) as draft:
        draft.write_text(text, encoding="utf-8")


def as_json(contents: object) -> str:
    """Returns the text that `write_json` writes."""
    return json.dumps(contents, indent=1) + "\n"


def write_json(target: Path, contents: object) -> None:
    """Writes indented JSON atomically and durably."""
    write_text(target, as_json(contents))
