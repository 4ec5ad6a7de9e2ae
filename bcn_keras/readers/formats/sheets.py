"""The tables of an export, which are known by their columns' names."""

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from bcn_keras.common.console import in_silence
from bcn_keras.common.errors import UserError
from bcn_keras.common.stamps import stamp
from bcn_keras.readers.layouts.layout import MAX_IN_A_FOLDER, Location
from bcn_keras.readers.lists.columns import is_marked
from bcn_keras.readers.lists.rows import Rows, ways_to_read
from bcn_keras.readers.lists.tabular import LINES_ABOVE_HEADER, header_key
from bcn_keras.readers.walk import is_picture_name

SUFFIXES = (".csv", ".tsv", ".xlsx")
MISSING = ("NA", "NaN", "nan")  # As R and pandas write an empty cell.

_key = functools.lru_cache(4096)(header_key)


class Header:
    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        self.positions = {_key(name): i for i, name in reversed([*enumerate(names)]) if name}

    def __contains__(self, name: str) -> bool:
        return _key(name) in self.positions

    def has(self, columns: str) -> bool:
        """Takes names with spaces between them, and bars between those of which one will do."""
        return all(any(x in self for x in each.split("|")) for each in columns.split())


class SheetRow(NamedTuple):
    header: Header
    cells: Sequence[str]
    line: int = 0

    @classmethod
    def of(cls, fields: Mapping[str, object]) -> Self:
        """Of the plain values among the `fields` of a JSON object or the like."""
        plain = {k: str(x).strip() for k, x in fields.items() if isinstance(x, str | int | float)}
        return cls(_header(*plain), list(plain.values()))

    def get(self, *names: str) -> str:
        """The first of those cells that is there and filled."""
        for name in names:
            i = self.header.positions.get(_key(name), len(self.cells))
            if i < len(self.cells) and (cell := self.cells[i]) and cell not in MISSING:
                # Where a column of ids has a gap, pandas writes 17 as 17.0.
                return cell[:-2] if cell.endswith(".0") and cell[:-2].isdecimal() else cell
        return ""

    def items(self) -> list[tuple[str, str]]:
        """The filled cells, under their names."""
        return [pair for pair in zip(self.header.names, self.cells, strict=False) if all(pair)]

    def is_true(self, name: str) -> bool:
        return bool(is_marked(self.get(name)))

    @property
    def place(self) -> str:
        return f"line {self.line}"

    @property
    def problem(self) -> str:
        return "it has more cells than the header" * any(self.cells[len(self.header.names) :])


class Sheet(NamedTuple):
    file: Path
    header: Header
    rows: list[SheetRow]

    def by(self, name: str) -> dict[str, list[SheetRow]]:
        rows = defaultdict(list)
        for row in self.rows:
            rows[row.get(name)].append(row)
        return {cell: own for cell, own in rows.items() if cell}


@functools.lru_cache(256)
def _header(*names: str) -> Header:
    return Header(names)


def tables_at(location: Location) -> list[Path]:
    """The file itself, or the folder's tables, less those that are notes on one picture."""
    if location.path.is_file():
        return [location.path] * (location.path.suffix.lower() in (*SUFFIXES, ".txt"))
    tables = [file for file in location.files if file.name.lower().endswith(SUFFIXES)]
    if len(tables) > MAX_IN_A_FOLDER:
        pictures = {file.stem for file in location.files if is_picture_name(file.name)}
        tables = [file for file in tables if file.stem not in pictures]
    return [file for file in tables if file.is_file()]


def sheets_among(files: Iterable[Path], columns: str) -> list[Sheet]:
    """Those that have the `columns`, which are written as `Header.has` takes them."""
    return [sheet for file in files if (sheet := read_sheet(file, columns))]


def sheet_beside(file: Path, start: str, columns: str) -> Sheet | None:
    """The table in the folder of `file` that has the `columns`, and a name with that `start`."""
    named = [x for x in file.parent.iterdir() if x.name.lower().startswith(start) and x.is_file()]
    tables = sorted((x for x in named if x.suffix.lower() in SUFFIXES), key=lambda x: len(x.name))
    return next(filter(None, (read_sheet(each, columns) for each in tables)), None)


def read_sheet(file: Path, columns: str) -> Sheet | None:
    way = way_to(file, columns)
    return None if way is None else sheet_of(file, ways_to_read(file)[way], columns)


def way_to(file: Path, columns: str) -> int | None:
    """Which of the `ways_to_read` shows the `columns`, if any does."""
    tops = enumerate(_tops(file, stamp(str(file))))
    return next((way for way, top in tops if any(header.has(columns) for header in top)), None)


def sheet_of(file: Path, rows: Rows, columns: str) -> Sheet | None:
    """From the first row that has the `columns`. Where tables were joined, it comes again."""
    body = rows()
    for _, names in itertools.islice(body, LINES_ABOVE_HEADER):
        if (header := Header(names)).has(columns):
            return Sheet(
                file, header, [SheetRow(header, x, line) for line, x in body if x != names]
            )
    return None


@functools.lru_cache(64)
def _tops(file: Path, version: bytes) -> list[list[Header]]:
    """What could be the header, in each way to read the file. Every format asks for it."""

    def top(rows: Rows) -> Iterator[Header]:
        with contextlib.suppress(UserError):
            yield from (Header(cells) for _, cells in itertools.islice(rows(), LINES_ABOVE_HEADER))

    with contextlib.suppress(UserError, OSError), in_silence():  # The generic reader names these.
        return [list(top(rows)) for rows in ways_to_read(file)]
    return []
