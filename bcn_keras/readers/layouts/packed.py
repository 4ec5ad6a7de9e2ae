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
from bcn_keras.readers.questions import QuestionError, format_flag, parse_flags

SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")
MAX_BYTES = 20 * 1024**3
MAX_FILES = 1_000_000
# zipfile raises RuntimeError for a password, and for a compression that it lacks.
ARCHIVE_ERRORS = (
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
)


def is_archive(path: Path) -> bool:
    """Returns whether `path` is a file with the suffix of a .zip or .tar archive."""
    return path.name.lower().endswith(SUFFIXES) and path.is_file()


def find_archive(path: Path) -> Path | None:
    """Returns the archive that `path` is, or leads into, as set.zip/labels.csv does."""
    return next(filter(is_archive, (path, *path.parents)), None)


def unpacked_path(path: Path) -> Path:
    """Unpacks any archive on the way to `path`, and returns where `path` then lies."""
    archive = find_archive(path)
    return unpack(archive) / path.relative_to(archive) if archive else path


@contextlib.contextmanager
def errors_naming(archive: Path, folder: Path) -> Iterator[None]:
    """Makes errors speak of the user's `archive`, and not of its `folder` in the cache."""

    def rewrite(text: str) -> str:
        return text.replace(str(folder), str(archive))

    def rewrite_flags(flags: str) -> str:
        # They are quoted afresh, since the archive's path may need it.
        return " ".join(
            format_flag(name, rewrite(value)) for name, value in parse_flags(flags).items()
        )

    try:
        yield
    except QuestionError as question:
        choices = {rewrite_flags(flags): classes for flags, classes in question.choices.items()}
        raise QuestionError(rewrite(question.problem), choices) from None
    except UserError as error:
        error.args = (rewrite(str(error)),)
        raise


def unpack(path: Path) -> Path:
    """Unpacks an archive's plain files into the cache, once, and returns their folder.

    All names and sizes are checked before any file is written.
    """
    extract = _unzip if path.suffix.lower() == ".zip" else _untar
    try:
        folder = cache_entry("unpacked", stamp(str(path)))
        return cached_folder(folder, lambda draft: extract(path, draft))
    except (*ARCHIVE_ERRORS, OSError) as error:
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
        _require_safe(path, ((member.filename, member.file_size) for member in members), folder)
        for member in progress("Unpacking", len(members), "files", iterable=members):
            member.filename = member.filename.replace("\\", "/")  # As some tools on Windows write.
            zipped.extract(member, folder)


def _untar(path: Path, folder: Path) -> None:
    with tarfile.open(path) as tar:
        _require_safe(path, ((member.name, member.size) for member in tar), folder)
        links = [member.name for member in tar if not (member.isfile() or member.isdir())]
        if links:
            caveat(f"Left out of {path}, since they are links or devices: {some(links)}.")
        files = [member for member in tar if member.isfile()]
        members = progress("Unpacking", len(files), "files", iterable=files)
        tar.extractall(folder, members, filter="data")


def _require_safe(path: Path, members: Iterable[tuple[str, int]], folder: Path) -> None:
    """Refuses an archive that is too large, or has a member that would land outside `folder`.

    The libraries would rename such a member in silence.

    Args:
        path: The archive, for messages.
        members: Each member's name and unpacked size.
        folder: Where it is to be unpacked.
    """
    total = 0
    for count, (name, size) in enumerate(members, start=1):
        if PureWindowsPath(name).anchor or ".." in PureWindowsPath(name).parts:
            raise UserError(
                f"{path} holds {name}, which would land outside its folder. Nothing was "
                "unpacked. Pack the folder again, from inside it."
            )
        total += size
        if total > MAX_BYTES or count > MAX_FILES:
            raise UserError(
                f"{path} is over the limit of {MAX_BYTES // 1024**3} GB or {MAX_FILES:,} files "
                "when unpacked. Unpack it yourself, and give the folder as --data."
            )
    if total > shutil.disk_usage(folder).free:
        raise UserError(
            f"{path} unpacks to {total / 1024**3:.1f} GB, and {folder.parent} has less room. Set "
            "BCN_KERAS_CACHE to a folder on another disk."
        )
