"""`count --by`: what a season's pictures are told apart by."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from bcn_keras.common.console import some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.table import Record, class_name
from bcn_keras.readers.lists.tabular import header_key
from bcn_keras.season.subjects import times_of

PERIODS = {"year": "%Y", "month": "%Y-%m", "week": "%G-W%V", "day": "%Y-%m-%d", "hour": "%H"}
FOLDER = re.compile(r"folder[:=]?([1-9]\d*)?")

Part = tuple[str, ...]  # A value for each name of `--by`.


def parts_of(
    pictures: Sequence[Record],
    by: Sequence[str],
    named: Sequence[str],
    date_order: str | None = None,
) -> list[Part]:
    """Gives each picture's part. `named` are the files and folders of `--images`."""
    headings = {header_key(name): name for each in pictures for name, _ in each.columns}
    needs_clock = "hour" in map(header_key, by)
    times = functools.cache(
        lambda: times_of(pictures, "their period is empty", date_order, needs_clock)
    )

    def reader(name: str) -> Callable[[Record], str]:
        if (key := header_key(name)) in headings:
            return functools.partial(_cell, key, {})
        if key in PERIODS:
            return lambda x: time.strftime(PERIODS[key]) if (time := times()[x.path]) else ""
        if match := FOLDER.fullmatch(key):
            if any(picture.archive for picture in pictures):
                raise UserError(
                    f"--by={name} needs pictures in folders, and these lie inside one file. Count "
                    f"by one of its columns: {some([*headings.values()], 10)}."
                )
            return functools.partial(_folder, _root(pictures, named), int(match[1] or 0))
        columns = f"a column of the list ({some([*headings.values()], 10)}), " * bool(headings)
        raise UserError(
            f"--by={name} is not known. Give {columns}folder, a level such as folder1, or one of "
            f"{', '.join(PERIODS)}."
        )

    readers = list(map(reader, by))
    return [tuple(read(each) for read in readers) for each in pictures]


def _cell(key: str, spellings: dict[str, str], picture: Record) -> str:
    """Gives a picture's cell as it was first spelt. North is north, but site 1 is not site 01."""
    cell = class_name({header_key(name): cell for name, cell in picture.columns}.get(key, ""))
    return spellings.setdefault(" ".join(cell.casefold().split()), cell)


def _root(pictures: Sequence[Record], named: Sequence[str]) -> str:
    """Gives the one folder that was named, or else the deepest that holds all the pictures."""
    folders = {os.path.dirname(os.path.abspath(picture.path)) for picture in pictures}
    if len(named) == 1 and os.path.isdir(named[0]):
        folders.add(os.path.abspath(named[0]))
    return os.path.commonpath(folders)


def _folder(root: str, level: int, picture: Record) -> str:
    """Its name at that level below `root`, or with level 0 its whole path from there."""
    names = Path(os.path.abspath(picture.path)).parent.relative_to(root).parts
    return "".join(names[level - 1 : level]) if level else "/".join(names)
