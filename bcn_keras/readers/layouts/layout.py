"""What every layout's reader takes and gives."""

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
from bcn_keras.readers.questions import Choices, flag
from bcn_keras.readers.walk import find_files

OnConflict = Callable[[Record, str], None]

TABLE_FLAGS = (
    *("path_column", "label_column", "split_column", "group_column"),
    *("parent_columns", "image_root"),
)
LAYOUT_FLAGS = (*TABLE_FLAGS, "class_depth", "fold", "keywords")
MAX_IN_A_FOLDER = 20  # More files of one kind are notes on single pictures.


class Reading(NamedTuple):
    """The pictures, and the layout in words that can follow "as".

    Attributes:
        records: One with no label is counted, and left out.
        flags: Those of `LAYOUT_FLAGS` that this layout reads.
        choices: Where the labels might lie elsewhere, the flags that say where they do.
        question: What must be settled by one of those before the records count.
        labels_are_guessed: Neither a flag nor a usual heading says where they are.
        others: Gives the further columns that could be labels, for where there is only one class.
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
        split: Of the rows that name none, where the file's own name or place gives one.
        found_in: The folder that the user gave, if the file was found in it.
        classes: Those of a run, which count whatever they are called.
    """

    path: Path
    options: DataOptions
    on_conflict: OnConflict | None
    locator: Locator
    split: str | None = None
    found_in: Path | None = None
    classes: Collection[str] = ()

    def is_class(self, label: str) -> bool:
        return not is_unlabelled(label) or label in self.classes

    def flag_for(self, file: Path) -> str:
        """Gives a file in this folder as `--data`, and still finds the same pictures."""
        root = self.locator.root
        return flag("data", file) + f" {flag('image_root', root)}" * (str(file.parent) != root)

    @functools.cached_property
    def files(self) -> list[Path]:
        return list(find_files(self.path))

    @functools.cached_property
    def document(self) -> Any:
        """The contents of a JSON file, and `None` for any other."""
        return read_json(self.path) if self.path.suffix.lower() == ".json" else None
