"""A student beside its teacher: their accuracy, speed and size."""

import itertools
import json
import time
from typing import Any

from bcn_keras.common.console import table
from bcn_keras.common.files import write_json
from bcn_keras.dataset.table import Dataset, Record, random_rows
from bcn_keras.reports.scores import under_chance
from bcn_keras.runs.record import MODEL
from bcn_keras.runs.stored_run import StoredRun

COMPARISON = "distillation.json"
WARM_UP, MOST_TIMED, SECONDS_TIMED = 16, 2000, 5
SPLITS = {"test": "test", "val": "held-out", "folds": "cross-validated", "train": "training"}
LINES = {
    "Balanced accuracy": lambda x: f"{x['balanced_accuracy']:.1%}",
    "Measured on": lambda x: f"{x['num_images']:,} {SPLITS[x['split']]} pictures",
    "Pictures a second": lambda x: f"{x['pictures_per_second']:,.1f}",
    "Size (MB)": lambda x: f"{x['bytes'] / 1e6:,.1f}",
}


def side_by_side(teacher: StoredRun, student: StoredRun, pictures: Dataset) -> str:
    """A table. The two are timed once, on some of the `pictures`, and the student keeps that."""
    if not (file := student.folder / COMPARISON).exists():
        sample = pictures.take(random_rows(len(pictures), MOST_TIMED, 0)).records()
        runs = {"teacher": teacher, "student": student}
        write_json(file, {role: _figures(run, sample) for role, run in runs.items()})
    both = json.loads(file.read_bytes()).values()
    rows = [(title, *map(cell, both)) for title, cell in LINES.items()]
    text = table([("", "Teacher", "Student"), *rows])
    if under_chance(student.metrics):
        return f"{text}\nThe student's figure is no better than guessing. Do not rely on it."
    return text


def _figures(run: StoredRun, sample: list[Record]) -> dict[str, Any]:
    own = {name: run.metrics[name] for name in ("balanced_accuracy", "split", "num_images")}
    size = (run.folder / MODEL).stat().st_size
    return own | {"pictures_per_second": _speed(run, sample), "bytes": size}


def _speed(run: StoredRun, sample: list[Record]) -> float:
    """From files to answers, once the model is loaded."""
    groups = [[each] for each in itertools.islice(itertools.cycle(sample), MOST_TIMED)]
    count, seconds = WARM_UP, 0.0
    list(run.answers(groups[:2], top_k=1, doing=None))
    while seconds < SECONDS_TIMED / 2 and count < MOST_TIMED:
        count = min(round(count * SECONDS_TIMED / (seconds or SECONDS_TIMED)), MOST_TIMED)
        began = time.perf_counter()
        list(run.answers(groups[:count], top_k=1, doing=None))
        seconds = time.perf_counter() - began
    return count / seconds
