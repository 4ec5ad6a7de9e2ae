"""`--classes` and `--rename`: files that name classes."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from bcn_keras.common.console import log, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.spreadsheets import unescape_formula
from bcn_keras.dataset.names import speller
from bcn_keras.dataset.table import MAX_CLASSES, Dataset, Record, class_name
from bcn_keras.readers.lists.rows import Row, cell_at, ways_to_read
from bcn_keras.readers.lists.tabular import LINES_ABOVE_HEADER, header_key, is_heading
from bcn_keras.readers.lists.text import read_lines

NAME_HEADINGS = ("name", "classes", "classnames")


def read_class_names(flag: str, known: Collection[str] = ()) -> list[str]:
    """Returns the sorted names in the file of `--classes`, spelt as the `known` classes are."""
    respell = speller(known)
    return sorted({respell(name) for name in read_name_list(flag, "classes")})


def read_name_list(flag: str, flag_name: str) -> list[str]:
    """Reads a file with a class's name on each line or in a column, and keeps the file's order.

    Args:
        flag: The flag's value, which is the file's path.
        flag_name: The flag's name, for messages.
    """
    file = _require_file(flag_name, flag)
    described = _read_described_names(file)
    names = _read_plain_names(file) if described is None else [name for name, _ in described]
    if not names or len(names) > MAX_CLASSES:
        raise UserError(
            f"--{flag_name}={flag} must have from 1 to {MAX_CLASSES:,} names, one a line."
        )
    return names


def with_descriptions(table: Dataset, flag: str) -> Dataset:
    """Returns the table with any descriptions that the file of `--classes` gives its classes."""
    respell = speller(table.class_names)
    described = _read_described_names(_require_file("classes", flag)) or []
    given = {respell(name): description for name, description in described}
    pairs = zip(table.class_names, table.descriptions, strict=True)
    return dataclasses.replace(
        table, descriptions=tuple(given.get(name) or old for name, old in pairs)
    )


def _read_described_names(file: Path) -> list[tuple[str, str]] | None:
    """Returns each name and its description, or `None` unless the file is a table of names."""
    first_way, *_ = ways_to_read(file)
    is_text = file.suffix.lower() not in (".xlsx", ".json")
    try:
        rows = [cells for _, cells in first_way()]
    except UserError:  # A plain list may have a name with a lone quote.
        return None
    for position, header in enumerate(rows[:LINES_ABOVE_HEADER]):
        columns = [i for i, cell in enumerate(header) if _is_name_heading(cell)]
        if not columns or (is_text and len(list(filter(None, header))) < 2):
            continue
        keys = list(map(header_key, header))
        described = [keys.index("description")] if "description" in keys else []
        # Under `class,name`, the first may hold numbers.
        column = min(columns, key=lambda i: cell_at(rows[-1], i).isdecimal())
        return [
            (class_name(name), "".join(cell_at(cells, i) for i in described))
            for cells in rows[position + 1 :]
            if cells != header and re.search(r"\w", name := cell_at(cells, column))
        ]
    return None


def _is_name_heading(cell: str) -> bool:
    return is_heading(cell, "label") or header_key(cell) in NAME_HEADINGS


def _read_plain_names(file: Path) -> list[str]:
    """Returns the lines of a text file, without any heading."""
    # A spreadsheet ends each line in any empty cells.
    lines = list(filter(None, (line.rstrip(",;\t") for line in read_lines(file))))
    if lines and _is_name_heading(lines[0]):
        del lines[0]
    return list(filter(None, (class_name(_unquote(line)) for line in lines)))


def _unquote(line: str) -> str:
    """Removes the quotes that a spreadsheet puts around a name with a comma."""
    if line.startswith('"') and line.endswith('"'):
        return line[1:-1].replace('""', '"')
    return line


def read_renames(flag: str, known: Collection[str]) -> dict[str, str]:
    """Reads and checks the file of `--rename`, whose old names must be `known` classes.

    Returns:
        The new name for each old one. Several may get the same, which merges them.
    """
    respell = speller(known)
    file = _require_file("rename", flag)
    renames: dict[str, str] = {}
    for line, (old, new) in _read_name_pairs(file):
        where = f"{file}, line {line}"
        if not (old and new) or "\n" in new:
            raise UserError(f"{where} needs an old and a new name, each on one line.")
        old = respell(old)
        if old not in known:
            raise UserError(f"{where}: {old!r} is no class. They are {some(sorted(known), 20)}.")
        if renames.setdefault(old, class_name(new)) != class_name(new):
            raise UserError(f"{where} gives {old!r} a second new name. Keep one.")
    if not renames:
        raise UserError(f"--rename={flag} has no row under its header.")
    respell_as_remaining = speller(set(known) - renames.keys())
    renames = {old: respell_as_remaining(new) for old, new in renames.items()}
    log.info("Renaming %s.", some([f"{old} to {new}" for old, new in renames.items()]))
    return renames


def read_unchecked_renames(flag: str, known: Collection[str]) -> dict[str, str]:
    """Returns the rows of a `--rename` file unchecked, spelt as the `known` classes are."""
    respell = speller(known)
    pairs = _read_name_pairs(_require_file("rename", flag))
    return {respell(old): respell(new) for _, (old, new) in pairs}


def apply_renames(records: Iterable[Record], renames: Mapping[str, str]) -> list[Record]:
    """Returns the records with their new labels.

    A renamed class loses its description, which may not fit the new name.
    """
    changed = {old: new for old, new in renames.items() if new != old}
    return [
        record._replace(label=changed[record.label], description="")
        if record.label in changed
        else record
        for record in records
    ]


def _require_file(flag_name: str, value: str) -> Path:
    """Returns the path that a flag gives, which must be a file."""
    file = Path(value).expanduser()
    if not file.is_file():
        raise UserError(f"--{flag_name}={value} is not a file.")
    return file


def _read_name_pairs(file: Path) -> list[Row]:
    """Returns each row's line number, and its cells under the headings old and new."""
    for read_rows in ways_to_read(file):
        rows = list(read_rows())
        for position, (_, header) in enumerate(rows):
            keys = [header_key(cell).removesuffix("name").removesuffix("label") for cell in header]
            if "old" in keys and "new" in keys:
                columns = [keys.index("old"), keys.index("new")]
                return _select_columns(file, header, rows[position + 1 :], columns)
    raise UserError(f"{file} needs a header with the columns old and new.")


def _select_columns(
    file: Path, header: list[str], rows: list[Row], columns: list[int]
) -> list[Row]:
    """Cuts the rows down to `columns`. It skips a repeated header, and refuses a longer row."""
    for line, cells in rows:
        if any(cells[len(header) :]):
            raise UserError(f"{file}, line {line} has too many cells. Quote its names.")
    return [
        (line, [unescape_formula(cell_at(cells, column)) for column in columns])
        for line, cells in rows
        if cells != header
    ]
