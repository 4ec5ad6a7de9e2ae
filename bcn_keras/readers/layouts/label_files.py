"""Files of labels in a folder, and the choice between them and its class folders."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from bcn_keras.common.console import caveat, in_silence, log, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.outputs import is_unedited_output
from bcn_keras.dataset.identity import existing
from bcn_keras.dataset.names import split_of, splits_among
from bcn_keras.dataset.table import Record
from bcn_keras.readers import formats
from bcn_keras.readers.layouts import folders, manifest
from bcn_keras.readers.layouts.layout import (
    MAX_LABEL_FILES_PER_FOLDER,
    TABLE_FLAGS,
    Location,
    Reading,
)
from bcn_keras.readers.lists.tabular import header_key
from bcn_keras.readers.lists.text import NoLabelsError
from bcn_keras.readers.questions import Choices, QuestionError, format_flag, parse_flags

SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".txt", ".csv.gz")
NOT_LABEL_FILES = re.compile(r"submission|readme|licen[cs]e|^~\$", re.IGNORECASE)
INATURALIST_2021 = re.compile(r"\d{5}_(Animalia|Plantae|Fungi)_")  # Its lists repeat its folders.
MIN_AGREEMENT = 0.75  # The share of pictures whose folder and label go together, in class folders.

SplitsByFile = dict[Path, str | None]  # Files, each with the split that its name or folder gives.
ReadingsByFile = dict[Path, Reading]


class _RecordPair(NamedTuple):
    """A picture's record from a file of labels, and its record from the class folders."""

    listed: Record
    in_folder: Record


def read(location: Location) -> Reading | None:
    """Reads and joins the files that label a folder's pictures.

    Returns:
        The joined reading, or `None` to leave the labels to the class folders.

    Raises:
        QuestionError: If several files, several columns or the folders could give the classes.
    """
    files = _splits_of_files(location.path, _candidate_files(location.files))
    if files and not any(getattr(location.options, name) for name in TABLE_FLAGS):
        files = _files_overruling_folders(location, files)
    by_file = _without_unlabelled_tables(_read_files(location, files))
    if not by_file:
        return None
    names = some([file.relative_to(location.path) for file in by_file])
    if not _are_one_dataset(by_file, files):
        problem = f"{location.path} has several files that label its pictures: {names}."
        raise QuestionError(problem, _choices(location, by_file, per_file=True))

    readings = list(by_file.values())
    choices = _choices(location, by_file, per_file=False)
    for reading in readings:
        if reading.question:
            raise QuestionError(reading.question, choices)
    if len(choices) > 1 and any(reading.labels_are_guessed for reading in readings):
        raise QuestionError(f"The labels' column differs among {names}.", choices)
    first = readings[0]
    return first._replace(
        layout=f"labels in {names}: {first.layout}",
        records=[record for reading in readings for record in reading.records],
        choices=choices if first.choices else None,
    )


def _without_unlabelled_tables(by_file: ReadingsByFile) -> ReadingsByFile:
    """Leaves out each table with no heading for labels, and none of the other tables' labels."""
    classes = {
        record.label
        for reading in by_file.values()
        if not reading.labels_are_guessed
        for record in reading.records
    }
    if not classes:
        return by_file
    kept = {}
    for file, reading in by_file.items():
        offered = (reading.choices or {}).items()
        guesses = [values for flags, values in offered if "label_column" in parse_flags(flags)]
        if reading.labels_are_guessed and guesses and all(map(classes.isdisjoint, guesses)):
            caveat(f"Not read: {file} has none of the labels of the tables beside it.")
        else:
            kept[file] = reading
    return kept


def _files_overruling_folders(location: Location, files: SplitsByFile) -> SplitsByFile:
    """Returns the files to read in place of the class folders.

    Raises:
        QuestionError: If either the files or the folders could give the classes.
    """
    folder_records, depth_choices = folders.likely_readings(location)
    if not depth_choices:
        return files
    if all(INATURALIST_2021.match(record.label) for record in folder_records.values()):
        return {}
    ignoring_conflicts = dataclasses.replace(location, on_conflict=lambda *_: None)
    try:
        with in_silence():
            by_file = _read_files(ignoring_conflicts, files)
    except NoLabelsError:
        return files
    except UserError as error:
        problem = f"{error} Or let the folders give the classes."
        raise QuestionError(problem, depth_choices) from None

    pairs = {file: _pair_records(reading, folder_records) for file, reading in by_file.items()}
    rivals = {
        file: reading
        for file, reading in by_file.items()
        if reading.question or not _repeats_folders(pairs[file])
    }
    if not rivals:
        log.info("The folders give the labels, and no table among them has others.")
        return {}
    is_guessed = any(reading.labels_are_guessed for reading in rivals.values())
    if not is_guessed and _cuts_across_folders([pair for file in rivals for pair in pairs[file]]):
        log.info("The labels cut across the folders. --class_depth makes classes of the folders.")
        return {file: files[file] for file in rivals}
    names = some([file.relative_to(location.path) for file in rivals])
    per_file = len(rivals) == 1 or not _are_one_dataset(by_file, files)
    problem = f"In {location.path}, the folders and {names} could each give the classes."
    raise QuestionError(problem, {**_choices(location, rivals, per_file), **depth_choices})


def _existing_records(reading: Reading) -> list[Record]:
    """Returns the labelled records whose files exist."""
    return existing([record for record in reading.records if record.label])


def _pair_records(reading: Reading, folder_records: dict[str, Record]) -> list[_RecordPair]:
    """Pairs a file's records with the folders'. A picture outside them has no label there."""
    return [
        _RecordPair(record, folder_records.get(record.path) or Record(record.path))
        for record in _existing_records(reading)
    ]


def _repeats_folders(pairs: Sequence[_RecordPair]) -> bool:
    """Returns whether a file has the folders' classes, by name or by number, and says no more."""
    label_pairs = {(pair.listed.label, pair.in_folder.label) for pair in pairs}
    file_labels = {label for label, _ in label_pairs}
    folder_labels = {folder for _, folder in label_pairs if folder}
    is_one_to_one = len(label_pairs) == len(file_labels) == len(folder_labels)
    if not is_one_to_one:
        return False
    names_match = all(
        label.isdecimal() or header_key(label) in header_key(folder)
        for label, folder in label_pairs
    )
    says_more = any(
        listed.split != in_folder.split or listed.group or listed.box for listed, in_folder in pairs
    )
    return names_match and not says_more


def _cuts_across_folders(pairs: Sequence[_RecordPair]) -> bool:
    """Returns whether the folders are only places, such as sites, with several classes in each."""
    counts = Counter((pair.listed.label, pair.in_folder.label) for pair in pairs)
    largest_by_label = Counter[str]()
    largest_by_folder = Counter[str]()
    for (label, folder), count in counts.items():
        largest_by_label[label] = max(largest_by_label[label], count)
        largest_by_folder[folder] = max(largest_by_folder[folder], count)
    # Finer or coarser labels, and a model's predictions, go with the folders one way or the other.
    num_agreeing = max(largest_by_label.total(), largest_by_folder.total())
    return num_agreeing < MIN_AGREEMENT * len(pairs)


def _read_files(location: Location, files: SplitsByFile) -> ReadingsByFile:
    """Reads each file that labels pictures in the folder. A question gives an empty reading.

    Raises:
        NoLabelsError: If none labels any, although some are about pictures. It says why.
    """
    by_file = {}
    refusals = []
    for file, split in files.items():
        file_location = dataclasses.replace(
            location, path=file, split=split, found_in=location.path
        )
        if not location.options.image_root:
            file_location.locator = location.locator.starting_in(file.parent)
        try:
            reading = formats.read(file_location) or manifest.read(file_location)
            if any(_existing_records(reading)):
                by_file[file] = reading
        except QuestionError as question:
            by_file[file] = Reading(
                layout="",
                records=[],
                choices=question.choices,
                question=question.problem,
                labels_are_guessed=True,
            )
        except UserError as error:
            if not _is_about_pictures(file):
                continue
            if not isinstance(error, NoLabelsError):
                raise
            refusals.append(error)
    if refusals and not by_file:
        raise NoLabelsError(" ".join(map(str, refusals[:3])))
    for refusal in refusals:
        caveat(f"Not read: {refusal}")
    return by_file


def _is_about_pictures(file: Path) -> bool:
    """Returns whether a file seems meant to list pictures.

    A text or JSON file may be notes or settings, so it must be named for a split or name a picture.
    """
    if file.suffix.lower() not in (".txt", ".json") or split_of(file.stem):
        return True
    with file.open("rb") as stream:
        return bool(re.search(rb"(?i)\.(jpe?g|png|tiff?)\b", stream.read(2**20)))


def _are_one_dataset(by_file: ReadingsByFile, splits: SplitsByFile) -> bool:
    """Returns whether each file has its own pictures, and its own folder or split."""
    files_per_folder = Counter(file.parent for file in by_file)
    parts = {
        (file.parent, splits[file])
        for file in by_file
        if splits[file] or files_per_folder[file.parent] == 1
    }
    pictures = [
        {record.path for record in reading.records if record.label} for reading in by_file.values()
    ]
    are_disjoint = sum(map(len, pictures)) == len(set().union(*pictures))
    return len(parts) == len(by_file) and are_disjoint


def _choices(location: Location, by_file: ReadingsByFile, per_file: bool) -> Choices:
    """Returns the flags that select the files' labels.

    Args:
        location: The folder.
        by_file: What its files give or ask.
        per_file: Whether each choice gives one file as `--data`. Otherwise it selects all the files
            in place of the folders, as any flag for a column does, and as `--image_root` does.
    """
    root_flag = format_flag("image_root", location.locator.root)
    choices = defaultdict[str, set[str]](set)
    for file, reading in by_file.items():
        labels = {record.label for record in reading.records} - {""}
        for table_flags, classes in (reading.choices or {root_flag: labels}).items():
            if not per_file:
                flags = table_flags
            elif reading.question:
                flags = f"{location.flag_for(file)} {table_flags}"
            else:
                flags = location.flag_for(file)
            choices[flags].update(classes)
    return choices


def _candidate_files(files: Sequence[Path]) -> list[Path]:
    """Returns the files that may hold labels.

    A command's output does not, and nor do many files of one kind in a folder.
    """
    with_suffix = (file for file in files if file.name.lower().endswith(SUFFIXES))
    lists = [
        file for file in with_suffix if file.is_file() and not NOT_LABEL_FILES.search(file.name)
    ]
    counts = Counter((file.parent, file.suffix) for file in lists)
    return [
        file
        for file in lists
        if counts[file.parent, file.suffix] <= MAX_LABEL_FILES_PER_FOLDER
        and not is_unedited_output(file)
    ]


def _splits_of_files(root: Path, files: Sequence[Path]) -> SplitsByFile:
    """Returns the split that each file's name gives, or else its folders below `root`."""
    folder_names = {file: file.relative_to(root).parts[:-1] for file in files}
    stems = {file: Path(file.name.removesuffix(".gz")).stem for file in files}
    known = splits_among(set(stems.values()))
    known |= splits_among({name for names in folder_names.values() for name in names})

    def first_split(names: Sequence[str]) -> str | None:
        splits = (known.get(name) or split_of(name) for name in names)
        return next(filter(None, splits), None)

    return {file: first_split([stems[file], *names]) for file, names in folder_names.items()}
