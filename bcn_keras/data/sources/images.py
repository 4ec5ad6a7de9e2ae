"""`--images`: pictures without labels."""

import glob
import os
from pathlib import Path

from bcn_keras.data.dataset import Record
from bcn_keras.data.settings import ImagesSettings
from bcn_keras.data.sources import megadetector
from bcn_keras.data.sources.box_columns import find_box_columns
from bcn_keras.data.sources.columns import find_columns
from bcn_keras.data.sources.paths import Locator, paths_in, picture_folder
from bcn_keras.data.sources.table import COLUMN_NAMES, find_table, header_key
from bcn_keras.data.sources.text import read_text
from bcn_keras.data.sources.walk import find_files, is_picture_name, name_passed_over
from bcn_keras.errors import UserError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".list", ".lst")
LIST_SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".jsonl", ".json")


def list_images(settings: ImagesSettings, group_column: str | None = None) -> list[Record]:
    """In the order given. A name that holds a comma or a star is taken as it is."""
    if not settings.images:
        raise UserError(
            "--images is missing. Give it pictures, a folder, or a file that lists them."
        )
    named = named_in(settings)
    pictures = [
        picture for each in named for picture in _pictures_in(Path(each), settings, group_column)
    ]
    if not pictures:
        raise UserError(f"--images={settings.images} holds no pictures.")
    if len(named) == 1 and not os.path.exists(named[0]):
        raise UserError(f"--images={settings.images} does not exist.")
    return pictures


def named_in(settings: ImagesSettings) -> list[str]:
    """The files and folders that the flag itself names."""
    return [match for path in paths_in(settings.images) for match in _matches(path)]


def _matches(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    return sorted(glob.glob(pattern, recursive=True)) or [pattern]


def _pictures_in(path: Path, settings: ImagesSettings, group_column: str | None) -> list[Record]:
    if os.path.isdir(path):
        files = list(find_files(path))
        name_passed_over(files, path)
        return [Record(str(file)) for file in files if is_picture_name(file.name)]
    if os.path.isfile(path) and path.suffix.lower() in LIST_SUFFIXES:
        locator = Locator(picture_folder(settings.image_root, path.parent))
        listed = _listed(path, settings, group_column, locator)
        found = locator.locate(path, [each.path for each in listed], [None] * len(listed))
        return [x._replace(path=file) for x, file in zip(listed, found, strict=True)]
    return [Record(str(path))]


def _listed(
    path: Path, settings: ImagesSettings, group_column: str | None, locator: Locator
) -> list[Record]:
    """The pictures of a file that has one on each line, a column of them, or detections."""
    if path.suffix.lower() in TEXT_SUFFIXES:
        lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
        if all(map(is_picture_name, lines)):
            return list(map(Record, lines))
    if path.suffix.lower() == ".json" and (
        found := megadetector.read(path, settings.min_confidence)
    ):
        return found
    named = {"path": settings.path_column, "group": group_column}
    table = find_table(path, named, locator)
    roles, boxes = (
        find_columns(table, named, locator).roles,
        find_box_columns(table, settings.boxes),
    )
    groups = table.column(roles["group"]) if "group" in roles else [""] * len(table.rows)
    return [
        Record(cell, box=boxes.box(row), group=group)
        for cell, group, row in zip(table.column(roles["path"]), groups, table.rows, strict=True)
        if cell and header_key(cell) not in COLUMN_NAMES["path"].split()
    ]
