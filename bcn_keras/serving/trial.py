"""Tries an export on the run's held-out pictures, beside the Keras model."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from bcn_keras.console import progress
from bcn_keras.data.dataset import Dataset, Record
from bcn_keras.data.identity import identified
from bcn_keras.data.in_memory import decoded
from bcn_keras.data.pixels import UnreadableError, framed
from bcn_keras.features.inference import KerasEngine
from bcn_keras.runs.answering import with_vector
from bcn_keras.runs.run import Run

# A class's number, from a picture and its framed pixels.
Answer = Callable[[Image.Image, np.ndarray], int | np.integer]


class Trial(NamedTuple):
    """The accuracies and the agreement are fractions."""

    pictures: int
    agreement: float
    accuracy: float
    keras_accuracy: float
    seconds_each: float


def sample(pictures: Dataset, count: int) -> list[Record]:
    """Of those whose files are there."""
    rows = np.random.default_rng(0).permutation(len(pictures))
    present = (pictures.record(row) for row in rows if os.path.isfile(pictures.paths[row]))
    return identified(list(itertools.islice(present, count)))


def try_out(run: Run, answer: Answer, examples: list[Record], rounds: bool) -> Trial | None:
    """`rounds` says that the export takes whole-numbered pixels, so the model gets those too."""
    labels, answers, seconds = [], [], []

    def pixels_once_answered() -> Iterator[np.ndarray]:
        for example in progress("Trying the export", len(examples), iterable=examples):
            with contextlib.suppress(UnreadableError):
                picture = decoded(example, run.pictures).picture
                pixels = framed(picture, run.pictures)
                pixels = np.rint(pixels).astype(np.uint8) if rounds else pixels
                start = time.perf_counter()
                answers.append(answer(picture, pixels))
                seconds.append(time.perf_counter() - start)
                labels.append(run.class_names.index(example.label))
                yield pixels

    engine = KerasEngine(with_vector(run.model))
    expected = np.array([each["logits"].argmax() for each in engine(pixels_once_answered())])
    if not labels:
        return None
    pairs = (answers, expected), (answers, labels), (expected, labels)
    agreement, accuracy, own = (float(np.mean(np.equal(*pair))) for pair in pairs)
    return Trial(len(labels), agreement, accuracy, own, float(np.median(seconds)))
