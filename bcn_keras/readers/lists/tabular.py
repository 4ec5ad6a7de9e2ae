"""A file as a table: its separator or sheet, and its header if it has one."""

import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from bcn_keras.common.errors import UserError
from bcn_keras.dataset.table import class_name
from bcn_keras.readers.lists.paths import Locator, is_url
from bcn_keras.readers.lists.rows import Row, RowReader, cell_at, ways_to_read
from bcn_keras.readers.lists.text import NoLabelsError
from bcn_keras.readers.questions import format_flag
from bcn_keras.readers.walk import is_picture_name

# The usual headings for each role, in falling order of preference, spelt as by `header_key`.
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
    "diagnosis dx breed taxon tag tags sciname latinname",
}
LINES_ABOVE_HEADER = 30

# The roles to look for, each with the value of the user's flag for its column, if there is one.
ColumnFlags = dict[str, str | None]


@dataclasses.dataclass(frozen=True)
class Table:
    """A file's header and rows. Columns are known by their positions, from 0.

    Attributes:
        file: The file that it was read from.
        header: The headings. It is empty in a list that has none.
        rows: The rows below the header, which may differ in length.
    """

    file: Path
    header: list[str]
    rows: list[Row]

    @functools.cached_property
    def keys(self) -> list[str]:
        """The headings, spelt as by `header_key`."""
        return list(map(header_key, self.header))

    @functools.cached_property
    def width(self) -> int:
        """The number of columns: that of the header, or else that of the longest row."""
        return len(self.header) or max(len(cells) for _, cells in self.rows)

    def name(self, column: int) -> str:
        """Returns a column's heading, or words such as "column 3" if it has none."""
        return cell_at(self.header, column) or f"column {column + 1}"

    def column(self, column: int | None, limit: int | None = None) -> list[str]:
        """Returns a column's cells, or the first `limit` of them.

        They are empty where a row is short, and throughout if the column is `None`.
        """
        rows = self.rows[:limit]
        if column is None:
            return [""] * len(rows)
        return [cells[column] if column < len(cells) else "" for _, cells in rows]

    def paths(self, columns: Sequence[int]) -> list[str]:
        """Joins each row's cells in `columns` into a path, which is empty if the last cell is."""
        rows = zip(*map(self.column, columns), strict=True)
        return ["/".join(filter(None, cells)) if cells[-1] else "" for cells in rows]

    def columns_besides(self, *taken: Sequence[int]) -> list[int]:
        """Returns the columns that are in none of `taken`."""
        return sorted(set(range(self.width)).difference(*taken))

    def columns_named(self, names: str, among: Sequence[int] | None = None) -> list[int]:
        """Returns the columns that have one of the `names`, in the order of those.

        Args:
            names: Headings spelt as by `header_key`, with spaces between.
            among: The columns to consider, if not all.
        """
        found = (i for name in names.split() for i, key in enumerate(self.keys) if key == name)
        return [i for i in found if among is None or i in among]

    def columns_of_flag(self, flag_name: str, value: str | None) -> list[int]:
        """Returns the columns that a flag gives by name or by number, with commas between."""
        if not value:
            return []
        is_one_heading = bool(self.columns_named(header_key(value)))  # It may hold a comma.
        names = [value] if is_one_heading else value.split(",")
        distinct = dict.fromkeys(filter(None, names))
        return [self._column_of_flag(flag_name, name) for name in distinct]

    def _column_of_flag(self, flag_name: str, name: str) -> int:
        """Returns the one column that has `name` as its heading, or else as its number from 1."""
        columns = self.columns_named(header_key(name))
        if len(columns) > 1:
            raise UserError(f"{self.file}: two columns are named {name}. Rename one.")
        if columns:
            return columns[0]
        numbers = [str(i + 1) for i in range(self.width)]
        if name in numbers:
            return numbers.index(name)
        header = ", ".join(map(self.name, range(self.width)))
        raise NoLabelsError(f"{self.file}: --{flag_name}={name} is not among {header}.")

    def flag_for(self, role: str, columns: Sequence[int]) -> str:
        """Returns the flag that gives `columns` a role: by name if that is unique, or by number."""
        if all(self.columns_named(header_key(self.name(i))) == [i] for i in columns):
            names = [self.name(i) for i in columns]
        else:
            names = [str(i + 1) for i in columns]
        return format_flag(f"{role}_column", ",".join(names))


class _TableStart(NamedTuple):
    """A table's header, which may be empty, and how many rows lie above its first picture."""

    header: list[str]
    num_rows_above: int


def header_key(cell: str) -> str:
    """Returns a heading in lower case and without spaces or separators, for comparison."""
    return re.sub(r"[\s_.#-]", "", class_name(cell).casefold())


def is_heading(cell: str, role: str) -> bool:
    """Returns whether a cell is one of the usual headings for a role, such as "path"."""
    return header_key(cell) in COLUMN_NAMES[role].split()


def find_table(path: Path, column_flags: ColumnFlags, locator: Locator) -> Table:
    """Reads a file as a table, in the first way that shows the needed columns or names pictures.

    Args:
        path: The file.
        column_flags: The roles to look for. Only the path and the label are needed in a header.
        locator: Tells which cells name pictures.

    Raises:
        NoLabelsError: If no way to read the file does either.
    """
    ways = ways_to_read(path)
    needed = [role for role in ("path", "label") if role in column_flags]

    @functools.cache
    def top_rows(read_rows: RowReader) -> list[list[str]]:
        return [cells for _, cells in islice(read_rows(), LINES_ABOVE_HEADER)]

    strategies: Sequence[Callable[[list[list[str]]], _TableStart | None]] = (
        lambda top: _start_by_headings(top, needed, column_flags, locator),
        lambda top: _start_by_contents(top, len(needed), locator),
        lambda top: _start_by_headings(top, ["path"], column_flags, locator),
    )
    for find_start in strategies:
        for read_rows in ways:
            start = find_start(top_rows(read_rows))
            if start:
                body = islice(read_rows(), start.num_rows_above, None)
                # Where two lists were joined, the header comes again.
                return Table(path, start.header, [row for row in body if row[1] != start.header])

    first_row = next((top[0] for top in map(top_rows, ways) if top), [])
    beginning = ",".join(first_row)[:60]
    headings = " and ".join(column_flags[role] or role for role in needed)
    flags = " and ".join(f"--{role}_column" for role in needed)
    raise NoLabelsError(
        f"{path} has no header with the columns {headings}; it begins {beginning!r}. Name them "
        f"with {flags}, or give the pictures' folder as --image_root."
    )


def _start_by_headings(
    top: list[list[str]], roles: Sequence[str], column_flags: ColumnFlags, locator: Locator
) -> _TableStart | None:
    """Finds the header among a file's `top` rows as one with a heading for each of the `roles`."""
    fitting = [
        row for row in top if all(_has_heading(row, role, column_flags[role]) for role in roles)
    ]
    # A title, or a picture's own row, may hold words such as "image" and "species" too.
    header = _fullest([row for row in fitting if row is top[0] or not _has_picture(row, locator)])
    is_title = len(header) > max(map(len, top[1:]), default=len(header))
    if not header or is_title:
        return None
    return _TableStart(header, top.index(header) + 1)


def _start_by_contents(
    top: list[list[str]], min_columns: int, locator: Locator
) -> _TableStart | None:
    """Finds the first of the `top` rows that names a picture, and any header above it."""
    for position, row in enumerate(top):
        if len(row) >= min_columns and _has_picture(row, locator):
            header = _fullest(top[:position])
            if len(header) >= len(row) and _count_filled(header) >= min_columns:
                return _TableStart(header, top.index(header) + 1)
            return _TableStart([], position)
    return None


def _has_heading(row: list[str], role: str, flag_value: str | None) -> bool:
    """Returns whether a row has a heading that the flag gives, or without one a usual heading."""
    if flag_value:
        names = [flag_value, *flag_value.split(",")]
    else:
        names = f"{COLUMN_NAMES[role]} {RARER_NAMES[role]}".split()
    return not set(map(header_key, names)).isdisjoint(map(header_key, row))


def _has_picture(row: list[str], locator: Locator) -> bool:
    """Returns whether any cell of a row may name a picture."""
    return any(
        is_picture_name(cell) or is_url(cell) or locator.may_name_a_picture(cell)
        for cell in row
        if cell
    )


def _fullest(rows: list[list[str]]) -> list[str]:
    """Returns the row with most filled cells, since a title fills fewer than the header does."""
    return max(rows, key=_count_filled, default=[])


def _count_filled(cells: list[str]) -> int:
    return len(cells) - cells.count("")
