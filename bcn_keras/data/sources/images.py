"""`--images`: pictures without labels."""

import glob
import os
from pathlib import Path

from bcn_keras.data.settings import ImagesSettings
from bcn_keras.data.sources.columns import find_columns
from bcn_keras.data.sources.paths import Locator, picture_folder
from bcn_keras.data.sources.table import COLUMN_NAMES, find_table, header_key
from bcn_keras.data.sources.text import read_text
from bcn_keras.data.sources.walk import find_files, is_picture_name, name_passed_over
from bcn_keras.errors import UserError

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".list", ".lst")
LIST_SUFFIXES = (*TEXT_SUFFIXES, ".xlsx", ".jsonl")


def list_images(settings: ImagesSettings) -> list[str]:
    """The paths in the order given. A name that holds a comma or a star is taken as it is."""
    if not settings.images:
        raise UserError(
            "--images is missing. Give it pictures, a folder, or a file that lists them."
        )
    named = named_in(settings)
    paths = [path for each in named for path in _pictures_in(Path(each), settings)]
    if not paths:
        raise UserError(f"--images={settings.images} holds no pictures.")
    if len(named) == 1 and not os.path.exists(named[0]):
        raise UserError(f"--images={settings.images} does not exist.")
    return paths


def named_in(settings: ImagesSettings) -> list[str]:
    """The files and folders that the flag itself names."""
    is_one = os.path.exists(os.path.expanduser(settings.images))
    parts = [settings.images] if is_one else [p.strip() for p in settings.images.split(",")]
    return [match for part in filter(None, parts) for match in _matches(os.path.expanduser(part))]


def _matches(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return [pattern]
    return sorted(glob.glob(pattern, recursive=True)) or [pattern]


def _pictures_in(path: Path, settings: ImagesSettings) -> list[str]:
    if os.path.isdir(path):
        files = list(find_files(path))
        name_passed_over(files, path)
        return [str(file) for file in files if is_picture_name(file.name)]
    if os.path.isfile(path) and path.suffix.lower() in LIST_SUFFIXES:
        locator = Locator(picture_folder(settings.image_root, path.parent))
        written = _listed(path, settings.path_column, locator)
        return locator.locate(path, written, [None] * len(written))
    return [str(path)]


def _listed(path: Path, path_column: str | None, locator: Locator) -> list[str]:
    """The pictures of a file that has one on each line, or a column of them."""
    if path.suffix.lower() in TEXT_SUFFIXES:
        lines = [line.strip() for line in read_text(path).splitlines() if line.strip()]
        if all(map(is_picture_name, lines)):
            return lines
    named = {"path": path_column}
    table = find_table(path, named, locator)
    cells = table.column(find_columns(table, named, locator).roles["path"])
    return [cell for cell in cells if cell and header_key(cell) not in COLUMN_NAMES["path"].split()]
