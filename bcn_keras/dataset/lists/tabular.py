"""Finds the table in a file: its separator or sheet, and its header if it has one."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from bcn_keras.dataset.lists.paths import Locator, is_url
from bcn_keras.dataset.lists.rows import Row, Rows, ways_to_read
from bcn_keras.dataset.lists.text import NoLabelsError
from bcn_keras.dataset.table import class_name
from bcn_keras.dataset.walk import is_picture_name
from bcn_keras.errors import UserError

# In falling order of preference, and spelt as `header_key` leaves them.
COLUMN_NAMES = {
    "path": "path filepath imagepath imgpath filename file imagefile image img picture photo",
    "label": "label classname class labelname category species target labels",
    "split": "split subset set partition",
    "group": "group groupid burst",
    "description": "description",
}
# These count only where no column has one of the names above.
RARER_NAMES = {
    "path": "filepaths paths filenames imagename imagefilename images imageid imgid photoid "
    "idcode id imageurl",
    "label": "scientificname speciesname taxonname commonname categoryname classes choice choices "
    "diagnosis dx breed taxon tag tags classid labelid categoryid speciesid",
}
LINES_ABOVE_HEADER = 30

Named = dict[str, str | None]  # The roles to look for, each with the user's name for its column.
Start = tuple[list[str], int]  # The header, if any, and how many rows lie above the first picture.


@dataclasses.dataclass(frozen=True)
class Table:
    """`header` is empty in a list that has none."""

    file: Path
    header: list[str]
    rows: list[Row]

    @property
    def keys(self) -> list[str]:
        return list(map(header_key, self.header))

    @property
    def width(self) -> int:
        return len(self.header) or max(len(cells) for _, cells in self.rows)

    def name(self, column: int) -> str:
        return "".join(self.header[column : column + 1]) or f"column {column + 1}"

    def column(self, column: int | None, limit: int | None = None) -> list[str]:
        """Its cells, which are empty where a row is short or the column is `None`."""
        rows = self.rows[:limit]
        return [row[column] if column is not None and column < len(row) else "" for _, row in rows]


def header_key(cell: str) -> str:
    return re.sub(r"[\s_.#-]", "", class_name(cell).casefold())


def is_heading(cell: str, role: str) -> bool:
    return header_key(cell) in COLUMN_NAMES[role].split()


def named_columns(cells: list[str], named: Named) -> dict[str, int]:
    """The position of each role whose column has the user's name, or else a usual one."""
    keys = list(map(header_key, cells))
    columns = {}
    for role, own in named.items():
        names = [header_key(own)] if own else COLUMN_NAMES[role].split()
        if found := [keys.index(name) for name in names if name in keys]:
            columns[role] = found[0]
    return columns


def find_table(path: Path, named: Named, locator: Locator) -> Table:
    """The first way to read the file that shows the `named` columns, or else names pictures."""
    ways, faults = ways_to_read(path), list[UserError]()
    top_of = functools.cache(lambda rows: list(_top(rows, faults)))
    needed = [role for role in ("path", "label") if role in named]

    def by_names(top: list[list[str]]) -> Start | None:
        fits = (i for i, row in enumerate(top) if set(needed) <= named_columns(row, named).keys())
        return next(((top[i], i + 1) for i in fits), None)

    def as_list(top: list[list[str]]) -> Start | None:
        return (
            ([], 0) if top and len(top[0]) >= len(needed) and is_picture_name(top[0][0]) else None
        )

    def by_contents(top: list[list[str]]) -> Start | None:
        for i, row in enumerate(top):
            if len(row) >= len(needed) and any(_names_a_picture(cell, locator) for cell in row):
                # A title fills fewer cells than the header does.
                header = max(top[:i], key=lambda cells: sum(map(bool, cells)), default=[])
                is_header = len(header) >= len(row) and sum(map(bool, header)) >= len(needed)
                return (header, top.index(header) + 1) if is_header else ([], i)
        return None

    def by_path_name(top: list[list[str]]) -> Start | None:
        names = set(f"{COLUMN_NAMES['path']} {RARER_NAMES['path']}".split())
        fits = (
            i for i, row in enumerate(top) if len(row) > 1 and names & set(map(header_key, row))
        )
        return next(((top[i], i + 1) for i in fits), None)

    for find in (by_names, as_list, by_contents, by_path_name):
        if faults and find is by_contents:
            raise faults[0]
        for rows in ways:
            if start := find(top_of(rows)):
                header, above = start
                body = itertools.islice(rows(), above, None)
                # Where two lists were joined, the header comes again.
                return Table(path, header, [row for row in body if row[1] != header])
    beginning = ",".join(next((top[0] for top in map(top_of, ways) if top), []))[:60]
    raise NoLabelsError(
        f"{path} has no header with the columns {' and '.join(named[r] or r for r in needed)}; "
        f"it begins {beginning!r}. Rename the columns, or name them with "
        f"{' and '.join(f'--{role}_column' for role in needed)}."
    )


def _top(rows: Rows, faults: list[UserError]) -> Iterator[list[str]]:
    """The first rows. A fault may only mean that the separator is another, so it is put by."""
    count = 0
    try:
        for _, cells in itertools.islice(rows(), LINES_ABOVE_HEADER):
            count += 1
            yield cells
    except UserError as fault:
        if count < 2:
            faults.append(fault)


def _names_a_picture(cell: str, locator: Locator) -> bool:
    return is_picture_name(cell) or is_url(cell) or bool(cell and locator.may_name_a_picture(cell))
