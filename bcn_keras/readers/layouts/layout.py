"""The input and the result of every layout's reader: a `Location` and a `Reading`."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bcn_keras.dataset.names import is_unlabelled
from bcn_keras.dataset.table import Record
from bcn_keras.readers.lists.paths import Locator
from bcn_keras.readers.lists.text import read_json
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.questions import Choices, format_flag
from bcn_keras.readers.walk import find_files

# Takes a record that contradicts an earlier row, and the contradiction in words.
OnConflict = Callable[[Record, str], None]

TABLE_FLAGS = (
    *("path_column", "label_column", "split_column", "group_column"),
    *("parent_columns", "image_root"),
)
LAYOUT_FLAGS = (*TABLE_FLAGS, "class_depth", "fold", "keywords")
MAX_LABEL_FILES_PER_FOLDER = 20  # More files of one kind are notes on single pictures.


class Reading(NamedTuple):
    """The pictures that a reader has found, and how it has read them.

    Attributes:
        layout: The layout, in words that can follow "as".
        records: The pictures. One with no label is counted, and left out.
        flags: The names in `LAYOUT_FLAGS` that this layout reads.
        choices: The flags that say where the labels are, if they might lie elsewhere.
        question: What one of the `choices` must settle before the records count.
        labels_are_guessed: Whether neither a flag nor a usual heading says where the labels are.
        others: Returns the further columns that could be labels, to offer if there is one class.
        lacks_groups: Whether it is a plain table with no column of groups, so others may give them.
    """

    layout: str
    records: list[Record]
    flags: tuple[str, ...] = ()
    choices: Choices | None = None
    question: str = ""
    labels_are_guessed: bool = False
    others: Callable[[], Choices] = dict
    lacks_groups: bool = False


@dataclass
class Location:
    """A file or folder to read. What several layouts look at is loaded once.

    Attributes:
        path: The file or folder.
        options: The user's flags.
        on_conflict: Takes the rows that give a picture a second label or split.
        locator: Finds the pictures that a file lists.
        split: The split of the rows that name none, if the file's name or folder gives one.
        found_in: The folder that the user gave, if the file was found in it.
        classes: A run's classes, which count as labels whatever they are called.
    """

    path: Path
    options: DataOptions
    on_conflict: OnConflict | None
    locator: Locator
    split: str | None = None
    found_in: Path | None = None
    classes: Collection[str] = ()

    def is_class(self, label: str) -> bool:
        """Returns whether a label names a class, and does not just say that there is none."""
        return not is_unlabelled(label) or label in self.classes

    def flag_for(self, file: Path) -> str:
        """Returns the flags that read one of this folder's files, and find the same pictures."""
        flags = format_flag("data", file)
        if str(file.parent) != self.locator.root:
            flags += f" {format_flag('image_root', self.locator.root)}"
        return flags

    @functools.cached_property
    def files(self) -> list[Path]:
        """The files under the folder, sorted."""
        return list(find_files(self.path))

    @functools.cached_property
    def document(self) -> Any:
        """The contents of a JSON file, and `None` for any other."""
        return read_json(self.path) if self.path.suffix.lower() == ".json" else None
