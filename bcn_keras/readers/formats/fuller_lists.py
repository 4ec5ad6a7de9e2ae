"""Finds lists that say more than the boxes beside them, as one of breeds does beside heads."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

from bcn_keras.common.console import in_silence
from bcn_keras.common.errors import UserError
from bcn_keras.dataset.identity import existing
from bcn_keras.readers.formats.export import Export
from bcn_keras.readers.layouts import manifest
from bcn_keras.readers.layouts.layout import MAX_LABEL_FILES_PER_FOLDER, Location, Reading
from bcn_keras.readers.questions import Choices, QuestionError, format_flag, with_choice
from bcn_keras.readers.walk import is_picture_name

SUFFIXES = (".csv", ".tsv", ".xlsx", ".txt")


def asking_of_fuller_lists(location: Location, export: Export, label_field: str) -> Export:
    """Returns the export, with a question if a list in its folder has more pictures or classes.

    `label_field` is what `--label_column` names to choose the export.
    """
    if not location.path.is_dir() or location.options.label_column or export.label_error:
        return export
    labelled = [annotation for annotation in export.annotations if annotation.label]
    classes = {annotation.label for annotation in labelled}
    num_pictures = len({annotation.path for annotation in labelled})
    fuller = _fuller_choices(location, num_pictures, len(classes))
    if not fuller:
        return export
    problem = f"In {location.path}, a list and {export.layout} could each give the classes."
    choices = {**fuller, format_flag("label_column", label_field): classes}
    return export._replace(label_error=QuestionError(problem, choices))


def _fuller_choices(location: Location, num_pictures: int, num_classes: int) -> Choices:
    """Returns the flags of the readings that label as many pictures, and more in some way."""
    stems = {file.stem for file in location.files if is_picture_name(file.name)}
    files = [
        file
        for file in location.files
        if file.name.lower().endswith(SUFFIXES) and file.stem not in stems
    ]
    choices = {}
    for file in files if len(files) <= MAX_LABEL_FILES_PER_FOLDER else ():
        for flags, reading in _readings_of(location, file):
            records = existing([record for record in reading.records if record.label])
            classes = {record.label for record in records}
            size = len({record.path for record in records}), len(classes)
            if len(classes) > 1 and size > (num_pictures, num_classes):
                choices[f"{location.flag_for(file)} {flags}".strip()] = classes
    return choices


def _readings_of(location: Location, file: Path) -> Iterator[tuple[str, Reading]]:
    """Yields each way to read a file as a table of labels, after the flags that select it."""

    def read(flags: str) -> Reading:
        options = with_choice(location.options, flags)
        with in_silence():
            return manifest.read(dataclasses.replace(location, path=file, options=options))

    try:
        yield "", read("")
    except QuestionError as question:
        for flags in question.choices:
            with contextlib.suppress(UserError):
                yield flags, read(flags)
    except UserError:
        return
