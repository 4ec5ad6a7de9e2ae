"""`--classes` and `--rename`: files that name classes."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from bcn_keras.common.console import log, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.spreadsheets import as_read
from bcn_keras.dataset.names import speller
from bcn_keras.dataset.table import MAX_CLASSES, Record, class_name
from bcn_keras.readers.lists.rows import Row, ways_to_read
from bcn_keras.readers.lists.tabular import header_key, is_heading
from bcn_keras.readers.lists.text import read_lines

NAME_HEADINGS = ("name", "classes", "classnames")


def read_class_names(flag: str, known: Collection[str] = ()) -> list[str]:
    """Gives the sorted names of `--classes`. Those of the `known` classes get their spelling."""
    return sorted({*map(speller(known), names_in(flag, "classes"))})


def names_in(flag: str, flag_name: str) -> list[str]:
    """Reads a file with a class's name on each line, in its order."""
    # A spreadsheet ends each line in any empty cells, and quotes a name with a comma.
    lines = [line.rstrip(",;\t") for line in read_lines(_file(flag_name, flag))]
    lines = list(filter(None, lines))
    if lines and (is_heading(lines[0], "label") or header_key(lines[0]) in NAME_HEADINGS):
        del lines[0]
    unquoted = (x[1:-1].replace('""', '"') if x[:1] == x[-1:] == '"' else x for x in lines)
    names = list(filter(None, map(class_name, unquoted)))
    if not names or len(names) > MAX_CLASSES:
        raise UserError(
            f"--{flag_name}={flag} must have from 1 to {MAX_CLASSES:,} names, one a line."
        )
    return names


def read_renames(flag: str, known: Collection[str]) -> dict[str, str]:
    """From each old name to its new one. Several may get the same, which merges them."""
    renames, spelt = dict[str, str](), speller(known)
    for line, (old, new) in _pairs(file := _file("rename", flag)):
        where = f"{file}, line {line}"
        if not (old and new) or "\n" in new:
            raise UserError(f"{where} needs an old and a new name, each on one line.")
        if (old := spelt(old)) not in known:
            raise UserError(f"{where}: {old!r} is no class. They are {some(sorted(known), 20)}.")
        if renames.setdefault(old, class_name(new)) != class_name(new):
            raise UserError(f"{where} gives {old!r} a second new name. Keep one.")
    if not renames:
        raise UserError(f"--rename={flag} has no row under its header.")
    spelt = speller({*known} - renames.keys())
    renames = {old: spelt(new) for old, new in renames.items()}
    log.info("Renaming %s.", some([f"{old} to {new}" for old, new in renames.items()]))
    return renames


def renames_in(flag: str, known: Collection[str]) -> dict[str, str]:
    """Gives a file's rows as they stand, but in the spelling of the `known` classes."""
    spelt = speller(known)
    return {spelt(old): spelt(new) for _, (old, new) in _pairs(_file("rename", flag))}


def renamed(records: Iterable[Record], renames: Mapping[str, str]) -> list[Record]:
    """A description may not fit the new name, so it goes."""
    changed = {old: new for old, new in renames.items() if new != old}
    return [
        record._replace(label=changed[record.label], description="")
        if record.label in changed
        else record
        for record in records
    ]


def _file(name: str, flag: str) -> Path:
    if not (file := Path(flag).expanduser()).is_file():
        raise UserError(f"--{name}={flag} is not a file.")
    return file


def _pairs(file: Path) -> list[Row]:
    """The cells under the headings old and new."""
    for way in ways_to_read(file):
        rows = list(way())
        for place, (_, header) in enumerate(rows):
            keys = [header_key(cell).removesuffix("name").removesuffix("label") for cell in header]
            if {"old", "new"} <= {*keys}:
                if long := [line for line, cells in rows[place:] if any(cells[len(header) :])]:
                    raise UserError(f"{file}, line {long[0]} has too many cells. Quote its names.")
                columns = keys.index("old"), keys.index("new")
                return [
                    (line, [as_read("".join(cells[i : i + 1])) for i in columns])
                    for line, cells in rows[place + 1 :]
                    if cells != header
                ]
    raise UserError(f"{file} needs a header with the columns old and new.")
