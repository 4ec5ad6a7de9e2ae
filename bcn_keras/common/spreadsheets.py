"""Writes CSV files that people open in spreadsheets. Each appears whole, or not at all."""

import contextlib
import csv
import glob
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

from bcn_keras.common.files import atomic
from bcn_keras.common.outputs import claimed, replacing

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
TEXT = {"encoding": "utf-8", "errors": "surrogateescape"}

WriteRow = Callable[[Iterable], None]


@contextlib.contextmanager
def writing_rows(path: Path, header: Sequence[str]) -> Iterator[WriteRow]:
    """Yields a function that writes one row. The file appears when the block ends."""
    with atomic(path) as draft, _open_for_appending(draft) as file:
        write = _row_writer(file)
        write(header)
        yield write


@contextlib.contextmanager
def resuming_rows(
    path: Path, header: Sequence[str], job: str
) -> Iterator[tuple[WriteRow, list[list[str]]]]:
    """Does what `writing_rows` does, but goes on where a stopped job of the same name left off.

    Yields:
        A function that writes one row, and the rows that the stopped job had written.
    """
    partial = path.with_name(f".{path.name}.{job}.partial")
    with claimed(path):
        with _open_for_appending(partial) as file:
            # A kill may have cut the last row.
            before_last_break, line_break, _ = partial.read_bytes().rpartition(b"\r\n")
            whole_rows = before_last_break + line_break
            file.truncate(len(whole_rows))
            write = _row_writer(file)
            if not whole_rows:
                write(header)
            written = list(csv.reader(io.StringIO(whole_rows.decode(**TEXT), newline="")))
            yield write, written[1:]
        with replacing(path):
            partial.replace(path)
        for outdated in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
            outdated.unlink()


def _open_for_appending(path: Path) -> TextIO:
    """Opens a file with line buffering, so that a kill loses no finished row."""
    return path.open("a", buffering=1, encoding=TEXT["encoding"], errors=TEXT["errors"], newline="")


def _row_writer(file: TextIO) -> WriteRow:
    writer = csv.writer(file)
    return lambda row: writer.writerow(map(_format_cell, row))


def escape_formula(text: str) -> str:
    """Puts an apostrophe before a user's text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(FORMULA_STARTS) else text


def unescape_formula(cell: str) -> str:
    """Returns a cell's text without the apostrophe that `escape_formula` may have put there."""
    return cell[1:] if escape_formula(cell[1:]) == cell else cell


def _format_cell(value: object) -> object:
    if isinstance(value, str):
        return escape_formula(value)
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.6f}" if isinstance(value, float) else value
