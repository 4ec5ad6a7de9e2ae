"""A .zip or .tar as `--data`. It is unpacked into the cache, once."""

import contextlib
import lzma
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath

from bcn_keras.common.cache import cache_entry, cached_folder
from bcn_keras.common.console import caveat, progress, some
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.stamps import stamp
from bcn_keras.readers.questions import QuestionError, flag, values_in

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_BYTES = 20 * 1024**3
MAX_FILES = 1_000_000
# zipfile raises RuntimeError for a password, and for a compression that it lacks.
DAMAGED = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, EOFError, RuntimeError)


def is_packed(path: Path) -> bool:
    return path.name.lower().endswith(SUFFIXES) and path.is_file()


def holding(path: Path) -> Path | None:
    """The archive that `path` is, or leads into, as set.zip/labels.csv does."""
    return next(filter(is_packed, (path, *path.parents)), None)


def opened(path: Path) -> Path:
    """Where it lies once any archive on the way is unpacked."""
    archive = holding(path)
    return unpack(archive) / path.relative_to(archive) if archive else path


@contextlib.contextmanager
def naming(archive: Path, folder: Path) -> Iterator[None]:
    """Errors speak of the user's archive, and not of its `folder` in the cache."""

    def named(text: str) -> str:
        return text.replace(str(folder), str(archive))

    def pasted(flags: str) -> str:
        return " ".join(flag(name, named(value)) for name, value in values_in(flags).items())

    try:
        yield
    except QuestionError as asked:
        choices = {pasted(flags): own for flags, own in asked.choices.items()}
        raise QuestionError(named(asked.problem), choices) from None
    except UserError as error:
        error.args = (named(str(error)),)
        raise


def unpack(path: Path) -> Path:
    """The folder with its plain files. All names and sizes are checked before any is written."""
    fill = _unzip if path.suffix.lower() == ".zip" else _untar
    try:
        return cached_folder(cache_entry("unpacked", stamp(str(path))), lambda x: fill(path, x))
    except (*DAMAGED, OSError) as error:
        raise UserError(
            f"{path} cannot be unpacked: {first_line(error)}. Download it again, or unpack it "
            "yourself and give the folder as --data."
        ) from None


def _unzip(path: Path, folder: Path) -> None:
    try:
        zipped = zipfile.ZipFile(path, metadata_encoding="utf-8")  # macOS does not declare it.
    except UnicodeDecodeError:
        zipped = zipfile.ZipFile(path)
    with zipped:
        members = zipped.infolist()
        _require_safe(path, ((each.filename, each.file_size) for each in members), folder)
        for each in progress("Unpacking", len(members), "files", iterable=members):
            each.filename = each.filename.replace("\\", "/")  # As some tools on Windows write.
            zipped.extract(each, folder)


def _untar(path: Path, folder: Path) -> None:
    with tarfile.open(path) as tar:
        _require_safe(path, ((each.name, each.size) for each in tar), folder)
        if links := [each.name for each in tar if not (each.isfile() or each.isdir())]:
            caveat(f"Left out of {path}, since they are links or devices: {some(links)}.")
        files = [each for each in tar if each.isfile()]
        members = progress("Unpacking", len(files), "files", iterable=files)
        tar.extractall(folder, members, filter="data")


def _require_safe(path: Path, members: Iterable[tuple[str, int]], folder: Path) -> None:
    """Takes each member's name and size. The libraries would rename a stray one in silence."""
    total = 0
    for count, (name, size) in enumerate(members, start=1):
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise UserError(
                f"{path} holds {name}, which would land outside its folder. Nothing was "
                "unpacked. Pack the folder again, from inside it."
            )
        if (total := total + size) > MAX_BYTES or count > MAX_FILES:
            raise UserError(
                f"{path} is over the limit of {MAX_BYTES // 1024**3} GB or {MAX_FILES:,} files "
                "when unpacked. Unpack it yourself, and give the folder as --data."
            )
    if total > shutil.disk_usage(folder).free:
        raise UserError(
            f"{path} unpacks to {total / 1024**3:.1f} GB, and {folder.parent} has less room. Set "
            "BCN_KERAS_CACHE to a folder on another disk."
        )
