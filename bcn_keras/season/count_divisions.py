"""Divides a season into parts for `count --by`: by a column, a period or a folder."""

import datetime
import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from bcn_keras.common.console import some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.table import Record, class_name
from bcn_keras.readers.lists.tabular import header_key
from bcn_keras.season.subjects import read_capture_times

PERIOD_FORMATS = {"year": "%Y", "month": "%Y-%m", "week": "%G-W%V", "day": "%Y-%m-%d", "hour": "%H"}
FOLDER_DIVISION = re.compile(r"folder[:=]?([1-9]\d*)?")

Part = tuple[str, ...]  # A value for each name of `--by`.


def assign_parts(
    pictures: Sequence[Record],
    by: Sequence[str],
    named: Sequence[str],
    date_order: str | None = None,
) -> list[Part]:
    """Returns the part that each picture is counted in.

    Args:
        pictures: The pictures to divide.
        by: The names in `--by`. A column of the list goes before a period or folder of its name.
        named: The files and folders that `--images` names.
        date_order: The value of `--date_order`.

    Raises:
        UserError: If a name is not known, or asks for the folders of pictures inside an archive.
    """
    headings = {header_key(name): name for picture in pictures for name, _ in picture.columns}
    needs_clock = any(header_key(name) == "hour" for name in by)

    # The times are slow to read, so they are read once, and only if a period is asked for.
    @functools.cache
    def capture_times() -> dict[str, datetime.datetime | None]:
        return read_capture_times(pictures, "their period is empty", date_order, needs_clock)

    def reader_for(name: str) -> Callable[[Record], str]:
        """Returns a function that gives a picture's value for one name of `--by`."""
        key = header_key(name)
        if key in headings:
            return functools.partial(_column_value, column_key=key, spellings={})
        if key in PERIOD_FORMATS:
            return lambda picture: _period_of(capture_times()[picture.path], key)
        if match := FOLDER_DIVISION.fullmatch(key):
            if any(picture.archive for picture in pictures):
                raise UserError(
                    f"--by={name} needs pictures in folders, and these lie inside one file. Count "
                    f"by one of its columns: {some(list(headings.values()), 10)}."
                )
            level = int(match[1]) if match[1] else None
            return functools.partial(_folder_of, root=_root_folder(pictures, named), level=level)
        raise _unknown_division_error(name, list(headings.values()))

    readers = [reader_for(name) for name in by]
    return [tuple(read(picture) for read in readers) for picture in pictures]


def _unknown_division_error(name: str, headings: list[str]) -> UserError:
    columns = f"a column of the list ({some(headings, 10)}), " if headings else ""
    return UserError(
        f"--by={name} is not known. Give {columns}folder, a level such as folder1, or one of "
        f"{', '.join(PERIOD_FORMATS)}."
    )


def _column_value(picture: Record, column_key: str, spellings: dict[str, str]) -> str:
    """Returns a picture's cell in one column, spelt as that value was spelt first.

    Case and spaces make no difference: North is north, but site 1 is not site 01. `spellings`
    remembers the first spellings from one call to the next.
    """
    cells = {header_key(heading): cell for heading, cell in picture.columns}
    value = class_name(cells.get(column_key, ""))
    normalised = " ".join(value.casefold().split())
    return spellings.setdefault(normalised, value)


def _period_of(time: datetime.datetime | None, period: str) -> str:
    """Returns the year, month, week, day or hour of a time. It is empty where there is no time."""
    return time.strftime(PERIOD_FORMATS[period]) if time else ""


def _root_folder(pictures: Sequence[Record], named: Sequence[str]) -> str:
    """Returns the one folder that was named, or else the deepest that holds all the pictures."""
    folders = {os.path.dirname(os.path.abspath(picture.path)) for picture in pictures}
    if len(named) == 1 and os.path.isdir(named[0]):
        folders.add(os.path.abspath(named[0]))
    return os.path.commonpath(folders)


def _folder_of(picture: Record, root: str, level: int | None) -> str:
    """Returns a picture's folder at `level` below `root`, or with no level its path from there.

    Levels count from 1. The name is empty where the picture lies less deep.
    """
    names = Path(os.path.abspath(picture.path)).parent.relative_to(root).parts
    if level is None:
        return "/".join(names)
    return names[level - 1] if level <= len(names) else ""
