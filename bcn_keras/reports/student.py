"""A table that compares a distilled student with its teacher in accuracy, speed and size."""

import itertools
import json
import time
from typing import Any

from bcn_keras.common.console import table
from bcn_keras.common.files import write_json
from bcn_keras.dataset.table import Dataset, Record, random_rows
from bcn_keras.reports.summary import chance_warning
from bcn_keras.runs.record import MODEL
from bcn_keras.runs.stored_run import StoredRun

COMPARISON_FILE = "distillation.json"
MIN_PICTURES_TIMED = 16
MAX_PICTURES_TIMED = 2000  # The most pictures in one timing.
TARGET_SECONDS = 5  # How long a timing should take.
SPLIT_ADJECTIVES = {
    "test": "test",
    "val": "held-out",
    "folds": "cross-validated",
    "train": "training",
}


def comparison_table(teacher: StoredRun, student: StoredRun, pictures: Dataset) -> str:
    """Returns a table of the two runs' figures, for a terminal.

    They are timed once, on some of the `pictures`, and the student's folder keeps the result.
    """
    file = student.folder / COMPARISON_FILE
    if not file.exists():
        sample = pictures.take(random_rows(len(pictures), MAX_PICTURES_TIMED, 0)).records()
        runs = {"teacher": teacher, "student": student}
        write_json(file, {role: _measure(run, sample) for role, run in runs.items()})
    figures = json.loads(file.read_bytes())
    teacher_cells = _table_cells(figures["teacher"])
    student_cells = _table_cells(figures["student"])
    rows = [(title, teacher_cells[title], student_cells[title]) for title in teacher_cells]
    text = table([("", "Teacher", "Student"), *rows])
    if chance_warning(student.metrics):
        return f"{text}\nThe student's figure is no better than guessing. Do not rely on it."
    return text


def _table_cells(figures: dict[str, Any]) -> dict[str, str]:
    """Formats one run's figures, by the titles of the table's rows."""
    return {
        "Balanced accuracy": f"{figures['balanced_accuracy']:.1%}",
        "Measured on": f"{figures['num_images']:,} {SPLIT_ADJECTIVES[figures['split']]} pictures",
        "Pictures a second": f"{figures['pictures_per_second']:,.1f}",
        "Size (MB)": f"{figures['bytes'] / 1e6:,.1f}",
    }


def _measure(run: StoredRun, sample: list[Record]) -> dict[str, Any]:
    """Returns a run's stored accuracy, its speed on `sample`, and the size of its model."""
    accuracy = {name: run.metrics[name] for name in ("balanced_accuracy", "split", "num_images")}
    size = (run.folder / MODEL).stat().st_size
    return accuracy | {"pictures_per_second": _pictures_per_second(run, sample), "bytes": size}


def _pictures_per_second(run: StoredRun, sample: list[Record]) -> float:
    """Times a run from files to answers, on more and more pictures until that takes long enough."""
    groups = [
        [picture] for picture in itertools.islice(itertools.cycle(sample), MAX_PICTURES_TIMED)
    ]

    def answer(count: int) -> None:
        # With a reader of its own, the run computes every picture and reads no cached feature.
        list(run.answers(groups[:count], top_k=1, title=None, read=run.read_inputs))

    answer(2)  # Loading the model is not timed.
    count = MIN_PICTURES_TIMED
    seconds = 0.0
    while seconds < TARGET_SECONDS / 2 and count < MAX_PICTURES_TIMED:
        if seconds:
            count = min(round(count * TARGET_SECONDS / seconds), MAX_PICTURES_TIMED)
        began = time.perf_counter()
        answer(count)
        seconds = time.perf_counter() - began
    return count / seconds
