"""Files of labels in a folder, and the choice between them and its class folders."""

import dataclasses
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from bcn_keras.common.console import caveat, in_silence, log, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.outputs import is_own
from bcn_keras.dataset.names import split_of, splits_among
from bcn_keras.dataset.table import Record
from bcn_keras.readers import formats
from bcn_keras.readers.layouts import folders, manifest
from bcn_keras.readers.layouts.layout import MAX_IN_A_FOLDER, TABLE_FLAGS, Location, Reading
from bcn_keras.readers.lists.tabular import header_key
from bcn_keras.readers.lists.text import NoLabelsError
from bcn_keras.readers.questions import Choices, QuestionError, flag

SUFFIXES = (".csv", ".tsv", ".xlsx", ".jsonl", ".json", ".txt")
NOT_LABELS = re.compile(r"submission|readme|licen[cs]e|^~\$", re.IGNORECASE)
INATURALIST_2021 = re.compile(r"\d{5}_(Animalia|Plantae|Fungi)_")  # Its lists repeat its folders.
AGREEMENT = 0.75  # The share of pictures whose folder and label go together, in class folders.

Files = dict[Path, str | None]  # Each with the split that its name or place gives.
Found = dict[Path, Reading]


def read(location: Location) -> Reading | None:
    """The files that label the folder's pictures, joined. `None` leaves it to the class folders."""
    files = _splits(location.path, _candidates(location.files))
    if files and not any(getattr(location.options, name) for name in TABLE_FLAGS):
        files = _overruling_folders(location, files)
    if not (found := _read_each(location, files)):
        return None
    names = some([file.relative_to(location.path) for file in found])
    if not _are_parts(found, files):
        problem = f"{location.path} has several files that label its pictures: {names}."
        raise QuestionError(problem, _choices(location, found, by_file=True))
    readings, choices = list(found.values()), _choices(location, found, by_file=False)
    question = next((each.question for each in readings if each.question), "")
    if question or (len(choices) > 1 and any(each.labels_are_guessed for each in readings)):
        raise QuestionError(question or f"The labels' column differs among {names}.", choices)
    first, records = readings[0], [record for each in readings for record in each.records]
    layout = f"labels in {names}: {first.layout}"
    return first._replace(layout=layout, records=records, choices=first.choices and choices)


def _overruling_folders(location: Location, files: Files) -> Files:
    """The files to read in place of the folders. Where either could give the classes, it asks."""
    by_path, depths = folders.likely_readings(location)
    if not depths:
        return files
    if all(INATURALIST_2021.match(record.label) for record in by_path.values()):
        return {}
    try:
        with in_silence():
            found = _read_each(dataclasses.replace(location, on_conflict=lambda *_: None), files)
    except NoLabelsError:
        return files
    except UserError as fault:
        raise QuestionError(f"{fault} Or let the folders give the classes.", depths) from None
    pairs = {
        file: [(x, by_path.get(x.path) or Record(x.path)) for x in _present(reading)]
        for file, reading in found.items()
    }
    rivals = {file: x for file, x in found.items() if x.question or not _agree(pairs[file])}
    is_guessed = any(each.labels_are_guessed for each in rivals.values())
    if not is_guessed and _cut_across([pair for file in rivals for pair in pairs[file]]):
        log.info("The labels cut across the folders. --class_depth makes classes of the folders.")
    elif not rivals:
        log.info("The folders give the labels, and no table among them has others.")
    else:
        names = some([file.relative_to(location.path) for file in rivals])
        choices = _choices(location, rivals, len(rivals) == 1 or not _are_parts(found, files))
        problem = f"In {location.path}, the folders and {names} could each give the classes."
        raise QuestionError(problem, {**choices, **depths})
    return {file: files[file] for file in rivals}


def _present(reading: Reading) -> Iterator[Record]:
    return (record for record in reading.records if record.label and os.path.exists(record.path))


def _agree(pairs: Sequence[tuple[Record, Record]]) -> bool:
    """Whether a file has the folders' classes, by their names or by numbers, and says no more."""
    labels = {(listed.label, placed.label) for listed, placed in pairs}
    return (
        len(labels) == len({a for a, _ in labels}) == len({b for _, b in labels if b})
        and all(a.isdecimal() or header_key(a) in header_key(b) for a, b in labels)
        and all(a.split == b.split and not (a.group or a.box) for a, b in pairs)
    )


def _cut_across(pairs: Sequence[tuple[Record, Record]]) -> bool:
    """Whether the folders are only places, such as camera sites, with several classes in each."""
    counts = Counter((listed.label, placed.label) for listed, placed in pairs).most_common()
    # Finer or coarser labels, and a model's predictions, go with the folders one way or the other.
    commonest = ({labels[side]: n for labels, n in reversed(counts)} for side in (0, 1))
    return all(sum(each.values()) < AGREEMENT * len(pairs) for each in commonest)


def _read_each(location: Location, files: Files) -> Found:
    """What each file that labels pictures here gives or asks. If none does, it says why."""
    found, refusals = Found(), list[UserError]()
    for file, split in files.items():
        own = dataclasses.replace(location, path=file, split=split, found_in=location.path)
        if not location.options.image_root:
            own.locator = location.locator.starting_in(file.parent)
        try:
            if any(_present(reading := formats.read(own) or manifest.read(own))):
                found[file] = reading
        except QuestionError as asked:
            found[file] = Reading("", [], (), asked.choices, asked.problem, labels_are_guessed=True)
        except UserError as error:
            if not _is_about_pictures(file):
                continue
            if not isinstance(error, NoLabelsError):
                raise
            refusals.append(error)
    if refusals and not found:
        raise NoLabelsError(" ".join(map(str, refusals[:3])))
    for refusal in refusals:
        caveat(f"Not read: {refusal}")
    return found


def _is_about_pictures(file: Path) -> bool:
    """A text or JSON file may be notes or settings."""
    if file.suffix.lower() not in (".txt", ".json") or split_of(file.stem):
        return True
    with file.open("rb") as opened:
        return bool(re.search(rb"(?i)\.(jpe?g|png|tiff?)\b", opened.read(2**20)))


def _are_parts(found: Found, splits: Files) -> bool:
    """Several files are one data set if each has its own pictures, and its own folder or split."""
    beside = Counter(file.parent for file in found)
    parts = {(x.parent, splits[x]) for x in found if splits[x] or beside[x.parent] == 1}
    pictures = [{x.path for x in reading.records if x.label} for reading in found.values()]
    return len(parts) == len(found) and sum(map(len, pictures)) == len(set().union(*pictures))


def _choices(location: Location, found: Found, by_file: bool) -> Choices:
    """A flag for a column asks for the files too, as --image_root does."""
    choices, root = defaultdict[str, set[str]](set), flag("image_root", location.locator.root)
    for file, reading in found.items():
        data = location.flag_for(file)
        labels = {record.label for record in reading.records} - {""}
        for own, classes in (reading.choices or {root: labels}).items():
            choices[data + f" {own}" * bool(reading.question) if by_file else own].update(classes)
    return choices


def _candidates(files: Sequence[Path]) -> list[Path]:
    named = (file for file in files if file.name.lower().endswith(SUFFIXES))
    lists = [file for file in named if file.is_file() and not NOT_LABELS.search(file.name)]
    kinds = Counter((file.parent, file.suffix) for file in lists)
    return [x for x in lists if kinds[x.parent, x.suffix] <= MAX_IN_A_FOLDER and not is_own(x)]


def _splits(root: Path, files: Sequence[Path]) -> Files:
    """The split that each file's name gives, or else its folders."""
    names = {file: (file.stem, *file.relative_to(root).parts[:-1]) for file in files}
    known = splits_among({file.stem for file in files})
    known |= splits_among({name for own in names.values() for name in own[1:]})
    return {
        file: next(filter(None, (known.get(name) or split_of(name) for name in own)), None)
        for file, own in names.items()
    }
