"""The files under a folder."""

import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from bcn_keras.common.console import log, some

PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".gif", ".bmp", ".webp"),
    *(".tif", ".tiff", ".heic", ".heif", ".avif"),
)
NOTE_SUFFIXES = (".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xlsx", ".xml", ".yaml")
# What operating systems and network drives leave among people's pictures, in lower case.
LITTER = {
    *("__macosx", "network trash folder", "temporary items", "lost+found", "thumbs.db"),
    *("$recycle.bin", "recycler", "system volume information", "found.000", "desktop.ini"),
    *("#recycle", "#snapshot", "~snapshot", "@eadir", "@tmp", "@recycle", "@recently-snapshot"),
}


def is_picture_name(name: str) -> bool:
    return name.lower().endswith(PICTURE_SUFFIXES)


def find_files(
    folder: Path, skip_locked: bool = False, ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """The files under `folder`, sorted. Links are followed, but not back up the tree."""
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):
        return
    if skip_locked and not os.access(folder, os.R_OK):
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name.lower() in LITTER:
            continue
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from find_files(folder / entry.name, skip_locked, ancestors | {real})
        else:
            yield folder / entry.name


def find_pictures(folder: Path) -> Iterator[Path]:
    return (path for path in find_files(folder) if is_picture_name(path.name))


def name_passed_over(files: Sequence[Path], root: Path) -> None:
    """Says which of `files` are not taken for pictures. It warns if some may be, such as .CR2."""
    is_expected = (*PICTURE_SUFFIXES, ".xmp")  # A sidecar belongs to its picture.
    others = [x.relative_to(root) for x in files if not x.name.lower().endswith(is_expected)]
    if not others:
        return
    unknown = [p for p in others if len(p.parts) > 1 and p.suffix.lower() not in NOTE_SUFFIXES]
    suffixes = sorted({path.suffix.lower() or "none" for path in others})
    log.log(
        logging.WARNING if unknown else logging.INFO,
        "Passed over, since no picture has such a suffix (%s): %s.",
        some(suffixes, 10),
        some(list(dict.fromkeys(unknown + others))),
    )
