"""Tells the user how long a large season will take, and what a student model would save."""

import time
from collections.abc import Iterator, Sequence

from bcn_keras.common.console import duration_in_words, interject
from bcn_keras.common.forecast import Forecast
from bcn_keras.common.hardware import cores
from bcn_keras.dataset.table import Record
from bcn_keras.runs.model_inputs import PictureOutput, read_inputs
from bcn_keras.runs.stored_run import StoredRun

STUDENT_SECONDS = 0.003  # For a decoded picture on one core, at a student's largest usual size.
PICTURES_TIMED = 16  # To measure how long decoding takes.


def with_forecast(
    outputs: Iterator[PictureOutput], run: StoredRun, pictures: Sequence[Record]
) -> Iterator[PictureOutput]:
    """Yields the `outputs` of the `pictures`, and speaks once if their pace shows a long job."""
    forecast = Forecast("The rest of the pictures, less any that are cached,", len(pictures))
    for output in outputs:
        seconds_left = forecast.tick()
        if seconds_left and not run.record.teacher:
            _suggest_student(run, pictures[-forecast.remaining :], seconds_left)
        yield output


def _suggest_student(run: StoredRun, remaining: Sequence[Record], seconds_left: float) -> None:
    """Points to `distill` if a student would answer the remaining pictures in half the time."""
    sample = remaining[:PICTURES_TIMED]
    began = time.perf_counter()
    list(read_inputs(sample, run.read_pixels))
    decoding_seconds = (time.perf_counter() - began) / len(sample)
    student_seconds = len(remaining) * (decoding_seconds + STUDENT_SECONDS / cores())
    if 2 * student_seconds < seconds_left:
        interject(
            "A small student of this run would take %s, and be less accurate. To train one: "
            "python -m bcn_keras.distill --workdir=%s --output=NEW --unlabelled=IMAGES",
            duration_in_words(student_seconds),
            run.folder,
        )
