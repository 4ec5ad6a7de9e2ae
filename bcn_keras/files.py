"""Where the cache lives, writing that a kill cannot leave half done, and noticing damage."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

CHECKSUM = 4  # Bytes.
SEAL = ".checksums"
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


def with_checksum(contents: bytes) -> bytes:
    return contents + zlib.crc32(contents).to_bytes(CHECKSUM)


def read_checked(path: Path) -> bytes | None:
    """What was written `with_checksum`. `None` if the file is missing or damaged."""
    try:
        stored = path.read_bytes()
    except FileNotFoundError:
        return None
    contents = stored[:-CHECKSUM]
    return contents if contents and stored == with_checksum(contents) else None


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def cached_folder(folder: Path, fill: Callable[[Path], None]) -> Path:
    """`folder` as `fill` made it, now or earlier. One that has changed since is made again."""
    if folder.exists():
        if is_intact(folder):
            return folder
        remove(folder)
    try:
        with atomic(folder) as draft:
            draft.mkdir()
            fill(draft)
            (draft / SEAL).write_bytes(_checksums(draft))
    except OSError:
        if not folder.exists():  # Otherwise another job has just made it.
            raise
    return folder


def is_intact(folder: Path) -> bool:
    """Whether a `cached_folder` is there, and as it was made."""
    return (folder / SEAL).is_file() and (folder / SEAL).read_bytes() == _checksums(folder)


def _checksums(folder: Path) -> bytes:
    lines = []
    for path in sorted(folder.rglob("[!.]*")):
        if path.is_file():
            checksum = 0
            with path.open("rb") as file:
                while block := file.read(2**20):
                    checksum = zlib.crc32(block, checksum)
            lines.append(f"{checksum:08x} {path.relative_to(folder)}\n")
    return os.fsencode("".join(lines))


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
