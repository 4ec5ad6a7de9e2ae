"""A folder whose labels are in files beside the pictures, as Roboflow, Hugging Face and Kaggle
give them."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from bcn_keras.console import caveat, in_silence, log, some
from bcn_keras.dataset.layouts import folders
from bcn_keras.dataset.layouts.layout import Location, Reading
from bcn_keras.dataset.lists.text import NoLabelsError
from bcn_keras.dataset.names import is_storage, split_of, splits_among
from bcn_keras.errors import UserError

# Each of these lists the pictures of its own folder.
PER_FOLDER = ("_classes.csv", "_annotations.coco.json", "metadata.csv", "metadata.jsonl")
SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".txt")
NOT_LABELS = re.compile(r"submission|readme|licen[cs]e|^~\$", re.IGNORECASE)
MAX_IN_A_FOLDER = 20  # More of one kind are notes on single pictures.
AGREEMENT = 0.75  # The share of pictures whose folder and label go together, in class folders.


def read(location: Location) -> Reading | None:
    """Class folders come first, unless they cannot be the classes or a flag asks for a file."""
    files, options = _candidates(location.files), location.options
    if not files or options.class_depth:
        return None
    by_folder = folders.labels(location)
    classes = set(by_folder.values())
    named = {name for name in classes if not is_storage(name)} - splits_among(classes).keys()
    is_asked = options.image_root or options.label_column or options.path_column
    if named and len(classes) > 1 and not is_asked:
        files = [file for file in files if file.suffix.lower() != ".txt"]
        if not files:
            return None
        if not _cut_across(by_folder, location, files):
            log.info("The folders give the labels. To use a file's, give --data=%s.", files[0])
            return None
        log.info("The labels cut across the folders. --class_depth=1 makes classes of the folders.")
    return _read_files(location, files, must_read=not named and len(classes) < 2)


def _cut_across(by_folder: dict[str, str], location: Location, files: Sequence[Path]) -> bool:
    """Whether the folders are only places, such as camera sites, with several classes in each."""
    try:
        with in_silence():
            trial = dataclasses.replace(location, on_conflict=lambda *_: None)
            reading = _read_files(trial, files, must_read=False)
    except UserError:
        return False
    if not reading or reading.labels_are_guessed:
        return False
    pairs = Counter((by_folder.get(record.path), record.label) for record in reading.records)
    # Finer or coarser labels, and a model's predictions, go with the folders one way or the other.
    for side in (0, 1):
        commonest = {pair[side]: count for pair, count in reversed(pairs.most_common())}
        if sum(commonest.values()) > AGREEMENT * pairs.total():
            return False
    return True


def _read_files(location: Location, files: Sequence[Path], must_read: bool) -> Reading | None:
    """The files that hold labels, joined. If none does, `must_read` raises the first refusal."""
    splits = _splits(location.path, files)
    readings, refusals = {}, list[UserError]()
    for file in files:
        may_be_notes = file.suffix.lower() in (".txt", ".json")
        try:
            reading = location.read_any(_location_of(file, splits[file], location))
        except NoLabelsError as error:
            refusals += [error] * (not may_be_notes)
        except UserError as error:
            if splits[file] or file.name.lower() in PER_FOLDER or not may_be_notes:
                raise
            refusals.append(error)
        else:
            if any(os.path.exists(record.path) for record in reading.records):
                readings[file] = reading
    if refusals and not readings and must_read:
        raise refusals[0]
    for refusal in refusals:
        caveat(f"Not read: {refusal}")
    return _joined(location, readings, splits) if readings else None


def _candidates(files: Sequence[Path]) -> list[Path]:
    named = (file for file in files if file.name.lower().endswith(SUFFIXES))
    lists = [file for file in named if file.is_file() and not NOT_LABELS.search(file.name)]
    kinds = Counter((file.parent, file.suffix) for file in lists)
    per_folder = [file for file in lists if file.name.lower() in PER_FOLDER]
    return per_folder or [f for f in lists if kinds[f.parent, f.suffix] <= MAX_IN_A_FOLDER]


def _splits(root: Path, files: Sequence[Path]) -> dict[Path, str | None]:
    """The split that each file's name gives, or else its folders."""
    names = {file: (file.stem, *file.relative_to(root).parts[:-1]) for file in files}
    known = splits_among({file.stem for file in files})
    known |= splits_among({name for own in names.values() for name in own[1:]})
    return {
        file: next(filter(None, (known.get(name) or split_of(name) for name in own)), None)
        for file, own in names.items()
    }


def _location_of(file: Path, split: str | None, folder: Location) -> Location:
    locator = (
        folder.locator if folder.options.image_root else folder.locator.starting_in(file.parent)
    )
    return dataclasses.replace(
        folder, path=file, locator=locator, split=split, found_in=folder.path
    )


def _joined(
    location: Location, readings: dict[Path, Reading], splits: dict[Path, str | None]
) -> Reading:
    """Several files are one data set if each has a folder or a split of its own."""
    names = some([file.relative_to(location.path) for file in readings])
    parts = {file.parent if file.name.lower() in PER_FOLDER else splits[file] for file in readings}
    records = [record for reading in readings.values() for record in reading.records]
    is_divided = len(parts) == len(readings) and None not in parts
    if len(readings) > 1 and not (is_divided and len({r.path for r in records}) == len(records)):
        raise UserError(
            f"{location.path} holds several files that label the same pictures or the same split: "
            f"{names}. Give one of them as --data."
        )
    first = next(iter(readings.values()))
    return first._replace(layout=f"labels in {names}: {first.layout}", records=records)
