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
from bcn_keras.common.outputs import own_files_in
from bcn_keras.dataset.pictures import Picture
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.images.boxes import Box
from bcn_keras.readers import formats
from bcn_keras.readers.formats import detectors
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.columns import find_box_columns, find_columns
from bcn_keras.readers.lists.paths import Locator, paths_in, picture_folder
from bcn_keras.readers.lists.tabular import find_table, is_heading
from bcn_keras.readers.lists.text import read_lines
from bcn_keras.readers.options import DataOptions, ImagesOptions
from bcn_keras.readers.walk import is_picture_name, name_passed_over

Images: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | Iterable[Any]

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".list", ".lst")
LIST_SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".jsonl", ".json", ".yaml", ".yml", ".parquet")


def each_picture(images: Images, is_deep: bool = False) -> Iterator[Picture]:
    """The pictures in `images`. A path that names no file stays, and gets its error later.

    `is_deep` says that the run has a `value_range`, by which arrays are then read.
    """
    if isinstance(images, str | os.PathLike):
        path = os.fspath(images)
        is_list = os.path.isfile(path) and path.lower().endswith(LIST_SUFFIXES)
        is_many = os.path.isdir(os.path.expanduser(path)) or is_list or "*" in path
        yield from list_images(ImagesOptions(path)) if is_many else [path]
    elif isinstance(images, Record | Image.Image | bytes):
        yield images
    elif hasattr(images, "shape") and (array := np.asarray(images)).dtype.kind in "uif":
        yield from (_checked(x, is_deep) for x in (array if array.ndim == 4 else [array]))
    elif isinstance(images, Iterable):
        each: Any
        for each in images:
            yield from each_picture(each, is_deep)
    else:
        raise UserError(
            f"A picture must be a path, bytes, a PIL picture or an array, "
            f"not {type(images).__name__}."
        )


def _checked(array: np.ndarray, is_deep: bool) -> np.ndarray:
    """The array as (height, width, channels) of bytes, or of a deep picture's own samples."""
    if not (array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4)))):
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
    """The pictures of `--images`, in order. A real name with a comma or star is taken as it is."""
    if not options.images:
        raise UserError(
            "--images is missing. Give it pictures, a folder, or a file that lists them."
        )
    named = named_in(options)
    pictures = [
        picture for each in named for picture in _pictures_in(Path(each), options, group_column)
    ]
    pictures = _without_outputs(pictures, paths_in(options.images))
    if not pictures:
        raise UserError(f"--{flag}={options.images} holds no pictures.")
    if len(named) == 1 and not os.path.exists(named[0]):
        raise UserError(f"--{flag}={options.images} does not exist.")
    return pictures


def _without_outputs(pictures: list[Record], given: Sequence[str]) -> list[Record]:
    """Leaves out plots and heat maps that the commands have drawn, unless they are `given`."""
    folders = {os.path.dirname(picture.path) for picture in pictures}
    drawn = {str(file) for folder in folders for file in own_files_in(Path(folder))} - {*given}
    return [x for x in pictures if str(Path(x.path)) not in drawn] if drawn else pictures


def named_in(options: ImagesOptions) -> list[str]:
    """The files and folders that the flag itself names."""
    return [match for path in paths_in(options.images) for match in _matches(path)]


def _matches(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    return sorted(glob.glob(pattern, recursive=True)) or [pattern]


def _pictures_in(path: Path, options: ImagesOptions, group_column: str | None) -> list[Record]:
    is_list = os.path.isfile(path) and path.suffix.lower() in LIST_SUFFIXES
    if not (is_list or os.path.isdir(path)):
        return [Record(str(path))]
    flags = DataOptions(
        str(path),
        path_column=options.path_column,
        group_column=group_column,
        image_root=options.image_root if is_list else None,
        boxes=options.boxes,
    )
    locator = Locator(picture_folder(flags.image_root, path.parent if is_list else path))
    location = Location(path, flags, None, locator)
    if not is_list:
        return _in_folder(location)
    detected = detectors.read(location.document, path, options.min_confidence)
    if not detected and (exported := formats.list_pictures(location)):
        return exported
    listed = detected or _listed(path, options, group_column, locator)
    found = locator.locate(path, [each.path for each in listed])
    return [x._replace(path=file) for x, file in zip(listed, found, strict=True)]


def _in_folder(location: Location) -> list[Record]:
    """Its pictures. Where it is an export, they have the boxes and the columns that that gives."""
    exported = defaultdict[str, dict[Box, Record]](dict)
    try:
        for each in formats.list_pictures(location):
            exported[os.path.abspath(each.path)][each.box] = each
    except UserError as error:
        log.warning("Only the pictures of %s are read: %s", location.path, error)
    if not exported:
        name_passed_over(location.files, location.path)
    pictures = [
        each._replace(path=path)
        for path in map(str, location.files)
        if is_picture_name(path)
        for each in exported.pop(os.path.abspath(path), {(): Record(path)}).values()
    ]
    # Those that were unpacked from its files lie elsewhere.
    return pictures + [x for own in exported.values() for x in own.values() if x.archive]


def _listed(
    path: Path, options: ImagesOptions, group_column: str | None, locator: Locator
) -> list[Record]:
    """The pictures of a file that has one on each line, or a column of them."""
    if path.suffix.lower() in TEXT_SUFFIXES:
        lines = read_lines(path)
        if all(map(is_picture_name, lines)):
            return list(map(Record, lines))
    named = {"path": options.path_column, "group": group_column}
    table = find_table(path, named, locator)
    columns, boxes = find_columns(table, named, locator), find_box_columns(table, options.boxes)
    groups = table.column(columns.group[0] if columns.group else None)
    further = [(i, name) for i, name in enumerate(table.header) if name and i not in columns.path]

    def picture(path: str, group: str, cells: list[str]) -> Record:
        own = tuple((name, "".join(cells[i : i + 1])) for i, name in further)
        try:
            return Record(path, group=group, box=boxes.parse(cells), columns=own)
        except ValueError as error:
            return Record(path, group=group, columns=own, problem=str(error))

    return [
        picture(cell, group, cells)
        for cell, group, (_, cells) in zip(
            table.paths(columns.path), groups, table.rows, strict=True
        )
        if cell and not is_heading(cell, "path")
    ]


def list_pool(
    images: ImagesOptions, group_column: str | None, table: Dataset, limit: int, seed: int
) -> Dataset:
    """Up to `limit` pictures that are not in the `table`. A smaller limit gives a part.

    Neither their files nor the labels that their list gives are read.
    """
    known = {*zip(table.paths, table.boxes, strict=True)}
    listed = {each for each in list_images(images, group_column, "unlabelled") if not each.problem}
    new = sorted(each for each in listed if (each.path, each.box) not in known)
    if len(new) > limit:
        log.info("Taking %s of the %s unlabelled pictures.", f"{limit:,}", f"{len(new):,}")
    rows = np.random.default_rng(seed).permutation(len(new))[:limit]
    # Only pictures with a label are checked, so each gets the same.
    return Dataset.from_records(new[i]._replace(label="?", split="train") for i in rows)
