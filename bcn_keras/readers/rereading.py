"""Data for a run that exists. Its classes settle what the readers would otherwise ask."""

import dataclasses
import os
from collections.abc import Collection, Iterator

from bcn_keras.common.console import in_silence, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags
from bcn_keras.dataset.table import Dataset
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.questions import QuestionError, values_in
from bcn_keras.readers.reading import read_dataset

MAX_QUESTIONS = 3  # In a row: the table, its paths and its labels.


def read_for_run(data: str, flags: Flags, classes: Collection[str]) -> Dataset:
    """For a command that has `--data` but none of its flags. `flags` are the run's.

    Of the readings with and without those, it takes the one that finds most pictures of `classes`.
    """
    own = DataOptions.of(flags | {"data": data, "imbalance_ratio": 1.0})
    starts = dict.fromkeys((dataclasses.replace(own, image_root=None), own, DataOptions(data)))
    counts = {
        options: sum(x.label in classes and os.path.exists(x.path) for x in dataset.records())
        for start in starts
        for options, dataset in each_reading(start, classes)
    }
    best = max(counts, key=counts.__getitem__) if any(counts.values()) else DataOptions(data)
    try:
        return read_dataset(best, classes=classes)
    except QuestionError:
        raise UserError(
            f"--data={data} has no pictures of the run's classes, however it is read. Give "
            f"folders or a table with labels such as {some(sorted(classes))}."
        ) from None


def each_reading(
    options: DataOptions, classes: Collection[str], questions: int = MAX_QUESTIONS
) -> Iterator[tuple[DataOptions, Dataset]]:
    """The one that `options` give, or else those of each answer to the question that they meet."""
    try:
        with in_silence():
            dataset = read_dataset(options, classes=classes)
    except QuestionError as asked:
        for given in map(values_in, asked.choices if questions else ()):
            typed = {name: DataOptions.flags()[name].kind(text) for name, text in given.items()}
            yield from each_reading(dataclasses.replace(options, **typed), classes, questions - 1)
    except UserError:
        return
    else:
        yield options, dataset
