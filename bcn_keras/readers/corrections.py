"""`--corrections` and `--audited`: files of what a person decided in the review."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bcn_keras.common.console import caveat, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.spreadsheets import unescape_formula
from bcn_keras.dataset.identity import identified, with_moved_paths
from bcn_keras.dataset.names import is_one_typo_from, is_unlabelled
from bcn_keras.dataset.renaming import Vocabulary
from bcn_keras.dataset.table import Record
from bcn_keras.readers.lists.columns import find_box_columns
from bcn_keras.readers.lists.paths import Locator, paths_in, picture_folder
from bcn_keras.readers.lists.rows import Row
from bcn_keras.readers.lists.tabular import COLUMN_NAMES, ColumnFlags, Table, find_table

REQUIRED_COLUMNS: ColumnFlags = {"path": None, "label": None}
DISCARD_WORD = re.compile("discard(ed)?", re.IGNORECASE)
DOUBT_WORDS = re.compile(r"(?i)(can ?not|can\W?t|do not|don\W?t)[ _-](tell|say|know)|not[ _-]sure")
CANNOT_TELL = "\0"  # In place of an audit's label. No class has this name.


class _ReviewRow(NamedTuple):
    """A row of a file of corrections, with the cells that matter as they are written."""

    row: Row
    path: str
    label: str
    action: str
    digest: str


def correction_files(flag: str) -> list[Path]:
    """Returns the absolute paths in the value of `--corrections` or `--audited`."""
    return [Path(path).absolute() for path in paths_in(flag)]


def read_corrections(
    files: Sequence[Path], image_root: str | None, vocabulary: Vocabulary, flag: str = "corrections"
) -> list[Record]:
    """Returns a record for each picture that a person has decided on. A discard has no label.

    Args:
        files: The files to read. A later one overrules an earlier one.
        image_root: The pictures' folder, if it is not each file's own.
        vocabulary: The run's present and former class names.
        flag: The name of the flag that gave the files. With `audited`, a word for no label, such
            as "unsure", becomes `CANNOT_TELL`. Otherwise its row is passed over.
    """
    for file in files:
        if not file.is_file():
            raise UserError(f"--{flag}={file} is not a file. Give the CSV that the review saves.")
    unsure_label = CANNOT_TELL if flag == "audited" else None
    decisions = {
        record.key: record
        for file in files
        for record in _read_file(file, image_root, vocabulary, unsure_label)
    }
    return list(decisions.values())


def is_from_ordinary_review(file: Path) -> bool:
    """Returns whether an ordinary review's page has saved the file. An audit's adds a column."""
    keys = find_table(file, REQUIRED_COLUMNS, Locator(file.parent)).keys
    return {"action", "box", "digest"} <= set(keys) and "audit" not in keys


def _read_file(
    file: Path, image_root: str | None, vocabulary: Vocabulary, unsure_label: str | None
) -> list[Record]:
    """Returns one file's decisions, with their pictures found and their labels up to date."""
    folder = picture_folder(image_root, file.parent)
    # A few rows prove no rule for shortening paths, and a label on a namesake would last.
    locator = Locator(folder, may_shorten=bool(image_root))
    all_lines = dict(_read_decisions(file, locator, vocabulary, unsure_label))
    by_line = _drop_undecided(file, all_lines)
    translation = vocabulary.translation(record.label for record in by_line.values())
    without_digest = [record.path for record in by_line.values() if not record.digest]
    located = dict(zip(without_digest, locator.locate(file, without_digest), strict=True))
    records = [
        record._replace(
            path=located.get(record.path) or os.path.join(folder, record.path.replace("\\", "/")),
            label=translation[record.label] if record.label else "",
        )
        for record in by_line.values()
    ]
    records = identified(with_moved_paths(records, [folder, Path.cwd()]))
    return _one_per_picture(file, dict(zip(by_line, records, strict=True)))


def _one_per_picture(file: Path, by_line: dict[int, Record]) -> list[Record]:
    """Keeps the first decision on each picture, and refuses a later one that differs."""
    first_decisions: dict[str, tuple[int, Record]] = {}
    for line, record in by_line.items():
        first_line, first = first_decisions.setdefault(record.key, (line, record))
        if first.label != record.label:
            raise UserError(
                f"{file}: lines {first_line} and {line} disagree about {record.path}, or a copy "
                "of it. Keep one."
            )
    return [record for _, record in first_decisions.values()]


def _drop_undecided(file: Path, by_line: dict[int, Record | None]) -> dict[int, Record]:
    """Leaves out the lines without a decision.

    A person may stop anywhere in a list of picks, so only gaps above the last decision are named.
    """
    decided = {line: record for line, record in by_line.items() if record}
    if by_line and not decided:
        raise UserError(
            f"{file}, line {min(by_line)}: the label is empty, as are all the others. Fill some "
            "in, or write discard in a column named action."
        )
    gaps = [line for line in by_line if line not in decided and line < max(decided)]
    if gaps:
        caveat(f"{file} has no label on line {some(gaps)}. Those pictures are left out.")
    return decided


def _read_decisions(
    file: Path, locator: Locator, vocabulary: Vocabulary, unsure_label: str | None
) -> Iterator[tuple[int, Record | None]]:
    """Yields each line's number and its decision, which is `None` where it has none."""
    table = find_table(file, REQUIRED_COLUMNS, locator)
    entries = _review_rows(table)
    boxes = find_box_columns(table)
    accepted = {
        vocabulary.spelt(unescape_formula(entry.label))
        for entry in entries
        if entry.action.lower() == "new"
    }
    accepted |= vocabulary.every_name
    for entry in entries:
        line, _ = entry.row
        where = f"{file}, line {line}"
        _require_valid_cells(entry, where)
        label = _decided_label(entry, vocabulary, accepted, unsure_label, where)
        box = boxes.box_of_row(entry.row)  # A bad box is refused on an undecided line too.
        if label is None:
            yield line, None
        else:
            digest = entry.digest.lower()
            record = Record(
                unescape_formula(entry.path), label, box=box, digest=digest, labelled_by="review"
            )
            yield line, record


def _review_rows(table: Table) -> list[_ReviewRow]:
    """Picks out each row's path, label, action and digest. The last two columns may be absent."""

    def first_column(spaced_names: str) -> int | None:
        return next(iter(table.columns_named(spaced_names)), None)

    path_column = first_column(COLUMN_NAMES["path"])
    label_column = first_column(COLUMN_NAMES["label"])
    if path_column is None or label_column is None:
        raise UserError(f"{table.file} needs a header with the columns path and label.")
    columns = (path_column, label_column, first_column("action"), first_column("digest"))
    cells_by_column = [table.column(column) for column in columns]  # Blank for an absent column.
    return [
        _ReviewRow(row, *cells) for row, *cells in zip(table.rows, *cells_by_column, strict=True)
    ]


def _require_valid_cells(entry: _ReviewRow, where: str) -> None:
    if entry.action.lower() not in ("", "keep", "new", "discard"):
        raise UserError(
            f"{where}: the action is {entry.action!r}. It must be keep, new or discard."
        )
    if "\n" in entry.path + entry.label:
        raise UserError(f"{where}: a path or label spans several lines. Remove the line break.")
    if not entry.path:
        raise UserError(f"{where}: the path is empty. Fill it in, or remove the line.")
    if not re.fullmatch("([0-9a-f]{32})?", entry.digest.lower()):
        raise UserError(
            f"{where}: the digest {entry.digest!r} is not as the review saved it. Empty it."
        )


def _decided_label(
    entry: _ReviewRow,
    vocabulary: Vocabulary,
    accepted: set[str],
    unsure_label: str | None,
    where: str,
) -> str | None:
    """Returns a row's label. It is empty for a discard, and `None` if nothing is decided.

    Args:
        entry: The row.
        vocabulary: The run's present and former class names.
        accepted: The labels that are known, that the user says are new, or that have been checked
            for typos. A label that passes that check is added.
        unsure_label: What to return for a word that says that there is no label.
        where: The file and line, for messages.
    """
    if entry.action.lower() == "discard":
        return ""
    label = vocabulary.spelt(unescape_formula(entry.label))
    if not label:
        return None
    if label in accepted:
        return label
    if DISCARD_WORD.fullmatch(label):
        return ""
    if is_unlabelled(label) or DOUBT_WORDS.fullmatch(label):
        return unsure_label
    _require_no_typo(label, vocabulary, where)
    accepted.add(label)
    return label


def _require_no_typo(label: str, vocabulary: Vocabulary, where: str) -> None:
    """Refuses a new label that differs from a class's name by one letter."""
    similar = sorted(name for name in vocabulary.class_names if is_one_typo_from(label, name))
    if similar:
        suggestions = " or ".join(map(repr, similar[:3]))
        raise UserError(
            f"{where}: {label!r} is no class. Did you mean {suggestions}? If so, mend the label. "
            "If it is a new class, write new beside it, in a column named action."
        )
