"""`--corrections` and `--audited`: files of what a person decided in the review."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from bcn_keras.common.console import caveat, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.spreadsheets import as_read
from bcn_keras.dataset.identity import followed, identified
from bcn_keras.dataset.names import is_one_slip_from, is_unlabelled
from bcn_keras.dataset.renaming import Vocabulary
from bcn_keras.dataset.table import Record
from bcn_keras.readers.lists.columns import find_box_columns
from bcn_keras.readers.lists.paths import Locator, paths_in, picture_folder
from bcn_keras.readers.lists.tabular import COLUMN_NAMES, find_table

COLUMNS: dict[str, str | None] = {"path": None, "label": None}
DISCARD = re.compile("discard(ed)?", re.IGNORECASE)
DOUBT = re.compile(r"(?i)(can ?not|can\W?t|do not|don\W?t)[ _-](tell|say|know)|not[ _-]sure")
CANNOT_TELL = "\0"  # In place of an audit's label. No class has this name.


def files_in(flag: str) -> list[Path]:
    return [Path(path).absolute() for path in paths_in(flag)]


def read_corrections(
    files: Sequence[Path], image_root: str | None, vocabulary: Vocabulary, flag: str = "corrections"
) -> list[Record]:
    """Gives a record for each picture, with no label for a discard. A later file wins.

    In an audit, a word for no label is `CANNOT_TELL`. Elsewhere its row is passed over.
    """
    for file in (each for each in files if not each.is_file()):
        raise UserError(f"--{flag}={file} is not a file. Give the CSV that the review saves.")
    no_label = CANNOT_TELL if flag == "audited" else ""
    decisions = (x for file in files for x in _read(file, image_root, vocabulary, no_label))
    return list({record.key: record for record in decisions}.values())


def is_of_picks(file: Path) -> bool:
    """Whether the page of an ordinary review has saved it. That of an audit adds a column."""
    keys = find_table(file, COLUMNS, Locator(file.parent)).keys
    return {"action", "box", "digest"} <= {*keys} and "audit" not in keys


def _read(
    file: Path, image_root: str | None, vocabulary: Vocabulary, no_label: str
) -> list[Record]:
    folder = picture_folder(image_root, file.parent)
    # A few rows prove no rule, and a label on a namesake would last.
    locator = Locator(folder, may_shorten=bool(image_root))
    lines = _filled_in(file, dict(_rows(file, locator, vocabulary, no_label)))
    translation = vocabulary.translation(record.label for record in lines.values())
    unproven = [each.path for each in lines.values() if not each.digest]
    found = dict(zip(unproven, locator.locate(file, unproven), strict=True))
    records = [
        each._replace(
            path=found.get(each.path) or os.path.join(folder, each.path.replace("\\", "/")),
            label=each.label and translation[each.label],
        )
        for each in lines.values()
    ]
    records = identified(followed(records, [folder, Path.cwd()]))
    decided: dict[str, tuple[int, Record]] = {}
    for line, record in zip(lines, records, strict=True):
        first, earlier = decided.setdefault(record.key, (line, record))
        if earlier.label != record.label:
            raise UserError(
                f"{file}: lines {first} and {line} disagree about {record.path}, or a copy of it. "
                "Keep one."
            )
    return [record for _, record in decided.values()]


def _filled_in(file: Path, lines: dict[int, Record | None]) -> dict[int, Record]:
    """A list of picks may be filled in for as long as one likes."""
    filled = {line: each for line, each in lines.items() if each}
    if lines and not filled:
        raise UserError(
            f"{file}, line {min(lines)}: the label is empty, as are all the others. Fill some in, "
            "or write discard in a column named action."
        )
    if gaps := [line for line in lines if line not in filled and line < max(filled)]:
        caveat(f"{file} has no label on line {some(gaps)}. Those pictures are left out.")
    return filled


def _rows(
    file: Path, locator: Locator, vocabulary: Vocabulary, no_label: str
) -> Iterator[tuple[int, Record | None]]:
    """Gives each line's number and its decision, which is `None` where it has none."""
    table = find_table(file, COLUMNS, locator)
    names = (COLUMN_NAMES["path"], COLUMN_NAMES["label"], "action", "digest")
    places = [next(iter(table.named(each)), None) for each in names]
    if None in places[:2]:
        raise UserError(f"{file} needs a header with the columns path and label.")
    boxes = find_box_columns(table)
    columns = map(table.column, places)
    rows = list(zip(table.rows, *columns, strict=True))
    # Those that are known, that the user says are new, or that have been checked for slips.
    accepted = {vocabulary.spelt(as_read(row[2])) for row in rows if row[3].lower() == "new"}
    accepted |= vocabulary.every_name
    for row, path, label, action, digest in rows:
        where = f"{file}, line {row[0]}"
        if action.lower() not in ("", "keep", "new", "discard"):
            raise UserError(f"{where}: the action is {action!r}. It must be keep, new or discard.")
        if "\n" in path + label:
            raise UserError(f"{where}: a path or label spans several lines. Remove the line break.")
        if not path:
            raise UserError(f"{where}: the path is empty. Fill it in, or remove the line.")
        if not re.fullmatch("([0-9a-f]{32})?", digest.lower()):
            raise UserError(
                f"{where}: the digest {digest!r} is not as the review saved it. Empty it."
            )
        is_discarded = action.lower() == "discard"
        label = "" if is_discarded else vocabulary.spelt(as_read(label))
        if label and label not in accepted:
            is_discarded = bool(DISCARD.fullmatch(label))
            if is_discarded or is_unlabelled(label) or DOUBT.fullmatch(label):
                label = "" if is_discarded else no_label
            else:
                _require_no_slip(label, vocabulary, where)
                accepted.add(label)
        record = Record(as_read(path), label, box=boxes.box(row), digest=digest.lower())
        yield row[0], record._replace(labelled_by="review") if label or is_discarded else None


def _require_no_slip(label: str, vocabulary: Vocabulary, where: str) -> None:
    if alike := sorted(name for name in vocabulary.class_names if is_one_slip_from(label, name)):
        raise UserError(
            f"{where}: {label!r} is no class. Did you mean {' or '.join(map(repr, alike[:3]))}? If "
            "so, mend the label. If it is a new class, write new beside it, in a column named "
            "action."
        )
