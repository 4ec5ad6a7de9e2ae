"""A .zip or .tar as `--data`. It is unpacked into the cache, once."""

import contextlib
import functools
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from bcn_keras.console import caveat, progress, some
from bcn_keras.data.known_good import stamp
from bcn_keras.errors import UserError, first_line
from bcn_keras.files import cache_folder, cached_folder

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_BYTES = 20 * 1024**3
MAX_FILES = 1_000_000
# zipfile raises RuntimeError for a password, and for a compression that it lacks.
DAMAGED = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


class Member(NamedTuple):
    """Anything but a folder. A link or a device has nothing to `open`."""

    name: str
    size: int
    open: Callable[[], Any] | None


def is_packed(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and path.is_file()


def unpack(path: Path) -> Path:
    """The folder with its plain files. All names and sizes are checked before any is written."""

    def fill(folder: Path) -> None:
        with _members(path) as members:
            _write(_checked(path, members, folder.parent), folder)

    try:
        return cached_folder(cache_folder("unpacked") / stamp(str(path)).hex(), fill)
    except (*DAMAGED, OSError) as error:
        raise UserError(
            f"{path} cannot be unpacked: {first_line(error)}. Download it again, or unpack it "
            "yourself and give the folder as --data."
        ) from None


@contextlib.contextmanager
def _members(path: Path) -> Iterator[Iterator[Member]]:
    if path.suffix.lower() == ".zip":
        with _open_zip(path) as zipped:
            yield (
                Member(m.filename, m.file_size, functools.partial(zipped.open, m))
                for m in zipped.infolist()
                if not m.filename.endswith(("/", "\\"))
            )
    else:
        with tarfile.open(path) as tar:
            yield (
                Member(
                    m.name, m.size, functools.partial(tar.extractfile, m) if m.isfile() else None
                )
                for m in tar
                if not m.isdir()
            )


def _open_zip(path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(path, metadata_encoding="utf-8")  # macOS does not declare it.
    except UnicodeDecodeError:
        return zipfile.ZipFile(path)


def _checked(path: Path, members: Iterator[Member], cache: Path) -> list[Member]:
    checked, size = list[Member](), 0
    for member in members:
        name = PureWindowsPath(member.name)  # It divides at either slash, and knows drives.
        if name.anchor or ".." in name.parts:
            raise UserError(
                f"{path} holds {member.name}, which would land outside its folder. Nothing was "
                "unpacked. Pack the folder again, from inside it."
            )
        checked.append(member)
        size += member.size
        if size > MAX_BYTES or len(checked) > MAX_FILES:
            raise UserError(
                f"{path} is over the limit of {MAX_BYTES // 1024**3} GB or {MAX_FILES:,} files "
                "when unpacked. Unpack it yourself, and give the folder as --data."
            )
    if size > shutil.disk_usage(cache).free:
        raise UserError(
            f"{path} unpacks to {size / 1024**3:.1f} GB, and {cache} has less room. Set "
            "BCN_KERAS_CACHE to a folder on another disk."
        )
    if links := [member.name for member in checked if not member.open]:
        caveat(f"Left out of {path}, since they are links or devices: {some(links)}.")
    return checked


def _write(members: list[Member], folder: Path) -> None:
    for member in progress("Unpacking", len(members), "files", iterable=members):
        if member.open:
            target = folder.joinpath(*PureWindowsPath(member.name).parts)
            target.parent.mkdir(parents=True, exist_ok=True)
            with member.open() as source, target.open("wb") as file:
                shutil.copyfileobj(source, file)
