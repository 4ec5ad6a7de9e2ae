"""Tells the user how long a large season will take, and what a student model would save."""

import time
from collections.abc import Iterator, Sequence

from bcn_keras.common.console import duration_in_words, interject
from bcn_keras.common.forecast import Forecast
from bcn_keras.common.hardware import cores
from bcn_keras.dataset.table import Record
from bcn_keras.inference.decision import Prediction
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season.subjects import Subject, pictures_of

STUDENT_SECONDS = 0.003  # For a decoded picture on one core, at a student's largest usual size.
PICTURES_TIMED = 16  # To measure how long decoding takes.


def with_forecast(
    answers: Iterator[Prediction], run: StoredRun, subjects: Sequence[Subject]
) -> Iterator[Prediction]:
    """Yields the `answers` for the `subjects`, and speaks once if their pace shows a long job."""
    forecast = Forecast("The rest of the pictures, less any that are cached,", len(subjects))
    for answer in answers:
        seconds_left = forecast.tick()
        if seconds_left and not run.record.teacher:
            _suggest_student(run, pictures_of(subjects[-forecast.remaining :]), seconds_left)
        yield answer


def _suggest_student(run: StoredRun, remaining: Sequence[Record], seconds_left: float) -> None:
    """Points to `distill` if a student would answer the remaining pictures in half the time."""
    sample = remaining[:PICTURES_TIMED]
    began = time.perf_counter()
    list(run.read_inputs(sample))
    decoding_seconds = (time.perf_counter() - began) / len(sample)
    student_seconds = len(remaining) * (decoding_seconds + STUDENT_SECONDS / cores())
    if 2 * student_seconds < seconds_left:
        interject(
            "A small student of this run would take %s, and be less accurate. To train one: "
            "python -m bcn_keras.distill --workdir=%s --output=NEW --unlabelled=IMAGES",
            duration_in_words(student_seconds),
            run.source,
        )
