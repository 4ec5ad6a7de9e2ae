"""`count --by`: what a season's pictures are told apart by."""

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from bcn_keras.console import some
from bcn_keras.dataset.lists.tabular import header_key
from bcn_keras.dataset.names import speller
from bcn_keras.dataset.table import Record
from bcn_keras.errors import UserError
from bcn_keras.season.subjects import times_of

PERIODS = {"year": "%Y", "month": "%Y-%m", "week": "%G-W%V", "day": "%Y-%m-%d", "hour": "%H"}
FOLDER = re.compile(r"folder[:=]?([1-9]\d*)?")

Part = tuple[str, ...]  # A value for each name of `--by`.


def parts_of(pictures: Sequence[Record], by: Sequence[str], named: Sequence[str]) -> list[Part]:
    """Each picture's. `named` are the files and folders of `--images`."""
    headings = {header_key(name): name for each in pictures for name, _ in each.columns}
    needs_clock = "hour" in map(header_key, by)
    times = functools.cache(lambda: times_of(pictures, "their period is empty", needs_clock))

    def reader(name: str) -> Callable[[Record], str]:
        if (key := header_key(name)) in headings:
            spelt = speller(())  # North is north.
            return lambda x: spelt({header_key(own): cell for own, cell in x.columns}.get(key, ""))
        if key in PERIODS:
            return lambda x: time.strftime(PERIODS[key]) if (time := times()[x.path]) else ""
        if match := FOLDER.fullmatch(key):
            return functools.partial(_folder, _root(pictures, named), int(match[1] or 0))
        columns = f"a column of the list ({some([*headings.values()], 10)}), " * bool(headings)
        raise UserError(
            f"--by={name} is not known. Give {columns}folder, a level such as folder1, or one of "
            f"{', '.join(PERIODS)}."
        )

    readers = list(map(reader, by))
    return [tuple(read(each) for read in readers) for each in pictures]


def _root(pictures: Sequence[Record], named: Sequence[str]) -> str:
    """The one folder that was given, or else the deepest that holds all the pictures."""
    if len(named) == 1 and os.path.isdir(named[0]):
        return os.path.abspath(named[0])
    return os.path.commonpath({os.path.dirname(os.path.abspath(each.path)) for each in pictures})


def _folder(root: str, level: int, picture: Record) -> str:
    """Its name at that level below `root`, or with level 0 its whole path from there."""
    names = Path(os.path.abspath(picture.path)).parent.relative_to(root).parts
    return "".join(names[level - 1 : level]) if level else "/".join(names)
