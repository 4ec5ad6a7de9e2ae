"""Tries an export on the run's held-out pictures, beside the Keras model."""

import contextlib
import csv
import itertools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from bcn_keras.console import progress
from bcn_keras.data.boxes import parse_box
from bcn_keras.data.in_memory import decoded
from bcn_keras.data.index import Listed
from bcn_keras.data.pixels import UnreadableError, framed
from bcn_keras.features.inference import KerasEngine
from bcn_keras.runs.answering import with_vector
from bcn_keras.runs.record import PREDICTIONS
from bcn_keras.runs.run import Run
from bcn_keras.spreadsheets import TEXT, as_written

# A class's number, from a picture and its framed pixels.
Answer = Callable[[Image.Image, np.ndarray], int | np.integer]


class Example(NamedTuple):
    picture: Listed
    label: int


class Trial(NamedTuple):
    """The accuracies and the agreement are fractions."""

    pictures: int
    agreement: float
    accuracy: float
    keras_accuracy: float
    seconds_each: float


def held_out(run: Run) -> list[Example]:
    """The pictures that the run was scored on."""
    if not (file := run.folder / PREDICTIONS).is_file():
        return []
    numbers = {as_written(name): number for number, name in enumerate(run.class_names)}
    with file.open(newline="", encoding=TEXT["encoding"], errors=TEXT["errors"]) as rows:
        return [
            Example(Listed(row["path"], parse_box(row.get("box") or "")), numbers[name])
            for row in csv.DictReader(rows)
            if (name := row.get("true_label")) in numbers and row.get("path")
        ]


def sample(examples: list[Example], count: int) -> list[Example]:
    shuffled = (examples[i] for i in np.random.default_rng(0).permutation(len(examples)))
    return list(itertools.islice((x for x in shuffled if Path(x.picture.path).is_file()), count))


def try_out(run: Run, answer: Answer, examples: list[Example], rounds: bool) -> Trial | None:
    """`rounds` says that the export takes whole-numbered pixels, so the model gets those too."""
    labels, answers, seconds = [], [], []

    def pixels_once_answered() -> Iterator[np.ndarray]:
        for example in progress("Trying the export", len(examples), iterable=examples):
            with contextlib.suppress(UnreadableError):
                picture = decoded(example.picture, run.pictures).picture
                pixels = framed(picture, run.pictures)
                pixels = np.rint(pixels).astype(np.uint8) if rounds else pixels
                start = time.perf_counter()
                answers.append(answer(picture, pixels))
                seconds.append(time.perf_counter() - start)
                labels.append(example.label)
                yield pixels

    engine = KerasEngine(with_vector(run.model))
    expected = np.array([each["logits"].argmax() for each in engine(pixels_once_answered())])
    if not labels:
        return None
    pairs = (answers, expected), (answers, labels), (expected, labels)
    agreement, accuracy, own = (float(np.mean(np.equal(*pair))) for pair in pairs)
    return Trial(len(labels), agreement, accuracy, own, float(np.median(seconds)))
