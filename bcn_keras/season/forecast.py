"""How long a season will take, from its first pictures, and what a student would save."""

import time
from collections.abc import Iterator, Sequence

from bcn_keras.common.console import in_words, interject
from bcn_keras.common.hardware import cores
from bcn_keras.dataset.table import Record
from bcn_keras.runs.cached_outputs import FIRST_CHUNKS, PictureOutput, chunk_ends
from bcn_keras.runs.stored_run import StoredRun

LONG_JOB = 120  # Seconds.
STUDENT_SECONDS = 0.003  # For a decoded picture on one core, at a student's largest usual size.


def with_forecast(
    outputs: Iterator[PictureOutput], run: StoredRun, pictures: Sequence[Record]
) -> Iterator[PictureOutput]:
    """Passes the `outputs` on. It speaks once, as soon as their pace shows a long job."""
    ends, last = {*chunk_ends(len(pictures))}, None
    for done, each in enumerate(outputs, 1):
        if done in ends:
            now = time.perf_counter()
            # Not of the first chunk, which waits for the model.
            pace = (now - last[1]) / (done - last[0]) if last else 0.0
            if pace * (len(pictures) - done) > LONG_JOB:
                _tell(run, pictures[done:], pace)
                ends.clear()
            last = done, now
        yield each


def _tell(run: StoredRun, left: Sequence[Record], pace: float) -> None:
    count, seconds = f"{len(left):,}", in_words(pace * len(left))
    interject("The other %s pictures should take %s, less what is cached.", count, seconds)
    if run.record.teacher:
        return
    began = time.perf_counter()
    decoded = sum(1 for _ in run.inputs(left[: FIRST_CHUNKS[0]]))
    of_student = (time.perf_counter() - began) / decoded + STUDENT_SECONDS / cores()
    if 2 * of_student < pace:
        interject(
            "A small student of this run would take %s, and be less accurate. To train one: "
            "python -m bcn_keras.distill --workdir=%s --output=NEW --unlabelled=IMAGES",
            *(in_words(of_student * len(left)), run.folder),
        )
