"""The one cache of results that can be made again.

An entry is a folder that is named by all that decides its contents. Its files appear by rename and
have checksums, so jobs can share it, and what is damaged is made again. The checksums also prove
which folders are entries, since the cache may share its place with a user's own files.
"""

import contextlib
import hashlib
import itertools
import os
import re
import shutil
import time
import zlib
from collections.abc import Callable
from pathlib import Path

from bcn_keras.common.cache_table import TABLE_FILE, holds_table
from bcn_keras.common.console import log, table
from bcn_keras.common.errors import UserError
from bcn_keras.common.files import atomic, remove, size_of
from bcn_keras.common.options import Options, option

CHECKSUM_BYTES = 4  # Bytes.
CHECKSUMS_FILE = ".checksums"
CHECKSUM_LINES = re.compile(rb"([0-9a-f]{8} [^\n]+\n)+")
ENTRY_NAME = re.compile("[0-9a-f]{16}")
DRAFT_NAME = re.compile(r"\.draft-[0-9a-f]{8}")  # An entry that a killed job left half made.
MAX_FILES_TRIED = 8  # In the search for one with a checksum, since the first may be damaged.

CAP_VARIABLE = "BCN_KERAS_CACHE_GB"
DEFAULT_CAP_GB = 100
SHARE_OF_FREE_SPACE = 0.5
IN_USE_SECONDS = 6 * 3600  # A job may still be reading an entry that it asked for so recently.
KINDS = {
    "features": "A backbone's features, and the review's small pictures",
    "engines": "Models, converted for ONNX Runtime",
    "names": "Class names, as a backbone reads them",
    "pictures": "Which pictures can be read",
    "unpacked": "Unpacked archives",
    "copies": "Pictures that are converted or shrunk for training",
    "tfds": "Where each picture lies in a TFDS set",
}
# The other kinds hold pictures that a job reads for days.
CAPPED_KINDS = ("features", "engines", "names")


class CacheOptions(Options):
    """The flags of the `cache` command."""

    TITLE = "Cache"

    clear: bool = option(False, "Delete all that it has written. Do that only while no job runs.")


def cache_folder(name: str = "") -> Path:
    """Makes and returns the cache's folder, or that of one of the `KINDS` inside it.

    The variable `BCN_KERAS_CACHE` moves the cache.
    """
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bcn_keras"
    folder = Path(os.environ.get("BCN_KERAS_CACHE") or default).absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cache_entry(kind: str, *identity: object) -> Path:
    """Returns an entry's folder, which may not exist yet. Asking for it counts as using it.

    Args:
        kind: One of the `KINDS`.
        *identity: All that decides the entry's contents. Its `repr` is hashed to the folder's name.
    """
    folder = cache_folder(kind) / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    with contextlib.suppress(OSError):
        os.utime(folder)
    return folder


def write_checked(path: Path, contents: bytes) -> None:
    """Writes `contents` atomically, followed by their checksum."""
    with atomic(path) as draft:
        draft.write_bytes(contents + zlib.crc32(contents).to_bytes(CHECKSUM_BYTES))


def read_checked(path: Path) -> bytes | None:
    """Returns what `write_checked` wrote, or `None` if the file is missing or damaged."""
    stored = path.read_bytes() if path.is_file() else b""
    contents = stored[:-CHECKSUM_BYTES]
    checksum = int.from_bytes(stored[-CHECKSUM_BYTES:])
    return contents if contents and zlib.crc32(contents) == checksum else None


def cached_folder(folder: Path, fill: Callable[[Path], None]) -> Path:
    """Returns `folder`, with the files that `fill` writes into the folder that it is given.

    `fill` is called only if the folder is missing, or has changed since it was made.
    """
    if folder.exists():
        if is_intact(folder):
            return folder
        remove(folder)
    try:
        with atomic(folder) as draft:
            draft.mkdir()
            fill(draft)
            (draft / CHECKSUMS_FILE).write_bytes(_checksums(draft))
    except OSError:
        if not folder.exists():  # Otherwise another job has just made it.
            raise
    return folder


def is_intact(folder: Path) -> bool:
    """Returns whether a `cached_folder` is there, and as it was made."""
    stored = folder / CHECKSUMS_FILE
    return stored.is_file() and stored.read_bytes() == _checksums(folder)


def _checksums(folder: Path) -> bytes:
    """Returns a line with the checksum and path of each file in a folder, but the hidden ones."""
    lines = []
    for path in sorted(folder.rglob("[!.]*")):
        if path.is_file():
            checksum = 0
            with path.open("rb") as file:
                while block := file.read(2**20):
                    checksum = zlib.crc32(block, checksum)
            lines.append(f"{checksum:08x} {path.relative_to(folder)}\n")
    return os.fsencode("".join(lines))


def max_bytes() -> float:
    """Returns the cap: the most bytes that the entries of the `CAPPED_KINDS` may hold."""
    try:
        return 1e9 * float(os.environ.get(CAP_VARIABLE) or DEFAULT_CAP_GB)
    except ValueError:
        raise UserError(f"{CAP_VARIABLE} must be a number of gigabytes.") from None


def available_cache_bytes() -> float:
    """Returns the bytes that new entries may take, under the cap and the disk's free space."""
    return min(max_bytes(), SHARE_OF_FREE_SPACE * shutil.disk_usage(cache_folder()).free)


def make_room(needed: int) -> None:
    """Deletes the entries that have gone unused the longest, to leave `needed` bytes of the cap."""
    entries = [entry for kind in CAPPED_KINDS for entry in _entries_of(kind)]
    entries.sort(key=os.path.getmtime)
    idle = [entry for entry in entries if time.time() - os.path.getmtime(entry) > IN_USE_SECONDS]
    if not idle:
        return
    sizes = {entry: size_of(entry) for entry in entries}
    for entry in idle:
        if sum(sizes.values()) + needed > max_bytes() or needed > available_cache_bytes():
            with contextlib.suppress(OSError):  # Another job may be doing the same.
                remove(entry)
            del sizes[entry]


def show_cache(clear: bool = False) -> None:
    """Says what the cache holds, and deletes that if asked. All other files stay."""
    entries = {kind: _entries_of(kind) for kind in KINDS}
    rows = [
        (kind, f"{sum(map(size_of, entries[kind])) / 1e9:.2f}", description)
        for kind, description in KINDS.items()
    ]
    log.info(
        "The cache is %s. Features and models are capped at %g GB.",
        cache_folder(),
        max_bytes() / 1e9,
    )
    log.info("%s", table([("Folder", "GB", "Holds"), *rows]))
    if clear:
        for entry in itertools.chain(*entries.values()):
            remove(entry)
        log.info("All of that has been deleted.")


def _entries_of(kind: str) -> list[Path]:
    """Lists what the cache can prove that it wrote into the folder of one of the `KINDS`."""
    entries = []
    for path in (cache_folder() / kind).glob("*"):
        with contextlib.suppress(OSError):  # Another job may have removed it.
            if _is_entry(path):
                entries.append(path)
    return entries


def _is_entry(path: Path) -> bool:
    """Returns whether both a path's name and its contents show that the cache wrote it."""
    if path.is_symlink() or not path.is_dir():
        return False
    if DRAFT_NAME.fullmatch(path.name):
        return True
    if not ENTRY_NAME.fullmatch(path.name):
        return False
    if (path / TABLE_FILE).is_file():
        return holds_table(path)
    if (path / CHECKSUMS_FILE).is_file():
        return bool(CHECKSUM_LINES.match((path / CHECKSUMS_FILE).read_bytes()))
    files = filter(Path.is_file, path.rglob("[!.]*"))
    return any(map(read_checked, itertools.islice(files, MAX_FILES_TRIED)))
