"""`--images`, and what a Python caller gives in its place: pictures without labels."""

import glob
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.common.outputs import unedited_outputs_in
from bcn_keras.common.parallel import for_each_file
from bcn_keras.dataset.pictures import Picture
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.images.boxes import Box
from bcn_keras.readers import formats
from bcn_keras.readers.detections import with_detections
from bcn_keras.readers.formats import detectors
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.columns import find_box_columns, find_columns
from bcn_keras.readers.lists.paths import Locator, paths_in, picture_folder
from bcn_keras.readers.lists.rows import cell_at
from bcn_keras.readers.lists.tabular import find_table, is_heading
from bcn_keras.readers.lists.text import read_lines
from bcn_keras.readers.options import DataOptions, ImagesOptions
from bcn_keras.readers.walk import is_picture_name, log_skipped_files

Images: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | Iterable[Any]

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".list", ".lst")
LIST_SUFFIXES = (
    *(*TEXT_SUFFIXES, ".csv.gz", ".xlsx", ".jsonl", ".json", ".yaml", ".yml"),
    *(".parquet", "annotations.xml"),
)


def iterate_pictures(images: Images, is_deep: bool = False) -> Iterator[Picture]:
    """Yields the pictures in whatever a Python caller has given, however deeply it is nested.

    A path that names no file is yielded too, and gets its error later.

    Args:
        images: A picture, a batch of them as an array, a folder, a pattern, a file that lists
            pictures, or an iterable of any of those.
        is_deep: Whether the run has a `value_range`, by which arrays are then read.
    """
    if isinstance(images, str | os.PathLike):
        yield from _expand_path(os.fspath(images))
        return
    if isinstance(images, Record | Image.Image | bytes):
        yield images
        return
    if hasattr(images, "shape"):
        array = np.asarray(images)
        if array.dtype.kind in "uif":
            batch = array if array.ndim == 4 else [array]
            for pixels in batch:
                yield _as_picture_array(pixels, is_deep)
            return
    if not isinstance(images, Iterable):
        raise UserError(
            f"A picture must be a path, bytes, a PIL picture or an array, "
            f"not {type(images).__name__}."
        )
    item: Any
    for item in images:
        yield from iterate_pictures(item, is_deep)


def _expand_path(path: str) -> Sequence[Picture]:
    """Returns the pictures of a folder, a list or a pattern, and any other path by itself."""
    if _is_folder_or_list(os.path.expanduser(path)) or "*" in path:
        return list_images(ImagesOptions(path))
    return [path]


def _is_folder_or_list(path: str) -> bool:
    return os.path.isdir(path) or (path.lower().endswith(LIST_SUFFIXES) and os.path.isfile(path))


def _as_picture_array(array: np.ndarray, is_deep: bool) -> np.ndarray:
    """Returns the array as (height, width, channels) of bytes, or of a deep picture's samples."""
    has_channels = array.ndim == 3 and array.shape[2] in (1, 3, 4)
    if not array.size or not (array.ndim == 2 or has_channels):
        raise UserError(f"A picture's shape must be (height, width, channels), not {array.shape}.")
    array = np.atleast_3d(array)
    if is_deep or array.dtype == np.uint8 or (array.dtype == np.uint16 and array.max() > 255):
        return array
    if array.dtype.kind == "f" and array.max() <= 1:
        array = 255 * array
    if not (array.min() >= 0 and array.max() < 255.5):
        raise UserError("A picture's values must run from 0 to 255. Do not normalise them.")
    return np.rint(array).astype(np.uint8)


def list_images(
    options: ImagesOptions, group_column: str | None = None, flag: str = "images"
) -> list[Record]:
    """Lists the pictures of `--images`, in order.

    An existing name with a comma or a star in it is taken as it is.

    Args:
        options: The user's flags.
        group_column: The column of a table or an export that gives each picture's group.
        flag: The name of the flag that gave the pictures, for messages.
    """
    if not options.images:
        raise UserError(
            "--images is missing. Give it pictures, a folder, or a file that lists them."
        )
    paths = named_paths(options)
    pictures = []
    for path, has_many in zip(paths, for_each_file(_is_folder_or_list, paths), strict=True):
        if has_many:
            pictures += _pictures_at(Path(path), options, group_column)
        else:
            pictures.append(Record(str(Path(path))))
    pictures = _without_outputs(pictures, paths_in(options.images))
    if not pictures:
        raise UserError(f"--{flag}={options.images} holds no pictures.")
    if len(paths) == 1 and not os.path.exists(paths[0]):
        raise UserError(f"--{flag}={options.images} does not exist.")
    return with_detections(pictures, options)


def _without_outputs(pictures: list[Record], given: Sequence[str]) -> list[Record]:
    """Leaves out plots and heat maps that the commands have drawn, unless they are `given`."""
    folders = {os.path.dirname(picture.path) for picture in pictures}
    outputs = {str(file) for folder in folders for file in unedited_outputs_in(Path(folder))} - set(
        given
    )
    if not outputs:
        return pictures
    return [picture for picture in pictures if str(Path(picture.path)) not in outputs]


def named_paths(options: ImagesOptions) -> list[str]:
    """Returns the files and folders that `--images` itself names, with its patterns expanded."""
    return [match for path in paths_in(options.images) for match in _expand_pattern(path)]


def _expand_pattern(pattern: str) -> list[str]:
    """Returns a pattern's matches. One that exists as a path, or matches nothing, stays."""
    if os.path.exists(pattern):
        return [pattern]
    return sorted(glob.glob(pattern, recursive=True)) or [pattern]


def _pictures_at(path: Path, options: ImagesOptions, group_column: str | None) -> list[Record]:
    """Lists the pictures of a folder or a list."""
    is_list = not path.is_dir()
    data_options = DataOptions(
        str(path),
        path_column=options.path_column,
        group_column=group_column,
        image_root=options.image_root if is_list else None,
        boxes=options.boxes,
    )
    locator = Locator(picture_folder(data_options.image_root, path.parent if is_list else path))
    location = Location(path, data_options, on_conflict=None, locator=locator)
    if not is_list:
        return _pictures_in_folder(location)

    listed = detectors.read(location.document, path, options.min_confidence)
    if listed is None:
        exported = formats.list_pictures(location)
        if exported:
            return exported
        listed = _pictures_in_list(path, options, group_column, locator)
    files = locator.locate(path, [picture.path for picture in listed])
    return [picture._replace(path=file) for picture, file in zip(listed, files, strict=True)]


def _pictures_in_folder(location: Location) -> list[Record]:
    """Lists a folder's pictures. If it is an export, they get the export's boxes and columns."""
    exported = defaultdict[str, dict[Box, Record]](dict)
    try:
        for record in formats.list_pictures(location):
            exported[os.path.abspath(record.path)][record.box] = record
    except UserError as error:
        log.warning("Only the pictures of %s are read: %s", location.path, error)
    if not exported:
        log_skipped_files(location.files, location.path)

    pictures = []
    for path in filter(is_picture_name, map(str, location.files)):
        by_box = exported.pop(os.path.abspath(path), None)
        if by_box:
            pictures += [record._replace(path=path) for record in by_box.values()]
        else:
            pictures.append(Record(path))
    # Pictures that were unpacked from the folder's files lie elsewhere.
    for by_box in exported.values():
        pictures += [record for record in by_box.values() if record.archive]
    return pictures


def _pictures_in_list(
    path: Path, options: ImagesOptions, group_column: str | None, locator: Locator
) -> list[Record]:
    """Reads a file that has a picture on each line, or a column of them. Paths stay as written."""
    if path.suffix.lower() in TEXT_SUFFIXES:
        lines = read_lines(path)
        if all(map(is_picture_name, lines)):
            return list(map(Record, lines))
    column_flags = {"path": options.path_column, "group": group_column}
    table = find_table(path, column_flags, locator)
    columns = find_columns(table, column_flags, locator)
    boxes = find_box_columns(table, options.boxes)
    paths = table.paths(columns.path)
    groups = table.column(columns.group[0] if columns.group else None)
    further = [(i, name) for i, name in enumerate(table.header) if name and i not in columns.path]

    pictures = []
    for written, group, (_, cells) in zip(paths, groups, table.rows, strict=True):
        if not written or is_heading(written, "path"):
            continue
        further_cells = tuple((name, cell_at(cells, i)) for i, name in further)
        try:
            picture = Record(written, group=group, box=boxes.parse(cells), columns=further_cells)
        except ValueError as error:
            picture = Record(written, group=group, columns=further_cells, problem=str(error))
        pictures.append(picture)
    return pictures


def list_unlabelled_pool(
    images: ImagesOptions, group_column: str | None, table: Dataset, limit: int, seed: int
) -> Dataset:
    """Draws up to `limit` unlabelled pictures that are not in the labelled `table`.

    With the same seed, a smaller limit gives a subset. Neither the pictures' files nor the labels
    that their list gives are read.
    """
    known = set(zip(table.paths, table.boxes, strict=True))
    listed = list_images(images, group_column, "unlabelled")
    usable = {picture for picture in listed if not picture.problem}
    new = sorted(picture for picture in usable if (picture.path, picture.box) not in known)
    if len(new) > limit:
        log.info("Taking %s of the %s unlabelled pictures.", f"{limit:,}", f"{len(new):,}")
    rows = np.random.default_rng(seed).permutation(len(new))[:limit]
    # Only pictures with a label are checked, so all get the same placeholder.
    return Dataset.from_records(new[row]._replace(label="?", split="train") for row in rows)
