"""Writing CSV files that people open in spreadsheets. Each appears whole, or not at all."""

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

Write = Callable[[Iterable], None]


@contextlib.contextmanager
def writing_rows(path: Path, header: Sequence[str]) -> Iterator[Write]:
    with atomic(path) as draft, _opened(draft) as file:
        write = _writer(file)
        write(header)
        yield write


@contextlib.contextmanager
def resuming_rows(
    path: Path, header: Sequence[str], job: str
) -> Iterator[tuple[Write, list[list[str]]]]:
    """Like `writing_rows`, and gives the rows that a stopped job of the same name had written."""
    partial = path.with_name(f".{path.name}.{job}.partial")
    with claimed(path):
        with _opened(partial) as file:
            contents = partial.read_bytes()
            whole = b"".join(contents.rpartition(b"\r\n")[:2])  # A kill may have cut the last row.
            file.truncate(len(whole))
            write = _writer(file)
            if not whole:
                write(header)
            yield write, list(csv.reader(io.StringIO(whole.decode(**TEXT), newline="")))[1:]
        with replacing(path):
            partial.replace(path)
        for outdated in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
            outdated.unlink()


def _opened(path: Path) -> TextIO:
    return path.open("a", 1, TEXT["encoding"], TEXT["errors"], newline="")


def _writer(file: TextIO) -> Write:
    writer = csv.writer(file)
    return lambda row: writer.writerow(map(_cell, row))


def as_written(text: str) -> str:
    """A user's text must not run as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(FORMULA_STARTS) else text


def as_read(cell: str) -> str:
    """Undoes `as_written`."""
    return cell[1:] if as_written(cell[1:]) == cell else cell


def _cell(value: object) -> object:
    if isinstance(value, str):
        return as_written(value)
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.6f}" if isinstance(value, float) else value
