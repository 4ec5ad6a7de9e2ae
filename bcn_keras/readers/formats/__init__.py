"""Readers for the exports of the field's tools, each written to its format's specification."""

from bcn_keras.common.console import some
from bcn_keras.dataset.table import Record
from bcn_keras.readers.formats import (
    camtrap_dp,
    coco,
    cvat,
    darwin_core,
    detectors,
    ecotaxa,
    fiftyone,
    label_studio,
    parquet,
    pascal_voc,
    timelapse,
    webdataset,
    wildlife_insights,
    yolo,
)
from bcn_keras.readers.formats.export import Export, to_listing, to_reading
from bcn_keras.readers.layouts.layout import Location, Reading
from bcn_keras.readers.lists.text import NoLabelsError

# These are tried in order. Each has a `find(location)`, which returns no exports for a file or
# folder in another format.
FORMATS = (
    camtrap_dp,
    wildlife_insights,
    timelapse,
    ecotaxa,
    darwin_core,
    yolo,
    pascal_voc,
    cvat,
    parquet,
    webdataset,
    detectors,
    coco,
    fiftyone,
    label_studio,
)


def read(location: Location) -> Reading | None:
    """Reads the exports that `--data` points at, or returns `None` if there are none.

    In a folder, an export that lacks a column which a flag names is passed over, since the column
    may be another table's.

    Raises:
        NoLabelsError: The location is a single export, and it lacks such a column.
    """
    exports = _find_exports(location)
    options = location.options
    for role, columns in (("label", options.label_column), ("path", options.path_column)):
        if not columns:
            continue
        names = columns.split(",")
        fitting = [export for export in exports if all(map(export.has_column, names))]
        if exports and not fitting and location.path.is_file():
            known = some(exports[0].columns(), 40)
            raise NoLabelsError(f"{location.path}: --{role}_column={columns} is not among {known}.")
        exports = fitting
    return to_reading(location, exports) if exports else None


def list_pictures(location: Location) -> list[Record]:
    """Lists all the pictures of the exports that `--images` points at, if there are any."""
    exports = _find_exports(location) or coco.find_in_folder(location)
    return [record for export in exports for record in to_listing(location, export)]


def _find_exports(location: Location) -> list[Export]:
    """Returns the exports of the first format that recognises the location."""
    for reader in FORMATS:
        exports: list[Export] = reader.find(location)
        if exports:
            return exports
    return []
