"""What unlabelled pictures add to `auto`, and the students of those runs."""

import json
import sys
from pathlib import Path

from bcn_keras.console import table
from experiments.benchmarks.end_to_end import run_ours, write_manifest
from experiments.benchmarks.measurements import measure

# Their labels are not read, and `train` leaves out the training and test pictures that they list.
POOLS = {
    "satellite": "satellite/pool.csv",
    "cars": "cars/all.csv",
    "plankton": "plankton/large.csv",
}


def figures(data: Path, name: str, output: Path) -> dict[str, str]:
    """Each step finds the features of the one before in the cache."""
    plain = run_ours(manifest := write_manifest(data, name, output), "auto")
    teacher, student = output / f"{name}-unlabelled", output / f"{name}-student"

    def command(label: str, module: str, *flags: str) -> dict[str, float]:
        line = [sys.executable, "-m", f"bcn_keras.{module}", *flags]
        cache = output / f"{name}-auto.cache"
        return measure(output / f"{name}-{label}.json", line, BCN_KERAS_CACHE=cache)

    pool = f"--unlabelled={data / POOLS[name]}"
    taught = command("unlabelled", "train", f"--data={manifest}", f"--workdir={teacher}", pool)
    distilled = command("student", "distill", f"--workdir={teacher}", f"--output={student}", pool)
    export = output / f"{name}-int8"
    command(
        "int8",
        "export",
        f"--workdir={student}",
        f"--export_dir={export}",
        "--format=onnx",
        "--int8",
    )
    both = _read(student / "distillation.json")
    speeds = [both[role]["pictures_per_second"] for role in ("teacher", "student")]
    return {
        "auto": f"{100 * plain['balanced_accuracy']:.1f}",
        "With --unlabelled": f"{100 * both['teacher']['balanced_accuracy']:.1f}",
        "Unlabelled pictures used": f"{_read(teacher / 'run.json')['unlabelled_used']:,}",
        "Its further seconds": f"{taught['seconds']:.0f}",
        "The student": f"{100 * both['student']['balanced_accuracy']:.1f}",
        "Seconds to distill": f"{distilled['seconds']:.0f}",
        "Pictures a second": " and ".join(f"{speed:.1f}" for speed in speeds),
        "MB": " and ".join(f"{each['bytes'] / 1e6:.1f}" for each in both.values()),
        "MB in int8": f"{next(export.rglob('*.onnx')).stat().st_size / 1e6:.1f}",
    }


def compare(data: Path, output: Path) -> str:
    columns = [figures(data, name, output) for name in POOLS]
    return table([("", *POOLS), *((row, *(each[row] for each in columns)) for row in columns[0])])


def _read(file: Path) -> dict:
    return json.loads(file.read_text(encoding="utf-8"))
