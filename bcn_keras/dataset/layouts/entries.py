"""From the rows of any file of labels to records: a label and split for each picture or box."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bcn_keras.console import caveat, log, some
from bcn_keras.dataset.layouts.layout import Location
from bcn_keras.dataset.lists.paths import shared_start
from bcn_keras.dataset.lists.text import NoLabelsError
from bcn_keras.dataset.names import split_of, split_on_the_way
from bcn_keras.dataset.table import Record, class_name
from bcn_keras.errors import UserError
from bcn_keras.images.boxes import Box


class Entry(NamedTuple):
    """A picture at a `place` in a file, such as "line 3", with all the labels that it has there.

    The path and split of its `record` are as the file writes them, and the split may be empty.
    """

    place: str
    labels: Sequence[str]
    record: Record


def to_records(location: Location, entries: Sequence[Entry]) -> list[Record]:
    """A record for each picture or box, with the path of its file and the name of its split.

    Pictures without a label get records without one. Those with several are named and left out.
    One that is listed under two labels or splits is refused, unless `on_conflict` takes its later
    rows.
    """
    labelled = {entry.record.path for entry in entries if entry.labels}
    unlabelled = [Record(path) for path in {e.record.path for e in entries} - labelled]
    entries = _singly_labelled(location, entries)
    splits = [_split(location, entry) for entry in entries]
    paths = location.locator.locate(location.path, [e.record.path for e in entries], splits)
    if location.found_in or not any(splits):
        by_folder = _splits_of_folders(location, entries, paths)
        splits = [named or other for named, other in zip(splits, by_folder, strict=True)]
    seen: dict[tuple[str, Box], tuple[str, Record]] = {}
    for (place, [label], listed), path, split in zip(entries, paths, splits, strict=True):
        if not label.strip() or "\0" in label:
            raise UserError(f"{location.path}, {place}: the label is empty or not text.")
        if "\n" in listed.path or "\n" in label:
            raise UserError(
                f"{location.path}, {place}: a path or label spans several lines. Remove the line "
                "break, or look for an unclosed quote."
            )
        record = listed._replace(path=path, label=class_name(label), split=split or "train")
        first_place, first = seen.setdefault((path, record.box), (place, record))
        if (first.label, first.split) != (record.label, record.split):
            conflict = (
                f"as {first.label} ({first.split}) on {first_place}, and as {record.label} "
                f"({record.split}) on {place}"
            )
            if location.on_conflict is None:
                raise UserError(
                    f"{location.path} lists {listed.path} twice: {conflict}. A picture cannot have "
                    "several labels or splits: keep one. bcn_keras.check_data lists all such "
                    "pictures."
                )
            location.on_conflict(record, conflict)
    # The boxes of one picture share its light and its background, so they are a group.
    boxes = Counter(path for path, box in seen if box)
    return unlabelled + [
        r._replace(group=r.group or r.path) if boxes[r.path] > 1 else r for _, r in seen.values()
    ]


def _singly_labelled(location: Location, entries: Sequence[Entry]) -> list[Entry]:
    if not any(entry.labels for entry in entries):
        raise NoLabelsError(f"{location.path} gives no picture a label.")
    single = [entry for entry in entries if len(entry.labels) == 1]
    several = [f"{r.path} ({' and '.join(labels)})" for _, labels, r in entries if len(labels) > 1]
    if not single:
        raise UserError(
            f"{location.path} gives its pictures several labels, and a classifier takes one: "
            f"{some(several, 2)}."
        )
    unlabelled = [entry.record.path for entry in entries if not entry.labels]
    for reason, paths in (("several labels", several), ("no label", unlabelled)):
        if paths:
            caveat(f"Left out, since {location.path} gives them {reason}: {some(paths)}.")
    return single


def _split(location: Location, entry: Entry) -> str | None:
    if not (written := entry.record.split):
        return location.split
    if split := split_of(written):
        return split
    raise UserError(
        f"{location.path}, {entry.place}: the split is {written!r}. It must be train, val or test."
    )


def _splits_of_folders(
    location: Location, entries: Sequence[Entry], paths: Sequence[str]
) -> list[str | None]:
    """Where a list names no split, folders such as train/ and test/ that divide its pictures do."""
    folders = [Path(path).parts[:-1] for path in paths]
    present = [own for own, path in zip(folders, paths, strict=True) if os.path.exists(path)]
    top = shared_start(present or folders)
    if location.found_in and Path(*top).is_relative_to(location.found_in):
        top = location.found_in.parts
    splits = [
        split_on_the_way([name for name in own[len(top) :] if class_name(name) != entry.labels[0]])
        if own[: len(top)] == top
        else None
        for entry, own in zip(entries, folders, strict=True)
    ]
    if location.found_in:
        return splits
    if len({split or "train" for split in splits}) < 2:
        return [None] * len(splits)
    log.info("%s has no column of splits, so its pictures' folders give them.", location.path)
    return splits
