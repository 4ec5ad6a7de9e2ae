"""One reader for each layout, and the choice between them."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from bcn_keras.console import log, some
from bcn_keras.data.dataset import Dataset, Record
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
    tfds,
    tiny_imagenet,
)
from bcn_keras.data.sources.archive import Archive
from bcn_keras.data.sources.layout import LAYOUT_FLAGS, OnConflict, Reading, Request
from bcn_keras.data.sources.names import look_like_splits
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


def read_dataset(settings: DataSettings, on_conflict: OnConflict | None = None) -> Dataset:
    """Lists the pictures of `settings.data`, without opening any, and says how it read them."""
    reading = _read_data(settings, on_conflict)
    dataset, layout = Dataset.from_records(reading.records), reading.layout
    if look_like_splits(dataset.class_names) and not (
        settings.label_column or settings.class_depth
    ):
        raise UserError(
            f"--data={settings.data}, read as {layout}, has the classes "
            f"{some(dataset.class_names)}, which look like splits. Put a folder for each class "
            "inside them, or give a CSV file of paths and labels. If they are the classes, say so "
            "with --class_depth for folders or --label_column for a file."
        )
    if settings.imbalance_ratio > 1 and dataset.counts().any():
        dataset = cut_long_tail(dataset, settings.imbalance_ratio, settings.imbalance_seed)
        layout += ", cut to a long tail"
    log.info("%s", printable(f"Read {settings.data} as {layout}.\n{_summary(dataset)}"))
    given = [
        name for name in LAYOUT_FLAGS if getattr(settings, name) != getattr(DataSettings, name)
    ]
    if idle := [f"--{name}" for name in given if name not in reading.flags]:
        log.warning("No effect on data in this layout: %s.", ", ".join(idle))
    return dataset


def _summary(dataset: Dataset) -> str:
    counts = dataset.counts() if dataset.counts().any() else np.bincount(dataset.labels)
    classes = [f"{name} ({n:,})" for name, n in zip(dataset.class_names, counts, strict=True)]
    return f"{dataset.describe()}\nClasses: {some(classes, CLASSES_SHOWN)}."


def _read_data(settings: DataSettings, on_conflict: OnConflict | None) -> Reading:
    if not settings.data:
        raise UserError("--data is missing. Give it a folder of class folders, or a CSV file.")
    if settings.data.startswith(tfds.PREFIX):
        records = tfds.read_tfds(settings.data.removeprefix(tfds.PREFIX))
        return Reading("a set of TensorFlow Datasets", records)
    path = Path(settings.data).expanduser().absolute()
    if not packed.is_packed(path):
        return _read(Request.of(path, settings, on_conflict))
    folder = packed.unpack(path)
    reading = _read(Request.of(folder, settings, on_conflict))
    records = [
        each._replace(archive=(str(path), os.path.relpath(each.path, folder)))
        if Path(each.path).is_relative_to(folder)
        else each
        for each in reading.records
    ]
    return reading._replace(records=records)


def unpacked(records: Sequence[Record]) -> list[Record]:
    """With the pictures of archives in the cache again, for as long as the archives are there."""
    folders = {}
    for source in {each.archive[0] for each in records if each.archive}:
        if source.startswith(tfds.PREFIX):
            folders[source] = Path(tfds.read_tfds(source.removeprefix(tfds.PREFIX))[0].path).parent
        elif os.path.isfile(source):
            folders[source] = packed.unpack(Path(source))
    return [
        each._replace(path=str(folders[each.archive[0]] / each.archive[1]))
        if each.archive and each.archive[0] in folders
        else each
        for each in records
    ]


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
