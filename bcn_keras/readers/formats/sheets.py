"""The tables of an export, which are recognised by the names of their columns.

An argument called `columns` is a pattern of required columns, as `Header.has` takes it.
"""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from bcn_keras.common.console import in_silence
from bcn_keras.common.errors import UserError
from bcn_keras.common.stamps import stamp
from bcn_keras.readers.layouts.layout import MAX_LABEL_FILES_PER_FOLDER, Location
from bcn_keras.readers.lists import binomials
from bcn_keras.readers.lists.columns import parse_yes_no
from bcn_keras.readers.lists.rows import RowReader, ways_to_read
from bcn_keras.readers.lists.tabular import LINES_ABOVE_HEADER, header_key
from bcn_keras.readers.walk import is_picture_name

TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".csv.gz", ".tsv.gz")
MISSING_VALUES = ("NA", "NaN", "nan")  # R and pandas write these for an empty cell.

_cached_header_key = functools.lru_cache(4096)(header_key)


class Header:
    """The names of a table's columns, which are looked up without regard to case or separators.

    Attributes:
        names: The names as they are written.
        positions: Each column's index, by its `header_key`. Of two with one key, the first counts.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.positions: dict[str, int] = {}
        for i, name in enumerate(names):
            if _cached_header_key(name):
                self.positions.setdefault(_cached_header_key(name), i)

    def __contains__(self, name: str) -> bool:
        return _cached_header_key(name) in self.positions

    def has(self, columns: str) -> bool:
        """Returns whether the header has all the required columns.

        Args:
            columns: Names with spaces between them, and bars between alternatives. "id file|path"
                requires `id`, and either `file` or `path`.
        """
        return all(
            any(name in self for name in alternatives.split("|"))
            for alternatives in columns.split()
        )


class SheetRow(NamedTuple):
    """A row of a table, whose cells are read by the names of their columns."""

    header: Header
    cells: list[str]
    line: int = 0

    @classmethod
    def from_fields(cls, fields: Mapping[str, object]) -> Self:
        """Makes a row of the strings and numbers among the fields of a JSON object or the like."""
        cells = {
            name: str(value).strip()
            for name, value in fields.items()
            if isinstance(value, str | int | float)
        }
        return cls(_shared_header(*cells), list(cells.values()))

    def get(self, *names: str) -> str:
        """Returns the first filled cell among those columns, or an empty string."""
        for name in names:
            position = self.header.positions.get(_cached_header_key(name))
            if position is None or position >= len(self.cells):
                continue
            cell = self.cells[position]
            if cell and cell not in MISSING_VALUES:
                # Where a column of ids has a gap, pandas writes 17 as 17.0.
                return cell[:-2] if cell.endswith(".0") and cell[:-2].isdecimal() else cell
        return ""

    def items(self) -> list[tuple[str, str]]:
        """Returns (heading, cell) for each filled cell that has a heading."""
        pairs = zip(self.header.names, self.cells, strict=False)
        return [(name, cell) for name, cell in pairs if name and cell]

    def is_true(self, name: str) -> bool:
        """Returns whether the cell in that column says yes."""
        return bool(parse_yes_no(self.get(name)))

    @property
    def place(self) -> str:
        """The row's place in its file, as messages give it."""
        return f"line {self.line}"

    @property
    def problem(self) -> str:
        """The reason why the row cannot be used, or an empty string."""
        surplus_cells = self.cells[len(self.header.names) :]
        return "it has more cells than the header" if any(surplus_cells) else ""


class Sheet(NamedTuple):
    """A table that has been read from a file."""

    file: Path
    header: Header
    rows: list[SheetRow]

    def put_genus_before_epithets(self, classes: Collection[str]) -> None:
        """Turns any epithets into whole names, unless they are a run's `classes`."""
        binomials.put_genus_before_epithets(
            self.header.names, [row.cells for row in self.rows], classes
        )

    def group_by(self, name: str) -> dict[str, list[SheetRow]]:
        """Groups the rows by their cell in a column, and leaves out those where it is empty."""
        groups = defaultdict(list)
        for row in self.rows:
            groups[row.get(name)].append(row)
        return {cell: rows for cell, rows in groups.items() if cell}


@functools.lru_cache(256)
def _shared_header(*names: str) -> Header:
    """Returns a cached header, so that rows with the same fields share one."""
    return Header(names)


def tables_at(location: Location) -> list[Path]:
    """Returns the file itself if it may be a table, or else the folder's tables.

    In a folder with many tables, those named after a picture are notes on it, and are left out.
    """
    if location.path.is_file():
        is_table = location.path.name.lower().endswith((*TABLE_SUFFIXES, ".txt"))
        return [location.path] if is_table else []
    tables = [file for file in location.files if file.name.lower().endswith(TABLE_SUFFIXES)]
    if len(tables) > MAX_LABEL_FILES_PER_FOLDER:
        picture_stems = {file.stem for file in location.files if is_picture_name(file.name)}
        tables = [file for file in tables if file.stem not in picture_stems]
    return [file for file in tables if file.is_file()]


def sheets_among(files: Iterable[Path], columns: str) -> list[Sheet]:
    """Reads those of the files that have the `columns`."""
    sheets = (read_sheet(file, columns) for file in files)
    return [sheet for sheet in sheets if sheet]


def sheet_beside(file: Path, prefix: str, columns: str) -> Sheet | None:
    """Reads the table beside `file` that has the `columns` and whose name starts with `prefix`.

    If there are several, the one with the shortest name is read.
    """
    tables = [
        path
        for path in file.parent.iterdir()
        if path.name.lower().startswith(prefix)
        and path.is_file()
        and path.name.lower().endswith(TABLE_SUFFIXES)
    ]
    for table in sorted(tables, key=lambda path: len(path.name)):
        sheet = read_sheet(table, columns)
        if sheet:
            return sheet
    return None


def read_sheet(file: Path, columns: str) -> Sheet | None:
    """Reads a table, or returns `None` if it lacks the `columns`."""
    way = _find_way_to_read(file, columns)
    return None if way is None else parse_sheet(file, ways_to_read(file)[way], columns)


def has_columns(file: Path, columns: str) -> bool:
    """Returns whether a file's first rows include a header with the `columns`."""
    return _find_way_to_read(file, columns) is not None


def parse_sheet(file: Path, rows: RowReader, columns: str) -> Sheet | None:
    """Makes a sheet whose header is the first row with the `columns`, if one is near the top.

    Where tables were joined, the header comes again further down. Those rows are left out.
    """
    remaining = rows()
    for _, names in itertools.islice(remaining, LINES_ABOVE_HEADER):
        header = Header(names)
        if header.has(columns):
            body = [SheetRow(header, cells, line) for line, cells in remaining if cells != names]
            return Sheet(file, header, body)
    return None


def _find_way_to_read(file: Path, columns: str) -> int | None:
    """Returns the index of the first of the `ways_to_read` that shows the `columns`, if any."""
    for way, headers in enumerate(_candidate_headers(file, stamp(str(file)))):
        if any(header.has(columns) for header in headers):
            return way
    return None


@functools.lru_cache(64)
def _candidate_headers(file: Path, version: bytes) -> list[list[Header]]:
    """Returns the rows that could be the header, for each way to read the file.

    Every format asks for them, so they are cached. `version` serves only as part of the key.
    """

    def first_rows(rows: RowReader) -> Iterator[Header]:
        with contextlib.suppress(UserError):
            yield from (Header(cells) for _, cells in itertools.islice(rows(), LINES_ABOVE_HEADER))

    # The reader of plain tables reports these faults.
    with contextlib.suppress(UserError, OSError), in_silence():
        return [list(first_rows(rows)) for rows in ways_to_read(file)]
    return []
