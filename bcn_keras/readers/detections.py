"""`--detections`: a detector's boxes, joined to the photos of `--data` or `--images`."""

import functools
import os
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path

from bcn_keras.common.console import caveat, log, some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.table import Record
from bcn_keras.readers.formats import detectors
from bcn_keras.readers.layouts.entries import group_boxes
from bcn_keras.readers.lists.paths import Locator, paths_in
from bcn_keras.readers.lists.text import read_json
from bcn_keras.readers.options import DataOptions, ImagesOptions

NOT_LISTED = "--detections does not list it"


def with_detections(photos: Sequence[Record], options: DataOptions | ImagesOptions) -> list[Record]:
    """Replaces each whole photo by the detector's boxes in it, which keep all else of its record.

    A photo with no box stays, with a `problem`, as do the boxes of people and vehicles. A box that
    the data itself gives stays as it is.

    Raises:
        UserError: If the files are no detector's, or list none of the whole photos.
    """
    if not options.detections:
        return list(photos)
    found = _read_files(options, {photo.path for photo in photos})
    whole = [photo for photo in photos if not (photo.box or photo.problem)]
    unlisted = [photo.path for photo in whole if photo.path not in found]
    if whole and len(unlisted) == len(whole):
        raise UserError(
            f"--detections={options.detections} lists none of these pictures, such as "
            f"{unlisted[0]}. Run the detector on them where they lie now."
        )
    if unlisted:
        caveat(
            f"--detections does not list {len(unlisted):,} of the pictures: {some(unlisted, 3)}."
        )

    records = []
    for photo in photos:
        detections = found.get(photo.path) or [Record(photo.path, problem=NOT_LISTED)]
        if photo.box or photo.problem:
            records.append(photo._replace(people=detections[0].people))
        else:
            records += [_as_part_of(photo, detection) for detection in detections]
    return records


def labelled_animals(photos: Sequence[Record], options: DataOptions) -> list[Record]:
    """Returns the animals' boxes in labelled photos, and says which photos are left out.

    The boxes of one photo take its label, and are one group.
    """
    if not options.detections:
        return list(photos)
    boxes = with_detections(photos, options)
    # In a photo that is labelled as a person, an animal's box is a dog, or that very person.
    animals = [
        box for box in boxes if not (box.problem or box.label.lower() in detectors.NOT_ANIMALS)
    ]
    if not animals:
        raise UserError(f"--detections={options.detections} has no animal in any labelled photo.")
    paths = {animal.path for animal in animals}
    log.info("The labels go to %s boxes in %s photos.", f"{len(animals):,}", f"{len(paths):,}")
    _report_photos_without_animals([photo for photo in photos if photo.path not in paths])
    return group_boxes(animals)


def _report_photos_without_animals(photos: Sequence[Record]) -> None:
    if not photos:
        return
    by_class = Counter(photo.label for photo in photos).most_common()
    counts = [f"{label} ({count:,})" for label, count in by_class]
    caveat(
        f"Left out {len(photos):,} labelled photos with no animal's box, such as "
        f"{photos[0].path}. By class: {some(counts, 10)}. A lower --min_confidence finds more."
    )


def _as_part_of(photo: Record, detection: Record) -> Record:
    """Returns a photo's record with a detection's box, and with any columns that it lacks."""
    headings = dict(photo.columns)
    further = tuple(column for column in detection.columns if column[0] not in headings)
    return photo._replace(
        box=detection.box,
        people=detection.people,
        problem=detection.problem,
        group=photo.group or detection.group,
        columns=photo.columns + further,
    )


def _read_files(
    options: DataOptions | ImagesOptions, photos: Collection[str]
) -> dict[str, list[Record]]:
    """Returns the detector's records for each of the `photos` that its files list."""
    real_folder = functools.cache(os.path.realpath)

    def real_path(path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.join(real_folder(folder), name)

    spellings = defaultdict(list)
    for photo in photos:
        spellings[real_path(photo)].append(photo)

    found: dict[str, list[Record]] = {}
    for file in map(Path, paths_in(options.detections or "")):
        by_written_path = _read_file(file, options.min_confidence)
        locator = Locator.among(photos, start=file.parent)
        for written, fitting in locator.fitting_files(file, list(by_written_path)).items():
            if len(fitting) > 1:
                raise UserError(
                    f"{file} lists {written}, which could be {some(fitting, 3)}. Put the file in "
                    "the folder that the detector was run on."
                )
            for photo in spellings[real_path(fitting[0])] if fitting else ():
                found[photo] = by_written_path[written]
    return found


def _read_file(file: Path, min_confidence: float | None) -> dict[str, list[Record]]:
    """Returns a detector's records by their paths, as it has written those."""
    if not file.is_file():
        raise UserError(f"--detections={file} is not a file.")
    records = detectors.read(read_json(file), file, min_confidence)
    if records is None:
        raise UserError(
            f"--detections={file} is not the JSON of MegaDetector, SpeciesNet or PytorchWildlife. "
            "Any other detector's boxes can be written in MegaDetector's form."
        )
    by_path = defaultdict(list)
    for record in dict.fromkeys(records):
        by_path[record.path].append(record)
    return by_path
