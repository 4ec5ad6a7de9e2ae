"""The step that turns the rows of any file of labels into a record for each picture or box."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bcn_keras.common.console import caveat, log, some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.names import split_in_folders, split_of
from bcn_keras.dataset.table import Record, class_name
from bcn_keras.images.boxes import Box
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.paths import shared_start
from bcn_keras.readers.lists.text import NoLabelsError


class LabelledRow(NamedTuple):
    """A picture at one place in a file, with all the labels that it has there.

    Attributes:
        place: Where it is listed, in words such as "line 3".
        labels: Its labels, of which there may be none or several.
        record: The rest of the row. The path and split are as the file writes them, and the split
            may be empty. A `problem` makes it a bad row.
    """

    place: str
    labels: Sequence[str]
    record: Record


def to_records(location: Location, entries: Sequence[LabelledRow]) -> list[Record]:
    """Returns a record for each picture or box, with its file's path and its split's name.

    A picture with no label gets a record with none. Bad rows are named and skipped. So is a picture
    that is listed under two labels or splits, unless `on_conflict` takes its later rows.

    Raises:
        UserError: If most rows are bad, or any is under `--strict_pictures`.
        NoLabelsError: If no picture has a label.
    """
    faults = []
    valid = []
    for entry in entries:
        problem = _find_problem(entry)
        if problem:
            faults.append(f"{entry.place}: {problem}")
        else:
            valid.append(entry._replace(labels=list(filter(location.is_class, entry.labels))))
    with_one_label = [entry for entry in valid if len(entry.labels) == 1]
    records, conflicts = _merge_rows(location, with_one_label)
    faults += conflicts
    is_mostly_bad = len(faults) > len(records)  # Then a column is misread.
    faults += [
        f"several labels: {entry.record.path} ({' and '.join(entry.labels)})"
        for entry in valid
        if len(entry.labels) > 1
    ]
    if faults and (is_mostly_bad or location.options.strict_pictures or not records):
        raise UserError(f"{location.path} has bad rows to mend or remove: {some(faults)}.")
    if not records:
        raise NoLabelsError(f"{location.path} gives no picture a label.")
    if faults:
        caveat(f"Skipping bad rows of {location.path}: {some(faults, 10)}.")

    labelled = {entry.record.path for entry in valid if entry.labels}
    unlabelled = sorted({entry.record.path for entry in valid} - labelled)
    if unlabelled:
        caveat(f"Left out, since {location.path} gives them no label: {some(unlabelled)}.")
    return group_boxes(records) + list(map(Record, unlabelled))


def group_boxes(records: list[Record]) -> list[Record]:
    """Makes a group of the boxes of one picture, since they share its light and background."""
    num_boxes = Counter(record.path for record in records if record.box)
    return [
        record._replace(group=record.group or record.path) if num_boxes[record.path] > 1 else record
        for record in records
    ]


def _find_problem(entry: LabelledRow) -> str:
    """Returns what makes a row bad, or an empty text for a good one."""
    _, labels, record = entry
    if record.problem:
        return record.problem
    if not record.path:
        return "the path is empty"
    if any(not label.strip() or "\0" in label for label in labels):
        return "the label is empty or not text"
    if "\n" in record.path + "".join(labels):
        return "a path or label spans several lines, as after an unclosed quote"
    if labels and record.split and not split_of(record.split):
        return f"the split is {record.split!r}, and not train, val or test"
    return ""


def _merge_rows(
    location: Location, entries: Sequence[LabelledRow]
) -> tuple[list[Record], list[str]]:
    """Finds the files of rows that have one label each, and merges the rows of one picture or box.

    Returns:
        A record for each picture or box whose rows agree, and a message for each of the others.
    """
    splits = [split_of(entry.record.split) or location.split for entry in entries]
    written = [entry.record.path for entry in entries]
    paths = location.locator.locate(location.path, written, splits)
    if location.found_in or not any(splits):
        folder_splits = _splits_of_folders(location, entries, paths)
        splits = [named or implied for named, implied in zip(splits, folder_splits, strict=True)]

    first_rows: dict[tuple[str, Box], tuple[str, Record]] = {}
    conflicts = {}
    for (place, [label], listed), path, split in zip(entries, paths, splits, strict=True):
        record = listed._replace(path=path, label=class_name(label), split=split or "train")
        key = (path, record.box)
        first_place, first = first_rows.setdefault(key, (place, record))
        if (first.label, first.split) == (record.label, record.split):
            continue
        conflict = (
            f"as {first.label} ({first.split}) on {first_place}, and as {record.label} "
            f"({record.split}) on {place}"
        )
        if location.on_conflict:
            location.on_conflict(record, conflict)
        else:
            conflicts[key] = f"{listed.path} is listed twice, {conflict}"
    records = [record for key, (_, record) in first_rows.items() if key not in conflicts]
    return records, list(conflicts.values())


def _splits_of_folders(
    location: Location, entries: Sequence[LabelledRow], paths: Sequence[str]
) -> list[str | None]:
    """Returns the split that folders such as train/ and test/ give each row, if any.

    For a list that the user has given itself, they count only if they divide its pictures.
    """
    rows = [
        (os.path.dirname(path), entry.labels[0]) for entry, path in zip(entries, paths, strict=True)
    ]
    distinct_rows = set(rows)
    folder_parts = {folder: Path(folder).parts for folder, _ in distinct_rows}
    existing = [parts for folder, parts in folder_parts.items() if os.path.isdir(folder)]
    top = shared_start(existing or folder_parts.values())
    if location.found_in and Path(*top).is_relative_to(location.found_in):
        top = location.found_in.parts

    split_of_row = {}
    for folder, label in distinct_rows:
        parts = folder_parts[folder]
        if parts[: len(top)] == top:
            # A folder that is named for the row's class, such as "train", is no split.
            names = [name for name in parts[len(top) :] if class_name(name) != label]
            split_of_row[folder, label] = split_in_folders(names)
    splits = list(map(split_of_row.get, rows))
    if location.found_in:
        return splits
    if len({split or "train" for split in splits}) < 2:
        return [None] * len(splits)
    log.info("%s has no column of splits, so its pictures' folders give them.", location.path)
    return splits
