"""Where the cache lives, and writing that a kill cannot leave half done."""

import contextlib
import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from bcn_keras.errors import UserError

MARK_LENGTH = 2**20  # Room for the header of any number of columns.

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def cache_folder(name: str = "") -> Path:
    """A folder of results that can be made again. `BCN_KERAS_CACHE` moves it."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bcn_keras"
    folder = Path(os.environ.get("BCN_KERAS_CACHE") or default).absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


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
    """A file or a folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def require_replaceable(
    path: Path, mark: str, inputs: Iterable[str | None] = (), flag: str = "output"
) -> None:
    """An output may replace an earlier one, known by the pattern `mark`, and no other file."""
    if path.is_dir():
        raise UserError(f"{path} is a folder. Give another --{flag}.")
    if not path.is_file():
        return
    if any(each and os.path.isfile(each) and path.samefile(each) for each in inputs):
        raise UserError(f"{path} is this command's own input. Give another --{flag}.")
    with path.open(encoding="utf-8", errors="replace") as file:
        if (start := file.read(MARK_LENGTH)) and not re.match(mark, start):
            raise UserError(f"{path} holds something else. Give another --{flag}.")


def size_of(path: Path) -> int:
    """The bytes of a file, or of all in a folder but the hidden ones."""
    return sum(each.stat().st_size for each in (path, *path.rglob("[!.]*")) if each.is_file())


def printable(text: str) -> str:
    """With a question mark for each byte of a file's name that is not UTF-8."""
    return text.encode(errors="replace").decode()


def write_text(target: Path, text: str) -> None:
    with atomic(target, durable=True) as draft:
        draft.write_text(text, encoding="utf-8")


def as_json(contents: object) -> str:
    return json.dumps(contents, indent=1) + "\n"


def write_json(target: Path, contents: object) -> None:
    write_text(target, as_json(contents))
