"""A file as a table: its separator or sheet, and its header if it has one."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from bcn_keras.common.errors import UserError
from bcn_keras.dataset.table import class_name
from bcn_keras.readers.lists.paths import Locator, is_url
from bcn_keras.readers.lists.rows import Row, ways_to_read
from bcn_keras.readers.lists.text import NoLabelsError
from bcn_keras.readers.questions import flag
from bcn_keras.readers.walk import is_picture_name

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
    "diagnosis dx breed taxon tag tags",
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

    @functools.cached_property
    def keys(self) -> list[str]:
        return list(map(header_key, self.header))

    @functools.cached_property
    def width(self) -> int:
        return len(self.header) or max(len(cells) for _, cells in self.rows)

    def name(self, column: int) -> str:
        return "".join(self.header[column : column + 1]) or f"column {column + 1}"

    def column(self, column: int | None, limit: int | None = None) -> list[str]:
        """Its cells, which are empty where a row is short or the column is `None`."""
        rows = self.rows[:limit]
        return [row[column] if column is not None and column < len(row) else "" for _, row in rows]

    def paths(self, columns: Sequence[int]) -> list[str]:
        rows = zip(*map(self.column, columns), strict=True)
        return ["/".join(filter(None, cells)) if cells[-1] else "" for cells in rows]

    def besides(self, *taken: Sequence[int]) -> list[int]:
        return sorted({*range(self.width)}.difference(*taken))

    def named(self, names: str, among: Sequence[int] | None = None) -> list[int]:
        """The columns that have one of the `names`, in the order of those."""
        found = (i for name in names.split() for i, key in enumerate(self.keys) if key == name)
        return [i for i in found if among is None or i in among]

    def given(self, option: str, value: str | None) -> list[int]:
        """The columns that a flag gives by their names or numbers, with commas between."""
        names = [value] if value and self.named(header_key(value)) else (value or "").split(",")
        numbers = {str(i + 1): [i] for i in range(self.width)}
        found = {x: self.named(header_key(x)) or numbers.get(x, []) for x in filter(None, names)}
        for name in (name for name, columns in found.items() if len(columns) != 1):
            if found[name]:
                raise UserError(f"{self.file}: two columns are named {name}. Rename one.")
            header = ", ".join(map(self.name, range(self.width)))
            raise NoLabelsError(f"{self.file}: --{option}={name} is not among {header}.")
        return [column for [column] in found.values()]

    def flag(self, role: str, columns: Sequence[int]) -> str:
        """The flag that gives these columns."""
        is_named = [self.named(header_key(self.name(i))) == [i] for i in columns]
        names = [self.name(i) if all(is_named) else str(i + 1) for i in columns]
        return flag(f"{role}_column", ",".join(names))


def header_key(cell: str) -> str:
    return re.sub(r"[\s_.#-]", "", class_name(cell).casefold())


def is_heading(cell: str, role: str) -> bool:
    return header_key(cell) in COLUMN_NAMES[role].split()


def find_table(path: Path, named: Named, locator: Locator) -> Table:
    """The first way to read the file that shows the `named` columns, or else names pictures."""
    ways = ways_to_read(path)
    top_of = functools.cache(lambda rows: [x for _, x in islice(rows(), LINES_ABOVE_HEADER)])
    needed = [role for role in ("path", "label") if role in named]

    def names_a_picture(row: list[str]) -> bool:
        return any(
            is_picture_name(x) or is_url(x) or locator.may_name_a_picture(x) for x in row if x
        )

    def is_named(row: list[str], role: str) -> bool:
        own = named[role]
        names = (
            [own, *own.split(",")] if own else f"{COLUMN_NAMES[role]} {RARER_NAMES[role]}".split()
        )
        return not {*map(header_key, names)}.isdisjoint(map(header_key, row))

    def by_names(top: list[list[str]], roles: Sequence[str] = needed) -> Start | None:
        """A title, or a picture's own row, may hold words such as "image" and "species" too."""
        fits = [row for row in top if all(is_named(row, role) for role in roles)]
        header = _fullest([row for row in fits if row is top[0] or not names_a_picture(row)])
        is_title = len(header) > max(map(len, top[1:]), default=len(header))
        return (header, top.index(header) + 1) if header and not is_title else None

    def by_contents(top: list[list[str]]) -> Start | None:
        for i, row in enumerate(top):
            if len(row) >= len(needed) and names_a_picture(row):
                header = _fullest(top[:i])
                is_header = len(header) >= len(row) and sum(map(bool, header)) >= len(needed)
                return (header, top.index(header) + 1) if is_header else ([], i)
        return None

    for find in (by_names, by_contents, functools.partial(by_names, roles=["path"])):
        for rows in ways:
            if start := find(top_of(rows)):
                header, above = start
                body = islice(rows(), above, None)
                # Where two lists were joined, the header comes again.
                return Table(path, header, [row for row in body if row[1] != header])
    beginning = ",".join(next((top[0] for top in map(top_of, ways) if top), []))[:60]
    flags = " and ".join(f"--{role}_column" for role in needed)
    raise NoLabelsError(
        f"{path} has no header with the columns {' and '.join(named[r] or r for r in needed)}; "
        f"it begins {beginning!r}. Name them with {flags}, or give the pictures' folder as "
        "--image_root."
    )


def _fullest(rows: list[list[str]]) -> list[str]:
    """A title fills fewer cells than the header does."""
    return max(rows, key=lambda cells: sum(map(bool, cells)), default=[])
