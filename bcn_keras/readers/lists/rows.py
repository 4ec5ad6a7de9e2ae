"""A file as rows of cells: delimited text, a list with spaces, a workbook or JSON objects."""

import csv
import functools
import io
import json
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bcn_keras.common.errors import UserError, first_line
from bcn_keras.dataset.table import SPLIT_NAMES
from bcn_keras.readers.lists.text import MAX_BYTES, NoLabelsError, parse_json, read_json, read_text
from bcn_keras.readers.walk import PICTURE_SUFFIXES, is_picture_name

SEPARATORS = "\t;,|"  # The one that most lines have is meant, and of equals the first.
PATH_AND_LABEL = re.compile(
    rf"(.+?(?:{'|'.join(map(re.escape, PICTURE_SUFFIXES))}))\"?\s+(\S.*)", re.IGNORECASE
)
WIDE_GAP = re.compile(r"\s{2,}|\t")
NUMBER = re.compile(r"-?[\d.]+")
FRACTION = re.compile(r"-?[01]?\.\d+")
BLANK_CELL = re.compile(rf"[\s\"{SEPARATORS}\x1a]*")
INVISIBLE_PADDING = re.compile("^[\\s\u200b\ufeff]+|[\\s\u200b\ufeff]+$")

Row = tuple[int, list[str]]  # A line number and its cells.
RowReader = Callable[[], Iterator[Row]]  # Each call starts again from the first row.


def ways_to_read(path: Path) -> list[RowReader]:
    """Returns a reader of rows for each way in which a file can be read. No row is empty.

    A text can be read as delimited cells and as a list with spaces. A workbook has a way for each
    sheet, and JSON has one.
    """
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers", ".parquet"):
        raise UserError(f"{path} is in a format that is not read. Save it as CSV or .xlsx.")
    if suffix in (".xlsx", ".xlsm"):
        return [functools.partial(iter, sheet) for sheet in _read_sheets(path)]
    if suffix in (".json", ".jsonl", ".ndjson"):
        return [functools.partial(iter, _read_json_rows(path))]
    text = read_text(path)
    return [
        functools.partial(_delimited_rows, path, text, _guess_separator(text)),
        functools.partial(_spaced_rows, text),
    ]


def cell_at(cells: list[str], column: int) -> str:
    """Returns a row's cell, or an empty one if the row is too short."""
    return cells[column] if column < len(cells) else ""


def _guess_separator(text: str) -> str:
    """Returns the separator that most of the first lines have outside quotes."""
    lines = re.sub('"[^"]*"', "", text[:100_000]).split("\n")
    return max(SEPARATORS, key=lambda separator: sum(1 for line in lines if separator in line))


def _is_blank(cells: list[str]) -> bool:
    return all(map(BLANK_CELL.fullmatch, cells))


def _cell_text(value: Any) -> str:
    """Returns a value from a text, a workbook or JSON as a cell's text, without padding."""
    if isinstance(value, str):
        return value.strip() if value.isascii() else INVISIBLE_PADDING.sub("", value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def _delimited_rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    """Yields the rows of a CSV text, each with the line that it starts on."""
    stream = io.StringIO(text)
    reader = csv.reader(stream, delimiter=separator, skipinitialspace=True)
    line = 1
    offset = 0
    try:
        for raw_cells in reader:
            cells = list(map(_cell_text, raw_cells))
            spans_lines = reader.line_num > line
            if spans_lines and _has_unclosed_quote(text[offset : stream.tell()], separator, cells):
                raise csv.Error("a quote is never closed, and swallows the rows after it")
            if not _is_blank(cells):
                yield line, cells
            line = reader.line_num + 1
            offset = stream.tell()
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Look for an unclosed quote.") from None


def _has_unclosed_quote(row_text: str, separator: str, cells: list[str]) -> bool:
    """Tells a quote that swallows further rows from a note that truly has several lines."""
    inner_rows = [line.split(separator) for cell in cells for line in cell.split("\n")[1:]]
    min_cells = max(len(cells), 2)
    if any(len(row) >= min_cells and any(map(is_picture_name, row)) for row in inner_rows):
        return True
    unpadded = io.StringIO(re.sub('" +', '"', row_text))
    try:
        list(csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return bool(inner_rows)
    return False


def _spaced_rows(text: str) -> Iterator[Row]:
    """Yields the rows of a list that has spaces between a path, a label and perhaps a split.

    Both the path and the label may hold spaces, so the picture's suffix divides them.
    """
    rows = []
    for line, contents in enumerate(map(_cell_text, text.splitlines()), start=1):
        if match := PATH_AND_LABEL.fullmatch(contents):
            rows.append((line, [match[1].removeprefix('"'), match[2]]))
        elif not _is_blank([contents]):
            rows.append((line, [contents] if is_picture_name(contents) else contents.split()))
    labels = {cells[1] for _, cells in rows if len(cells) == 2 and is_picture_name(cells[0])}
    parts = _separate_columns(labels) or _separate_splits(labels)
    for line, cells in rows:
        if len(cells) > 1 and cells[1] in parts:
            yield line, [cells[0], *parts[cells[1]]]
        else:
            yield line, cells


def _separate_columns(labels: set[str]) -> dict[str, list[str]]:
    """Returns the cells of each would-be label, if all are several columns with spaces between.

    Wide gaps show that, and so do numbers. A single space may well lie inside a name.
    """
    words = {label: label.split() for label in labels}
    at_gaps = {label: WIDE_GAP.split(label) for label in labels}
    num_with_gaps = sum(1 for cells in at_gaps.values() if len(cells) > 1)
    are_numbers = all(
        all(map(NUMBER.fullmatch, cells)) or any(map(FRACTION.fullmatch, cells))
        for cells in words.values()
    )
    # The widest cell of a column may have only one space after it.
    is_aligned = are_numbers or 2 * num_with_gaps >= len(labels)
    for way in (at_gaps, words) if is_aligned else ():
        widths = set(map(len, way.values()))
        if len(widths) == 1 and widths != {1}:
            return way
    return {}


def _separate_splits(labels: set[str]) -> dict[str, list[str]]:
    """Returns the class and the split for each label that ends in the name of a split.

    "freight train" and "blood test" are whole labels. So nothing is separated unless some labels
    end in val or test, and either all end in a split or two held-out classes are trained on too.
    """
    words = {label: label.rsplit(maxsplit=1) for label in labels}
    pairs = {label: pair for label, pair in words.items() if len(pair) == 2}
    separated = {label: pair for label, pair in pairs.items() if pair[1].lower() in SPLIT_NAMES}
    held_out = set()
    marked_as_train = set()
    for name, split in separated.values():
        if SPLIT_NAMES[split.lower()] == "train":
            marked_as_train.add(name)
        else:
            held_out.add(name)
    trained = marked_as_train | (labels - separated.keys())
    if not held_out or (len(separated) < len(labels) and len(held_out & trained) < 2):
        return {}
    # Where "Banana train" is written out, "Banana tset" is a typo, and will be refused as one.
    typos = {label: pair for label, pair in pairs.items() if pair[0] in marked_as_train}
    return separated | typos


def _read_sheets(path: Path) -> list[list[Row]]:
    """Returns the rows of each sheet of a workbook, with the visible sheets first."""
    import openpyxl  # Here, so that --help need not wait for it.

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError("unpacked, it is over the limit of 2 GB")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            sheets = []
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for sheet in sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible"):
                sheet.reset_dimensions()  # Some programs state them wrongly.
                rows = enumerate((list(map(_cell_text, row)) for row in sheet.values), start=1)
                sheets.append([(line, cells) for line, cells in rows if not _is_blank(cells)])
            return sheets
    except Exception as error:  # A damaged workbook fails in the ZIP, the XML or its meaning.
        raise UserError(
            f"{path} cannot be read as a workbook: {first_line(error)}. Save it again as .xlsx, "
            "without a password, or as CSV."
        ) from None


def _read_json_rows(path: Path) -> list[Row]:
    """Reads a JSON list or JSON lines as a header of the keys, then a row for each object."""
    items: list[tuple[int, Any]]
    if path.suffix.lower() == ".json":
        document = read_json(path)
        if not isinstance(document, list):
            raise _not_a_list_of_objects(path)
        items = list(enumerate(document, start=1))
    else:
        lines = enumerate(map(_cell_text, read_text(path).split("\n")), start=1)
        items = [(line, parse_json(text, path, line)) for line, text in lines if text]
    if not all(isinstance(item, dict) for _, item in items):
        raise _not_a_list_of_objects(path)
    keys = list(dict.fromkeys(key for _, item in items for key in item))
    rows = [(line, [_cell_text(item.get(key)) for key in keys]) for line, item in items]
    return [(0, keys), *rows]


def _not_a_list_of_objects(path: Path) -> NoLabelsError:
    return NoLabelsError(
        f"{path} is neither COCO, nor an export of Label Studio, nor a list of objects that "
        "each have a path and a label."
    )
