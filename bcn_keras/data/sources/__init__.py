"""One reader for each layout, and the choice between them."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from bcn_keras.console import log, some
from bcn_keras.data.index import Index
from bcn_keras.data.long_tail import cut_long_tail
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import (
    aircraft,
    cars,
    coco,
    cub,
    dtd,
    folders,
    inaturalist,
    label_files,
    label_studio,
    manifest,
    packed,
    places365,
    tiny_imagenet,
)
from bcn_keras.data.sources.archive import Archive
from bcn_keras.data.sources.layout import LAYOUT_FLAGS, OnConflict, Reading, Request
from bcn_keras.data.sources.names import look_like_splits
from bcn_keras.data.sources.tfds import read_tfds
from bcn_keras.errors import UserError
from bcn_keras.files import printable

ARCHIVES: tuple[Archive, ...] = (
    aircraft.ARCHIVE,
    cars.ARCHIVE,
    cub.ARCHIVE,
    dtd.ARCHIVE,
    inaturalist.ARCHIVE,
    places365.ARCHIVE,
    tiny_imagenet.ARCHIVE,
)
# The first reader that gives a reading wins. Each gives `None` for what is not its layout.
LAYOUTS: dict[str, tuple[Callable[[Request], Reading | None], ...]] = {
    "file": (coco.read, label_studio.read, manifest.read),
    "folder": (
        *(archive.read for archive in ARCHIVES),
        lambda request: label_files.read(request, _read),
        folders.read,
    ),
}
CLASSES_SHOWN = 8


class NotDownloadedError(UserError):
    """A benchmark is missing from the place where its recipe looks."""

    def __init__(self, archive: Archive, path: Path) -> None:
        super().__init__(
            f"{archive.name} is not in {path}. Download {archive.download}, and unpack them "
            "there. If you have it elsewhere, give --data=FOLDER."
        )
        self.archive = archive


def read_index(settings: DataSettings, on_conflict: OnConflict | None = None) -> Index:
    """Lists the pictures of `settings.data`, without opening any, and says how it read them."""
    reading = _read_data(settings, on_conflict)
    index, layout = Index.from_records(reading.records), reading.layout
    if look_like_splits(index.class_names) and not (settings.label_column or settings.class_depth):
        raise UserError(
            f"--data={settings.data}, read as {layout}, has the classes "
            f"{some(index.class_names)}, which look like splits. Put a folder for each class "
            "inside them, or give a CSV file of paths and labels. If they are the classes, say so "
            "with --class_depth for folders or --label_column for a file."
        )
    if settings.imbalance_ratio > 1 and index.counts().any():
        index = cut_long_tail(index, settings.imbalance_ratio, settings.imbalance_seed)
        layout += ", cut to a long tail"
    log.info("%s", printable(f"Read {settings.data} as {layout}.\n{_summary(index)}"))
    given = [
        name for name in LAYOUT_FLAGS if getattr(settings, name) != getattr(DataSettings, name)
    ]
    if idle := [f"--{name}" for name in given if name not in reading.flags]:
        log.warning("No effect on data in this layout: %s.", ", ".join(idle))
    return index


def _summary(index: Index) -> str:
    counts = index.counts() if index.counts().any() else np.bincount(index.labels)
    classes = [f"{name} ({n:,})" for name, n in zip(index.class_names, counts, strict=True)]
    return f"{index.describe()}\nClasses: {some(classes, CLASSES_SHOWN)}."


def _read_data(settings: DataSettings, on_conflict: OnConflict | None) -> Reading:
    if not settings.data:
        raise UserError("--data is missing. Give it a folder of class folders, or a CSV file.")
    if settings.data.startswith("tfds:"):
        return Reading(
            "a set of TensorFlow Datasets", read_tfds(settings.data.removeprefix("tfds:"))
        )
    path = Path(settings.data).expanduser().absolute()
    if packed.is_packed(path):
        path = packed.unpack(path)
    return _read(Request.of(path, settings, on_conflict))


def _read(request: Request) -> Reading:
    path = request.path
    for read in LAYOUTS["file"] if path.is_file() else LAYOUTS["folder"] if path.is_dir() else ():
        if (reading := read(request)) and reading.records:
            return reading
    for archive in ARCHIVES:
        if path.parts[-2:] == ("data", archive.folder):
            raise NotDownloadedError(archive, path)
    problem = "holds no class folders with pictures" if path.is_dir() else "does not exist"
    raise UserError(
        f"--data={request.settings.data} {problem}. Give a folder with one subfolder of pictures "
        "for each class, or a CSV file."
    )
