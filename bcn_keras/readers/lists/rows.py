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
LISTED = re.compile(rf"(.+?(?:{'|'.join(map(re.escape, PICTURE_SUFFIXES))}))\"?\s+(\S.*)", re.I)
BLANK = re.compile(rf"[\s\"{SEPARATORS}\x1a]*")
INVISIBLE = re.compile("^[\\s\u200b\ufeff]+|[\\s\u200b\ufeff]+$")

Row = tuple[int, list[str]]  # A line number and its cells.
Rows = Callable[[], Iterator[Row]]


def ways_to_read(path: Path) -> list[Rows]:
    """A text as cells and as a list with spaces, or each sheet of a workbook. No row is empty."""
    suffix = path.suffix.lower()
    if suffix in (".xls", ".ods", ".numbers", ".parquet"):
        raise UserError(f"{path} is in a format that is not read. Save it as CSV or .xlsx.")
    if suffix in (".xlsx", ".xlsm"):
        return [functools.partial(iter, sheet) for sheet in _sheets(path)]
    if suffix in (".json", ".jsonl", ".ndjson"):
        return [functools.partial(iter, _objects(path))]
    text = read_text(path)
    lines = re.sub('"[^"]*"', "", text[:100_000]).split("\n")
    separator = max(SEPARATORS, key=lambda mark: sum(mark in line for line in lines))
    return [functools.partial(_delimited, path, text, separator), functools.partial(_spaced, text)]


def _is_blank(cells: list[str]) -> bool:
    return all(map(BLANK.fullmatch, cells))


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return value.strip() if value.isascii() else INVISIBLE.sub("", value)
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value)


def _delimited(path: Path, text: str, separator: str) -> Iterator[Row]:
    lines = io.StringIO(text)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line, start = 1, 0
    try:
        for raw in reader:
            cells = list(map(_cell, raw))
            if reader.line_num > line and _swallows_rows(
                text[start : lines.tell()], separator, cells
            ):
                raise csv.Error("a quote is never closed, and swallows the rows after it")
            if not _is_blank(cells):
                yield line, cells
            line, start = reader.line_num + 1, lines.tell()
    except csv.Error as error:
        raise UserError(f"{path}, line {line}: {error}. Look for an unclosed quote.") from None


def _swallows_rows(record: str, separator: str, cells: list[str]) -> bool:
    """Tells an unclosed quote from a note that truly has several lines."""
    inner = [line.split(separator) for cell in cells for line in cell.split("\n")[1:]]
    if any(len(row) >= max(len(cells), 2) and any(map(is_picture_name, row)) for row in inner):
        return True
    unpadded = io.StringIO(re.sub('" +', '"', record))
    try:
        list(csv.reader(unpadded, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        return bool(inner)
    return False


def _spaced(text: str) -> Iterator[Row]:
    """Both the path and the label may hold spaces, so the picture's suffix divides them."""
    rows = []
    for line, contents in enumerate(map(_cell, text.splitlines()), start=1):
        if match := LISTED.fullmatch(contents):
            rows.append((line, [match[1].removeprefix('"'), match[2]]))
        elif not _is_blank([contents]):
            rows.append((line, [contents] if is_picture_name(contents) else contents.split()))
    labels = {cells[1] for _, cells in rows if len(cells) == 2 and is_picture_name(cells[0])}
    parted = _without_splits(labels)
    for line, cells in rows:
        yield line, [cells[0], *parted[cells[1]]] if cells[1:] and cells[1] in parted else cells


def _without_splits(labels: set[str]) -> dict[str, list[str]]:
    """Each label that ends in a split, as the two. "freight train" and "blood test" do not."""
    words = {label: label.rsplit(maxsplit=1) for label in labels}
    parted = {k: w for k, w in words.items() if len(w) == 2 and w[1].lower() in SPLIT_NAMES}
    held = {name for name, split in parted.values() if SPLIT_NAMES[split.lower()] != "train"}
    spelt_out = {name for name, split in parted.values() if SPLIT_NAMES[split.lower()] == "train"}
    trained = spelt_out | (labels - parted.keys())
    if not held or (len(parted) < len(labels) and len(held & trained) < 2):
        return {}
    # Where "Banana train" is written out, "Banana tset" is a slip, and will be refused as one.
    slips = {k: w for k, w in words.items() if len(w) == 2 and w[0] in spelt_out}
    return parted | slips


def _sheets(path: Path) -> list[list[Row]]:
    import openpyxl  # Here, so that --help need not wait for it.

    try:
        with zipfile.ZipFile(path) as packed:
            if sum(member.file_size for member in packed.infolist()) > MAX_BYTES:
                raise ValueError("unpacked, it is over the limit of 2 GB")
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            sheets = []
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            for sheet in sorted(book.worksheets, key=lambda sheet: sheet.sheet_state != "visible"):
                sheet.reset_dimensions()  # Some programs state them wrongly.
                rows = enumerate((list(map(_cell, row)) for row in sheet.values), start=1)
                sheets.append([(line, cells) for line, cells in rows if not _is_blank(cells)])
            return sheets
    except Exception as error:  # A damaged workbook fails in the ZIP, the XML or its meaning.
        raise UserError(
            f"{path} cannot be read as a workbook: {first_line(error)}. Save it again as .xlsx, "
            "without a password, or as CSV."
        ) from None


def _objects(path: Path) -> list[Row]:
    """The keys as a header, then a row for each object."""
    objects: list[tuple[int, Any]]
    if path.suffix.lower() == ".json":
        document = read_json(path)
        objects = list(enumerate(document if isinstance(document, list) else [None], start=1))
    else:
        lines = enumerate(map(_cell, read_text(path).split("\n")), start=1)
        objects = [(line, parse_json(text, path, line)) for line, text in lines if text]
    if not all(isinstance(each, dict) for _, each in objects):
        raise NoLabelsError(
            f"{path} is neither COCO, nor an export of Label Studio, nor a list of objects that "
            "each have a path and a label."
        )
    keys = list(dict.fromkeys(key for _, each in objects for key in each))
    return [(0, keys), *((line, [_cell(each.get(key)) for key in keys]) for line, each in objects)]
