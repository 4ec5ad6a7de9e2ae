"""Gives classes that are only numbers their names, from a file that lies with the pictures."""

import contextlib
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from bcn_keras.common.console import in_silence, log, some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.names import unique_names, words_in
from bcn_keras.dataset.table import class_name
from bcn_keras.readers.layouts.layout import MAX_LABEL_FILES_PER_FOLDER, Location, Reading
from bcn_keras.readers.lists.rows import ways_to_read
from bcn_keras.readers.lists.text import read_json, read_lines
from bcn_keras.readers.walk import is_picture_name

NAMES_FILE = re.compile(
    r".*(name|class|label|categor|species|tax[ao]|map|words).*\.(json|csv|tsv|txt|xlsx)",
    re.IGNORECASE,
)
MAX_FILE_BYTES = 2**24


def with_named_classes(location: Location, reading: Reading) -> Reading:
    """Returns the reading with names for its classes, if all are numbers that one file names.

    Numbers that are a run's classes stay as they are.
    """
    numbers = {record.label for record in reading.records} - {""}
    if not all(map(str.isdecimal, numbers)) or numbers & set(location.classes):
        return reading
    by_file = _names_by_file(location.files, numbers)
    by_file = by_file or _names_by_file(sorted(location.path.parent.glob("*")), numbers)
    if not by_file:
        return reading
    (file, names), *others = by_file.items()
    if any(other_names != names for _, other_names in others):
        log.warning("The classes keep their numbers, since these differ: %s.", some(list(by_file)))
        return reading
    return reading._replace(
        layout=f"{reading.layout}, named as in {file.name}",
        records=[record._replace(label=names.get(record.label, "")) for record in reading.records],
        choices={
            flags: set(names.values()) if classes == numbers else classes
            for flags, classes in (reading.choices or {}).items()
        },
    )


def _names_by_file(files: Collection[Path], numbers: Collection[str]) -> dict[Path, dict[str, str]]:
    """Returns the numbers' names as each file gives them, for the files that name them all."""
    likely = [file for file in files if NAMES_FILE.fullmatch(file.name) and file.is_file()]
    small = [file for file in likely if file.stat().st_size < MAX_FILE_BYTES]
    if len(small) > MAX_LABEL_FILES_PER_FOLDER:
        return {}
    return {file: names for file in small if (names := _names_in(file, numbers))}


def _names_in(file: Path, numbers: Collection[str]) -> dict[str, str]:
    """Returns a name for each of the numbers, or nothing if the file is no list of them."""
    wanted = {number.lstrip("0") for number in numbers}
    with contextlib.suppress(UserError, OSError), in_silence():
        for pairs in _ways_to_pair(file):
            whole = ((key.removesuffix(".0"), name) for key, name in pairs)
            listed = [(key.lstrip("0"), name) for key, name in whole if key.isdecimal()]
            names = {key: name for key, name in listed if words_in(name)}
            # A list of pictures with numbers for ids repeats its labels, or names its files.
            has_few_repeats = 2 * len(set(names.values())) > len(listed)
            is_of_classes = has_few_repeats and not any(map(is_picture_name, names.values()))
            if is_of_classes and len(names) == len(listed) and wanted <= names.keys():
                return unique_names({key: class_name(names[key.lstrip("0")]) for key in numbers})
    return {}


def _ways_to_pair(file: Path) -> Iterator[list[tuple[str, str]]]:
    """Yields the file as pairs of a number and a name, in each way that it could hold those."""
    document = read_json(file) if file.suffix.lower() == ".json" else None
    if isinstance(document, dict):
        pairs = [
            (key, str(value)) for key, value in document.items() if isinstance(value, str | int)
        ]
        yield pairs
        yield [(value, key) for key, value in pairs]
        return
    for read_rows in ways_to_read(file):
        rows = [cells for _, cells in read_rows() if len(cells) > 1]
        if file.suffix.lower() != ".txt" or all(len(cells) == 2 for cells in rows):
            yield [(cells[0], cells[1]) for cells in rows]
            yield [(cells[1], cells[0]) for cells in rows]
    if file.suffix.lower() == ".txt":
        words = (line.split(maxsplit=1) for line in read_lines(file))
        yield [(pair[0], pair[1]) for pair in words if len(pair) == 2]
