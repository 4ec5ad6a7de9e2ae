"""Measures what unlabelled pictures add to `auto` and to `thorough`, and distils the former."""

import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from bcn_keras.common.console import table
from bcn_keras.dataset.splits import without_leaks
from bcn_keras.dataset.table import picture_weights
from bcn_keras.inference.calibration import HeldOut
from bcn_keras.runs.stored_run import StoredRun
from experiments.benchmarks.end_to_end import run_ours, write_manifest
from experiments.benchmarks.measurements import measure

# Their labels are not read, and `train` leaves out the training and test pictures that they list.
POOLS = {
    "satellite": "satellite/pool.csv",
    "cars": "cars/all.csv",
    "plankton": "plankton/large.csv",
}


@dataclasses.dataclass(frozen=True)
class Jobs:
    """The jobs on one data set. Each finds the features of the one before in the cache.

    A job has a short name, such as `auto` or `student`, which names its folder and its result.

    Attributes:
        data: The folder of the data sets.
        set_name: Which of them the jobs train on.
        output: The folder of all the benchmarks' runs and results.
    """

    data: Path
    set_name: str
    output: Path

    @property
    def pool_flag(self) -> str:
        """The flag that gives a command the set's unlabelled pictures."""
        return f"--unlabelled={self.data / POOLS[self.set_name]}"

    def path(self, name: str) -> Path:
        """Returns the path of a job's folder, or of another file that belongs to this set."""
        return self.output / f"{self.set_name}-{name}"

    def read_json(self, job: str, file: str) -> dict:
        """Reads a JSON file in a job's folder."""
        return json.loads((self.path(job) / file).read_bytes())

    def percent(self, job: str, metric: str) -> str:
        """Formats one of the metrics of a job's run as a percentage."""
        return f"{100 * self.read_json(job, 'metrics.json')[metric]:.1f}"

    def run(self, job: str, command: str, *flags: str) -> str:
        """Runs a command as this job, unless that is done, and returns its seconds as a cell."""
        line = [sys.executable, "-m", f"bcn_keras.{command}", *flags]
        costs = measure(self.path(f"{job}.json"), line, BCN_KERAS_CACHE=self.path("auto.cache"))
        return f"{costs['seconds']:.0f}"

    def train_with_pool(self, job: str, *flags: str) -> str:
        """Trains with the unlabelled pictures, and returns the seconds as a cell.

        The job `auto` runs first, without them, and its time is not counted.
        """
        manifest = write_manifest(self.data, self.set_name, self.output)
        run_ours(manifest, "auto")
        return self.run(
            job,
            "train",
            f"--data={manifest}",
            f"--workdir={self.path(job)}",
            self.pool_flag,
            *flags,
        )


def student_column(jobs: Jobs) -> dict[str, str]:
    """Trains a teacher with the pool, distils it and exports the student, and returns the cells."""
    teacher, student, export = map(jobs.path, ("unlabelled", "student", "int8"))
    teacher_seconds = jobs.train_with_pool("unlabelled")
    student_seconds = jobs.run(
        "student", "distill", f"--workdir={teacher}", f"--output={student}", jobs.pool_flag
    )
    jobs.run(
        "int8",
        "export",
        f"--workdir={student}",
        f"--export_dir={export}",
        "--format=onnx",
        "--int8",
    )

    teacher_and_student = jobs.read_json("student", "distillation.json").values()
    speeds = [f"{model['pictures_per_second']:.1f}" for model in teacher_and_student]
    megabytes = [f"{model['bytes'] / 1e6:.1f}" for model in teacher_and_student]
    int8_bytes = next(export.rglob("*.onnx")).stat().st_size
    num_unlabelled_used = jobs.read_json("unlabelled", "run.json")["unlabelled_used"]
    coverages = [jobs.percent(job, "sure_coverage") for job in ("auto", "unlabelled", "student")]
    return {
        "No flags": jobs.percent("auto", "balanced_accuracy"),
        "With --unlabelled": jobs.percent("unlabelled", "balanced_accuracy"),
        "Unlabelled pictures used": f"{num_unlabelled_used:,}",
        "Its seconds": teacher_seconds,
        "Its student": jobs.percent("student", "balanced_accuracy"),
        "The two joined": f"{100 * joined_accuracy(teacher, student):.1f}",
        "Seconds to distill": student_seconds,
        "Pictures a second": " and ".join(speeds),
        "MB": " and ".join(megabytes),
        "MB in int8": f"{int8_bytes / 1e6:.1f}",
        "The three are sure of": ", ".join(coverages),
    }


def joined_accuracy(*folders: Path) -> float:
    """Returns the balanced accuracy of the runs' summed, calibrated logits on their test split."""
    runs = [StoredRun.open(folder) for folder in folders]
    test = without_leaks(runs[0].dataset()).split("test")
    logits = np.sum([run.calibrated_logits(test.records()) for run in runs], axis=0)
    return HeldOut(logits, test.labels, picture_weights(test.labels, balanced=True)).accuracy()


def thorough_column(jobs: Jobs) -> dict[str, str]:
    """Trains `--recipe=thorough` with the pool, and returns the cells of its column."""
    seconds = jobs.train_with_pool("thorough", "--recipe=thorough", "--adapter_epochs=3")
    adapter_rank = jobs.read_json("thorough", "run.json")["flags"]["adapter_rank"]
    return {
        "thorough, with --unlabelled": jobs.percent("thorough", "balanced_accuracy"),
        "Its adapters": "kept" if adapter_rank else "dropped",
        "Seconds": seconds,
    }


def compare(make_column: Callable[[Jobs], dict[str, str]], data: Path, output: Path) -> str:
    """Returns a table with a column for each set. `make_column` gives its cells by their rows."""
    columns = [make_column(Jobs(data, set_name, output)) for set_name in POOLS]
    rows = [("", *POOLS)]
    for title in columns[0]:
        rows.append((title, *(column[title] for column in columns)))
    return table(rows)
