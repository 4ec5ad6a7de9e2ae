"""Writing CSV files that people open in spreadsheets."""

import contextlib
import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from bcn_keras.errors import UserError

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@contextlib.contextmanager
def writing_rows(path: Path, header: Sequence[str]) -> Iterator[Callable[[Iterable], None]]:
    """Gives a function that writes one row through to the file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", 1, "utf-8", errors="surrogateescape", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        yield lambda row: writer.writerow(map(_cell, row))


def require_replaceable(path: Path, header: Sequence[str]) -> None:
    """An output may replace an earlier one of its kind, but no other file of the user's."""
    if path.is_dir():
        raise UserError(f"--output={path} is a folder. Give the name of a CSV file.")
    if path.is_file():
        with path.open("rb") as file:
            if not (start := ",".join(header).encode()).startswith(file.read(len(start))):
                raise UserError(f"{path} holds something else. Give another --output.")


def _cell(value: object) -> object:
    if isinstance(value, str):  # A user's text must not run as a formula.
        return f"'{value}" if value.lstrip(" ").startswith(FORMULA_STARTS) else value
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.6f}" if isinstance(value, float) else value
