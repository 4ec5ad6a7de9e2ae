"""From the rows of any file of labels to records: a label and split for each picture or box."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bcn_keras.common.console import caveat, log, some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.names import split_of, split_on_the_way
from bcn_keras.dataset.table import Record, class_name
from bcn_keras.images.boxes import Box
from bcn_keras.readers.layouts.layout import Location
from bcn_keras.readers.lists.paths import shared_start
from bcn_keras.readers.lists.text import NoLabelsError


class LabelledRow(NamedTuple):
    """A picture at a `place` in a file, such as "line 3", with all the labels that it has there.

    The path and split of its `record` are as the file writes them, and the split may be empty.
    A `problem` in the record makes it a bad row.
    """

    place: str
    labels: Sequence[str]
    record: Record


def to_records(location: Location, entries: Sequence[LabelledRow]) -> list[Record]:
    """A record for each picture or box, with the path of its file and the name of its split.

    A picture with no label gets a record with none. Bad rows are named and skipped. So is a picture
    that is listed under two labels or splits, unless `on_conflict` takes its later rows.
    """
    faults, sound = [], []
    for entry in entries:
        if problem := _problem(entry):
            faults.append(f"{entry.place}: {problem}")
        else:
            sound.append(entry._replace(labels=list(filter(location.is_class, entry.labels))))
    labelled = {entry.record.path for entry in sound if entry.labels}
    unlabelled = sorted({entry.record.path for entry in sound} - labelled)
    records, conflicts = _agreed(location, [entry for entry in sound if len(entry.labels) == 1])
    faults += conflicts
    is_mostly_bad = len(faults) > len(records)  # Then a column is misread.
    for _, labels, record in (entry for entry in sound if len(entry.labels) > 1):
        faults.append(f"several labels: {record.path} ({' and '.join(labels)})")
    if faults and (is_mostly_bad or location.options.strict_pictures or not records):
        raise UserError(f"{location.path} has bad rows to mend or remove: {some(faults)}.")
    if not records:
        raise NoLabelsError(f"{location.path} gives no picture a label.")
    if faults:
        caveat(f"Skipping bad rows of {location.path}: {some(faults, 10)}.")
    if unlabelled:
        caveat(f"Left out, since {location.path} gives them no label: {some(unlabelled)}.")
    # The boxes of one picture share its light and its background, so they are a group.
    boxes = Counter(record.path for record in records if record.box)
    grouped = [r._replace(group=r.group or r.path) if boxes[r.path] > 1 else r for r in records]
    return grouped + list(map(Record, unlabelled))


def _problem(entry: LabelledRow) -> str:
    _, labels, record = entry
    if record.problem or not record.path:
        return record.problem or "the path is empty"
    if any(not label.strip() or "\0" in label for label in labels):
        return "the label is empty or not text"
    if "\n" in record.path + "".join(labels):
        return "a path or label spans several lines, as after an unclosed quote"
    if labels and record.split and not split_of(record.split):
        return f"the split is {record.split!r}, and not train, val or test"
    return ""


def _agreed(location: Location, entries: Sequence[LabelledRow]) -> tuple[list[Record], list[str]]:
    """The pictures and boxes whose rows agree, and what the rows of the others say."""
    splits = [split_of(entry.record.split) or location.split for entry in entries]
    paths = location.locator.locate(location.path, [e.record.path for e in entries], splits)
    if location.found_in or not any(splits):
        by_folder = _splits_of_folders(location, entries, paths)
        splits = [named or other for named, other in zip(splits, by_folder, strict=True)]
    seen: dict[tuple[str, Box], tuple[str, Record]] = {}
    conflicts = {}
    for (place, [label], listed), path, split in zip(entries, paths, splits, strict=True):
        record = listed._replace(path=path, label=class_name(label), split=split or "train")
        first_place, first = seen.setdefault((path, record.box), (place, record))
        if (first.label, first.split) != (record.label, record.split):
            conflict = (
                f"as {first.label} ({first.split}) on {first_place}, and as {record.label} "
                f"({record.split}) on {place}"
            )
            if location.on_conflict:
                location.on_conflict(record, conflict)
            else:
                conflicts[path, record.box] = f"{listed.path} is listed twice, {conflict}"
    return [r for key, (_, r) in seen.items() if key not in conflicts], [*conflicts.values()]


def _splits_of_folders(
    location: Location, entries: Sequence[LabelledRow], paths: Sequence[str]
) -> list[str | None]:
    """Where a list names no split, folders such as train/ and test/ that divide its pictures do."""
    rows = [(os.path.dirname(path), x.labels[0]) for x, path in zip(entries, paths, strict=True)]
    folders = {folder: Path(folder).parts for folder, _ in set(rows)}
    top = shared_start([x for at, x in folders.items() if os.path.isdir(at)] or folders.values())
    if location.found_in and Path(*top).is_relative_to(location.found_in):
        top = location.found_in.parts
    by_row = {
        (folder, label): split_on_the_way([x for x in own[len(top) :] if class_name(x) != label])
        for folder, label in set(rows)
        if (own := folders[folder])[: len(top)] == top
    }
    splits = list(map(by_row.get, rows))
    if location.found_in:
        return splits
    if len({split or "train" for split in splits}) < 2:
        return [None] * len(splits)
    log.info("%s has no column of splits, so its pictures' folders give them.", location.path)
    return splits
