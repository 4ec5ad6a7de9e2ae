"""A season's figures: what is sure, counts, a start from names, and a later round's time."""

import sys
from collections.abc import Iterable
from pathlib import Path
from random import Random

from bcn_keras.common.console import table
from bcn_keras.common.options import as_flags
from experiments.benchmarks.measurements import measure, percent_table, without_costs

ALL_SETS = ("satellite", "cars", "plankton", "grocery", "birds")
# Each workload of `season_workloads.py`, and the sets that it runs on.
WORKLOADS = {
    "sure": ALL_SETS,
    "recall": ("satellite", "cars", "plankton"),
    "counts": ("satellite", "cars", "plankton"),
    "random_columns": ALL_SETS,
    "from_names": ("cars", "grocery with names"),
    "small_runs": ("grocery", "cars", "plankton"),
    "broad_classes": ("satellite", "plankton"),
}
NUM_SEASON_PHOTOS = 2000
NUM_AUDITED_PHOTOS = 100


def compare(data: Path, output: Path) -> str:
    """Returns a table for each workload, and the table of a later round's times."""
    data = data.absolute()
    tables = []
    for workload, names in WORKLOADS.items():
        columns = {name: _measure_workload(workload, name, data, output) for name in names}
        tables.append(percent_table(columns))
    tables.append(_later_round_table(data, output))
    return "\n\n".join(tables)


def _cache_folder(output: Path) -> Path:
    return output / "season.cache"


def _measure_workload(workload: str, name: str, data: Path, output: Path) -> dict[str, float]:
    """Returns a workload's figures on the set `name`."""
    module = "experiments.benchmarks.season_workloads"
    command = [sys.executable, "-m", module, workload, data, name]
    result = output / f"season.{workload}.{name}.json"
    return without_costs(measure(result, command, BCN_KERAS_CACHE=_cache_folder(output)))


def _later_round_table(data: Path, output: Path) -> str:
    """Times the commands on a season whose features a first review has cached.

    Each command gets a new run from `train --add_to`, so it is the first that its run has had.
    """
    photos = sorted(data.glob("grocery/test/**/*.jpg"))[:NUM_SEASON_PHOTOS]
    season = output / "season.txt"
    season.write_text("\n".join(map(str, photos)))
    audited = Random(0).sample(photos, NUM_AUDITED_PHOTOS)
    audit = _write_labels(output / "season-audit.csv", audited)

    # The first run has five photos of each class, and a later round adds the sixth.
    first_eight = sorted(data.glob("grocery/train/**/*_00[1-8].jpg"))
    first_five = [photo for photo in first_eight if photo.stem[-1] < "6"]
    labels = _write_labels(output / "season.csv", first_five)
    corrections = _write_labels(output / "season-more.csv", first_eight[5::8])

    def time_command(step: str, command: str, **flags: object) -> str:
        """Returns the seconds that a command takes, as a cell. They are stored under `step`."""
        line = [sys.executable, "-m", f"bcn_keras.{command}", *as_flags(flags)]
        costs = measure(output / f"season.{step}.json", line, BCN_KERAS_CACHE=_cache_folder(output))
        return f"{costs['seconds']:.1f}"

    first_run = output / "season-first"
    time_command("train", "train", data=labels, workdir=first_run, recipe="quick")
    time_command("first", "review", workdir=first_run, images=season, output=output / "season.html")

    rows = [("Under a new head", "Seconds", "Its train --add_to")]
    commands: dict[str, dict[str, object]] = {
        "review": {"output": output / "season.html"},
        "predict": {"output": output / "season-answers.csv"},
        "count": {"output": output / "season-counts.csv", "audited": audit},
    }
    for command, flags in commands.items():
        run = output / f"season-{command}"
        training_seconds = time_command(
            f"add-{command}", "train", add_to=first_run, corrections=corrections, workdir=run
        )
        seconds = time_command(command, command, workdir=run, images=season, **flags)
        rows.append((command, seconds, training_seconds))
    return table(rows)


def _write_labels(file: Path, photos: Iterable[Path]) -> Path:
    """Lists the photos in a CSV file, with their folders' names as labels, and returns the file."""
    rows = [f"{photo},{photo.parent.name}" for photo in photos]
    file.write_text("\n".join(["path,label", *rows]))
    return file
