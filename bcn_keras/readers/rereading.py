"""Data for an existing run, whose classes settle what the readers would otherwise ask."""

import dataclasses
from collections.abc import Collection, Iterator

from bcn_keras.common.console import in_silence, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags
from bcn_keras.dataset.identity import existing
from bcn_keras.dataset.table import Dataset
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.questions import QuestionError, with_choice
from bcn_keras.readers.reading import read_dataset

MAX_QUESTIONS = 3  # In a row: the table, its paths and its labels.


def read_for_run(data: str, flags: Flags, classes: Collection[str]) -> Dataset:
    """Reads `--data` for a command that has none of the flags that say how to read it.

    It tries the readings with and without the run's flags, and takes the one that finds most
    pictures of the run's classes.

    Args:
        data: The value of `--data`.
        flags: The flags that the run was trained with.
        classes: The run's classes.
    """
    run_options = DataOptions.of(flags | {"data": data, "imbalance_ratio": 1.0})
    without_image_root = dataclasses.replace(run_options, image_root=None)
    defaults = DataOptions(data)
    counts = {
        options: _count_pictures(dataset, classes)
        for start in dict.fromkeys((without_image_root, run_options, defaults))
        for options, dataset in possible_readings(start, classes)
    }
    best = max(counts, key=counts.__getitem__) if any(counts.values()) else defaults
    try:
        return read_dataset(best, classes=classes)
    except QuestionError:
        raise UserError(
            f"--data={data} has no pictures of the run's classes, however it is read. Give "
            f"folders or a table with labels such as {some(sorted(classes))}."
        ) from None


def _count_pictures(dataset: Dataset, classes: Collection[str]) -> int:
    """Counts the pictures of `classes` whose files exist."""
    return len(existing([record for record in dataset.records() if record.label in classes]))


def possible_readings(
    options: DataOptions, classes: Collection[str], questions: int = MAX_QUESTIONS
) -> Iterator[tuple[DataOptions, Dataset]]:
    """Yields each dataset that `options` can lead to, with the options that give it.

    Where a reader asks a question, every answer is tried. Readings that fail are left out.

    Args:
        options: The flags to start from.
        classes: The run's classes.
        questions: How many questions in a row may still be answered.
    """
    try:
        with in_silence():
            dataset = read_dataset(options, classes=classes)
    except QuestionError as question:
        if not questions:
            return
        for choice in question.choices:
            yield from possible_readings(with_choice(options, choice), classes, questions - 1)
    except UserError:
        return
    else:
        yield options, dataset
