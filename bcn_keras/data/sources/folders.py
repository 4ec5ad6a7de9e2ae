"""Class folders, at any depth, with or without `train/`, `val/` and `test/` above them."""

import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bcn_keras.console import log, some
from bcn_keras.data.index import SPLIT_NAMES, Record, class_name

PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".gif", ".bmp", ".webp"),
    *(".tif", ".tiff", ".heic", ".heif", ".avif"),
)
# What operating systems and network drives leave among people's pictures.
LITTER = ("__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def find_pictures(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The pictures under `folder`, sorted. Links are followed, but not back up the tree."""
    real = folder.resolve()
    if any(ancestor.is_relative_to(real) for ancestor in ancestors):
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.startswith(".") or entry.name in LITTER:
            continue
        if os.path.isdir(entry):
            yield from find_pictures(Path(entry), ancestors | {real})
        elif entry.name.lower().endswith(PICTURE_SUFFIXES):
            yield Path(entry)


def read_folders(root: Path) -> list[Record]:
    """A picture's class is the folder that holds it."""
    places = {path: path.parts[len(root.parts) : -1] for path in find_pictures(root)}
    # A folder named "train" with no class folders inside is a class: one of vehicles, say.
    has_splits = any(len(at) > 1 and at[0].lower() in SPLIT_NAMES for at in places.values())

    rows, unlabelled = [], []
    for path, place in places.items():
        split = SPLIT_NAMES.get(place[0].lower()) if has_splits and place else "train"
        folders = tuple(map(class_name, place[1:] if has_splits else place))
        if split and folders:
            rows.append((str(path), folders, split))
        else:
            unlabelled.append(path.relative_to(root))
    if unlabelled and rows:
        where = "a class folder of train/, val/ or test/" if has_splits else "a class folder"
        log.warning("Left out, since they are not in %s: %s.", where, some(unlabelled))

    # Folders of one name under different parents are different classes, named by their paths.
    namesakes = Counter((folders[-1], split) for folders, split in {row[1:] for row in rows})
    shared = {name for (name, _), count in namesakes.items() if count > 1}
    return [
        Record(path, "/".join(folders) if folders[-1] in shared else folders[-1], split)
        for path, folders, split in rows
    ]
