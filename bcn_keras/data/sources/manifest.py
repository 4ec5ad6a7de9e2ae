"""A CSV with a header, or a list file of a path and a label on each line."""

import csv
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from bcn_keras.data.index import SPLIT_NAMES, Record, class_name
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources.folders import PICTURE_SUFFIXES
from bcn_keras.data.sources.text import read_text
from bcn_keras.errors import UserError

# In falling order of preference, and spelt as `_header_key` leaves them.
COLUMN_NAMES = {
    "path": "path filepath imagepath imgpath filename file imagefile image img picture photo",
    "label": "label classname class labelname category species target labels",
    "split": "split subset set partition",
    "group": "group groupid burst",
}
SEPARATORS = ",;\t|"
LINES_ABOVE_HEADER = 30
MAX_BYTES = 2 * 1024**3
LISTED = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, PICTURE_SUFFIXES))})) +(\S.*)", re.I)

Row = tuple[int, list[str]]  # A line number and its cells.
Named = dict[str, str | None]  # The roles to look for, each with the user's name for its column.
OnConflict = Callable[[Record, str], None]


def read_manifest(
    path: Path, settings: DataSettings, on_conflict: OnConflict | None = None
) -> list[Record]:
    """Paths are relative to the file's own folder. Rows without a split are for training.

    A picture under two labels or splits is refused, unless `on_conflict` takes its later rows.
    """
    named = {role: getattr(settings, f"{role}_column") for role in COLUMN_NAMES}
    columns, width, rows = _find_table(path, _read(path), named)
    folder = str(path.parent)
    seen: dict[str, tuple[int, Record]] = {}
    for line, cells in rows:
        if any(cells[width:]):
            raise UserError(
                f"{path}, line {line} has more cells than the first. Put quotes around a path or "
                "label that holds the separator."
            )
        values = {role: cells[i] if i < len(cells) else "" for role, i in columns.items()}
        if all(_header_key(values[r]) in COLUMN_NAMES[r].split() for r in ("path", "label")):
            continue  # The header again, where two lists were joined.
        record = _record(values, folder, where=f"{path}, line {line}")
        first_line, first = seen.setdefault(record.path, (line, record))
        if first[:3] != record[:3]:
            conflict = (
                f"as {first.label} ({first.split}) on line {first_line}, and as {record.label} "
                f"({record.split}) on line {line}"
            )
            if on_conflict is None:
                raise UserError(
                    f"{path} lists {values['path']} twice: {conflict}. Keep one. "
                    "bcn_keras.check_data lists all such pictures."
                )
            on_conflict(record, conflict)
    if not seen:
        raise UserError(f"{path} has a header but lists no pictures.")
    return [record for _, record in seen.values()]


def read_paths(path: Path, path_column: str | None = None) -> list[str]:
    """The pictures of a file that has one on each line, or a column of them."""
    text = _read(path)
    cells = [line.strip() for line in text.splitlines() if line.strip()]
    if not all(cell.lower().endswith(PICTURE_SUFFIXES) for cell in cells):
        columns, _, rows = _find_table(path, text, {"path": path_column})
        cells = [row[columns["path"]] for _, row in rows if len(row) > columns["path"]]
    headers = COLUMN_NAMES["path"].split()
    return [_locate(str(path.parent), c) for c in cells if c and _header_key(c) not in headers]


def _read(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of 2 GB for a list of pictures.")
    return read_text(path)


def _locate(folder: str, written: str) -> str:
    picture = os.path.normpath(os.path.join(folder, written.replace("\\", "/")))
    if picture.isascii():
        return picture
    # macOS stores accents apart from their letters.
    spellings = (picture, *(unicodedata.normalize(form, picture) for form in ("NFC", "NFD")))
    return next(filter(os.path.exists, spellings), picture)


def _record(values: dict[str, str], folder: str, where: str) -> Record:
    for role in ("path", "label"):
        if not values[role]:
            raise UserError(f"{where}: the {role} is empty. Fill it in, or remove the line.")
        if "\n" in values[role]:
            raise UserError(f"{where}: the {role} spans several lines. Look for an unclosed quote.")
    split = values.get("split") or "train"
    if split.lower() not in SPLIT_NAMES:
        raise UserError(f"{where}: the split is {split!r}. It must be train, val or test.")
    picture = _locate(folder, values["path"])
    return Record(
        picture, class_name(values["label"]), SPLIT_NAMES[split.lower()], values.get("group", "")
    )


def _find_table(path: Path, text: str, named: Named) -> tuple[dict[str, int], int, Iterator[Row]]:
    """The position of each column, the number of cells in a row, and the rows of pictures."""
    needed = [role for role in ("path", "label") if role in named]
    for separator in SEPARATORS:
        rows = _rows(path, text, separator)
        for line, cells in itertools.islice(rows, LINES_ABOVE_HEADER):
            columns = _columns(cells, named)
            if set(needed) <= columns.keys():
                _check_header(cells, columns, named, where=f"{path}, line {line}")
                return columns, len(cells), rows

    for rows in (*(_rows(path, text, s) for s in SEPARATORS), _spaced_rows(text)):
        first = next(rows, (0, []))
        if len(first[1]) >= len(needed) and first[1][0].lower().endswith(PICTURE_SUFFIXES):
            columns = {"path": 0, "label": 1}
            if len(first[1]) > 2 and first[1][2].lower() in SPLIT_NAMES:
                columns["split"] = 2
            return columns, len(first[1]), itertools.chain([first], rows)

    raise UserError(
        f"{path} has no header with the columns {' and '.join(named[r] or r for r in needed)}; "
        f"it begins {text.strip()[:60]!r}. Rename the columns, or name them with "
        f"{' and '.join(f'--{role}_column' for role in needed)}."
    )


def _rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield reader.line_num, cells
    except csv.Error as error:
        raise UserError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None


def _spaced_rows(text: str) -> Iterator[Row]:
    """Both the path and the label may hold spaces, so the picture's suffix divides them."""
    for line, contents in enumerate(map(str.strip, text.splitlines()), start=1):
        if contents:
            match = LISTED.fullmatch(contents)
            yield line, list(match.groups()) if match else [contents]


def _header_key(cell: str) -> str:
    return re.sub(r"[\s_.#-]", "", class_name(cell).casefold())


def _columns(cells: list[str], named: Named) -> dict[str, int]:
    keys = [_header_key(cell) for cell in cells]
    columns = {}
    for role, own in named.items():
        names = [_header_key(own)] if own else COLUMN_NAMES[role].split()
        if found := [keys.index(name) for name in names if name in keys]:
            columns[role] = found[0]
    return columns


def _check_header(cells: list[str], columns: dict[str, int], named: Named, where: str) -> None:
    keys = [_header_key(cell) for cell in cells]
    for role, name in named.items():
        if name and role not in columns:
            raise UserError(f"{where}: --{role}_column={name} is not among {', '.join(cells)}.")
        if role not in columns:
            continue
        rivals = [key for key in keys if key in COLUMN_NAMES[role].split()]
        if keys.count(keys[columns[role]]) > 1:
            raise UserError(f"{where}: two columns are named {cells[columns[role]]}. Rename one.")
        # "class" beside "species" may be the taxonomic rank: only the user knows.
        if role == "label" and not name and len(rivals) > 1 and "label" not in rivals:
            raise UserError(
                f"{where}: the labels could be in {' or '.join(rivals)}. "
                "Choose one with --label_column."
            )
