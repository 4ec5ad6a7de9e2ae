"""What the field's own tools export: one reader for each, by its specification."""

from bcn_keras.common.console import some
from bcn_keras.dataset.table import Record
from bcn_keras.readers.formats import (
    camtrap_dp,
    coco,
    darwin_core,
    detectors,
    ecotaxa,
    label_studio,
    parquet,
    pascal_voc,
    timelapse,
    wildlife_insights,
    yolo,
)
from bcn_keras.readers.formats.export import Export, to_listing, to_reading
from bcn_keras.readers.layouts.layout import Location, Reading
from bcn_keras.readers.lists.text import NoLabelsError

# Each has a `find(location)`, which gives no exports for a file or folder that is not its own.
FORMATS = (
    *(camtrap_dp, wildlife_insights, timelapse, ecotaxa, darwin_core),
    *(yolo, pascal_voc, parquet, detectors, coco, label_studio),
)


def read(location: Location) -> Reading | None:
    """For `--data`. In a folder, a column that the export lacks may be another table's."""
    exports, options = _exports(location), location.options
    for flag, named in (("label", options.label_column), ("path", options.path_column)):
        fitting = [x for x in exports if not named or all(map(x.has, named.split(",")))]
        if exports and not fitting and location.path.is_file():
            columns = some(exports[0].columns(), 40)
            raise NoLabelsError(f"{location.path}: --{flag}_column={named} is not among {columns}.")
        exports = fitting
    return to_reading(location, exports) if exports else None


def list_pictures(location: Location) -> list[Record]:
    """For `--images`: all the pictures of an export, and none if it is no export."""
    exports = _exports(location) or coco.find_in_folder(location)
    return [each for export in exports for each in to_listing(location, export)]


def _exports(location: Location) -> list[Export]:
    return next(filter(None, (each.find(location) for each in FORMATS)), [])
