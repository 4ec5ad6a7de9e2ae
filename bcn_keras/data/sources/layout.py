"""What every layout's reader takes and gives."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bcn_keras.data.dataset import Record
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources.paths import Locator, picture_folder
from bcn_keras.data.sources.text import read_text
from bcn_keras.data.sources.walk import find_files
from bcn_keras.errors import UserError

OnConflict = Callable[[Record, str], None]

TABLE_FLAGS = (
    *("path_column", "label_column", "split_column", "group_column"),
    *("parent_columns", "image_root"),
)
LAYOUT_FLAGS = (*TABLE_FLAGS, "class_depth", "fold")


class NoLabelsError(UserError):
    """A file is no list of labelled pictures at all, as against one with a fault in it."""


class Reading(NamedTuple):
    """The pictures, and the layout in words that can follow "as".

    `flags` are those of `LAYOUT_FLAGS` that this layout reads.
    """

    layout: str
    records: list[Record]
    flags: tuple[str, ...] = ()
    labels_are_guessed: bool = False


@dataclass
class Request:
    """A file or folder to read. What several layouts look at is loaded once.

    Attributes:
        path: The file or folder.
        settings: The user's flags.
        on_conflict: Takes the rows that give a picture a second label or split.
        locator: Finds the pictures that a file lists.
        split: Of the rows that name none, where the file's own name or place gives one.
        found_in: The folder that the user gave, if the file was found in it.
    """

    path: Path
    settings: DataSettings
    on_conflict: OnConflict | None
    locator: Locator
    split: str | None = None
    found_in: Path | None = None

    @classmethod
    def of(cls, path: Path, settings: DataSettings, on_conflict: OnConflict | None) -> "Request":
        folder = picture_folder(settings.image_root, path if path.is_dir() else path.parent)
        return cls(path, settings, on_conflict, Locator(folder))

    @functools.cached_property
    def files(self) -> list[Path]:
        return list(find_files(self.path))

    @functools.cached_property
    def document(self) -> Any:
        """The contents of a JSON file, and `None` for any other."""
        return read_json(self.path) if self.path.suffix.lower() == ".json" else None


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), path)


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise UserError(f"{path}, line {line} is not valid JSON: {error.msg}. Mend it.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be a list of pictures.") from None
