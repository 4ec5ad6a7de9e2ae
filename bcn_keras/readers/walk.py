"""The files under a folder."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from bcn_keras.common.console import log, some
from bcn_keras.common.parallel import for_each_file

PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".gif", ".bmp", ".webp"),
    *(".tif", ".tiff", ".heic", ".heif", ".avif"),
)
NOTE_SUFFIXES = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".xml", ".yaml")
# What operating systems and network drives leave among people's pictures, in lower case.
SYSTEM_LITTER = {
    *("__macosx", "network trash folder", "temporary items", "lost+found", "thumbs.db"),
    *("$recycle.bin", "recycler", "system volume information", "found.000", "desktop.ini"),
    *("#recycle", "#snapshot", "~snapshot", "@eadir", "@tmp", "@recycle", "@recently-snapshot"),
}


def is_picture_name(name: str) -> bool:
    """Returns whether a name or path ends in a picture's suffix."""
    return name.lower().endswith(PICTURE_SUFFIXES)


def find_files(
    folder: Path, skip_locked: bool = False, ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """Yields the files under `folder` in sorted order, without hidden ones and system litter.

    Links are followed, but not back up the tree.

    Args:
        folder: Where to start.
        skip_locked: Whether to pass over a folder that may not be read, instead of failing.
        ancestors: The resolved folders that the recursion has come through.
    """
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):
        return
    if skip_locked and not os.access(folder, os.R_OK):
        return
    entries = [
        entry
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name)
        if not (entry.name.startswith(".") or entry.name.lower() in SYSTEM_LITTER)
    ]
    # Unlike an entry's own test, os.path.isdir does not fail on a link that loops.
    links = [entry.path for entry in entries if entry.is_symlink()]
    is_link_to_folder = dict(zip(links, for_each_file(os.path.isdir, links), strict=True))
    for entry in entries:
        if is_link_to_folder[entry.path] if entry.is_symlink() else entry.is_dir():
            yield from find_files(folder / entry.name, skip_locked, ancestors | {real})
        else:
            yield folder / entry.name


def find_pictures(folder: Path) -> Iterator[Path]:
    """Yields the files under `folder` that have a picture's suffix, in sorted order."""
    return (path for path in find_files(folder) if is_picture_name(path.name))


def log_skipped_files(files: Sequence[Path], root: Path) -> None:
    """Logs which of `files` are not taken for pictures. It warns if some may be, such as .CR2."""
    expected = (*PICTURE_SUFFIXES, ".xmp")  # A sidecar belongs to its picture.
    skipped = [file.relative_to(root) for file in files if not file.name.lower().endswith(expected)]
    if not skipped:
        return
    possible_pictures = [
        path for path in skipped if len(path.parts) > 1 and path.suffix.lower() not in NOTE_SUFFIXES
    ]
    suffixes = sorted({path.suffix.lower() or "none" for path in skipped})
    log.log(
        logging.WARNING if possible_pictures else logging.INFO,
        "Passed over, since no picture has such a suffix (%s): %s.",
        some(suffixes, 10),
        some(list(dict.fromkeys(possible_pictures + skipped))),
    )
