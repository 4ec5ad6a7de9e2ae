"""A season's figures: what is sure, counts, a start from names, and a later round's time."""

import sys
from collections.abc import Iterable
from pathlib import Path
from random import Random

from bcn_keras.common.console import table
from bcn_keras.common.options import as_flags
from experiments.benchmarks.measurements import measure

SURE = ("satellite", "cars", "plankton", "grocery", "birds")
WORKLOADS = {
    "sure": SURE,
    "counts": SURE[:3],
    "random_columns": SURE,
    "from_names": ("cars", "grocery with names"),
    "small_runs": ("grocery", "cars", "plankton"),
    "broad_classes": ("satellite", "plankton"),
}
PHOTOS = 2000


def compare(data: Path, output: Path) -> str:
    data, cache, tables = data.absolute(), output / "season.cache", []

    def figures(workload: str, name: str) -> dict[str, float]:
        command = [sys.executable, "-m", "experiments.benchmarks.season_workloads", workload]
        stored = output / f"season.{workload}.{name}.json"
        found = measure(stored, [*command, data, name], BCN_KERAS_CACHE=cache)
        return {key: x for key, x in found.items() if key not in ("seconds", "peak_gb")}

    for workload, names in WORKLOADS.items():
        columns = [figures(workload, name) for name in names]
        rows = [(key, *(f"{100 * each[key]:.1f}" for each in columns)) for key in columns[0]]
        tables.append(table([("%", *names), *rows]))
    return "\n\n".join([*tables, _later_round(data, output, cache)])


def _later_round(data: Path, output: Path, cache: Path) -> str:
    """Each command is the first that its run has had."""
    photos = sorted(data.glob("grocery/test/**/*.jpg"))[:PHOTOS]
    (season := output / "season.txt").write_text("\n".join(map(str, photos)))

    def seconds(step: str, command: str, **flags: object) -> str:
        words = [sys.executable, "-m", f"bcn_keras.{command}", *as_flags(flags)]
        taken = measure(output / f"season.{step}.json", words, BCN_KERAS_CACHE=cache)["seconds"]
        return f"{taken:.1f}"

    first = output / "season-first"
    few = sorted(data.glob("grocery/train/**/*_00[1-8].jpg"))
    (labels := output / "season.csv").write_text(_labelled(x for x in few if x.stem[-1] < "6"))
    (more := output / "season-more.csv").write_text(_labelled(few[5::8]))
    (audit := output / "season-audit.csv").write_text(_labelled(Random(0).sample(photos, 100)))
    seconds("train", "train", data=labels, workdir=first, recipe="quick")
    seconds("first", "review", workdir=first, images=season, output=output / "season.html")
    rows = [("Under a new head", "Seconds", "Its train --add_to")]
    commands: dict[str, dict[str, object]] = {
        "review": {"output": output / "season.html"},
        "predict": {"output": output / "season-answers.csv"},
        "count": {"output": output / "season-counts.csv", "audited": audit},
    }
    for command, flags in commands.items():
        run = output / f"season-{command}"
        added = seconds(f"add-{command}", "train", add_to=first, corrections=more, workdir=run)
        rows.append(
            (command, seconds(command, command, workdir=run, images=season, **flags), added)
        )
    return table(rows)


def _labelled(photos: Iterable[Path]) -> str:
    return "\n".join(["path,label", *(f"{photo},{photo.parent.name}" for photo in photos)])
