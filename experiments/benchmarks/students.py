"""What unlabelled pictures add to `auto` and to `thorough`, and the students of the former."""

import dataclasses
import json
import sys
from collections.abc import Callable
from pathlib import Path

from bcn_keras.common.console import table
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
    """Those on one set. Each finds the features of the one before in the cache."""

    data: Path
    name: str
    output: Path

    @property
    def pool(self) -> str:
        return f"--unlabelled={self.data / POOLS[self.name]}"

    def folder(self, label: str) -> Path:
        return self.output / f"{self.name}-{label}"

    def read(self, label: str, file: str) -> dict:
        return json.loads((self.folder(label) / file).read_bytes())

    def percent(self, label: str, figure: str) -> str:
        return f"{100 * self.read(label, 'metrics.json')[figure]:.1f}"

    def seconds(self, label: str, command: str, *flags: str) -> str:
        line = [sys.executable, "-m", f"bcn_keras.{command}", *flags]
        result, cache = self.folder(f"{label}.json"), self.folder("auto.cache")
        return f"{measure(result, line, BCN_KERAS_CACHE=cache)['seconds']:.0f}"

    def seconds_to_train(self, label: str, *flags: str) -> str:
        """With the pool, after `auto` without it."""
        run_ours(manifest := write_manifest(self.data, self.name, self.output), "auto")
        where = f"--data={manifest}", f"--workdir={self.folder(label)}"
        return self.seconds(label, "train", *where, self.pool, *flags)


def student(jobs: Jobs) -> dict[str, str]:
    taught = jobs.seconds_to_train("unlabelled")
    teacher, own, export = map(jobs.folder, ("unlabelled", "student", "int8"))
    folders = f"--workdir={teacher}", f"--output={own}"
    distilled = jobs.seconds("student", "distill", *folders, jobs.pool)
    folders = f"--workdir={own}", f"--export_dir={export}"
    jobs.seconds("int8", "export", *folders, "--format=onnx", "--int8")
    both = jobs.read("student", "distillation.json").values()
    runs = "auto", "unlabelled", "student"
    return {
        "No flags": jobs.percent("auto", "balanced_accuracy"),
        "With --unlabelled": jobs.percent("unlabelled", "balanced_accuracy"),
        "Unlabelled pictures used": f"{jobs.read('unlabelled', 'run.json')['unlabelled_used']:,}",
        "Its seconds": taught,
        "Its student": jobs.percent("student", "balanced_accuracy"),
        "Seconds to distill": distilled,
        "Pictures a second": " and ".join(f"{each['pictures_per_second']:.1f}" for each in both),
        "MB": " and ".join(f"{each['bytes'] / 1e6:.1f}" for each in both),
        "MB in int8": f"{next(export.rglob('*.onnx')).stat().st_size / 1e6:.1f}",
        "The three are sure of": ", ".join(jobs.percent(each, "sure_coverage") for each in runs),
    }


def thorough(jobs: Jobs) -> dict[str, str]:
    seconds = jobs.seconds_to_train("thorough", "--recipe=thorough", "--adapter_epochs=3")
    has_adapters = jobs.read("thorough", "run.json")["flags"]["adapter_rank"]
    return {
        "thorough, with --unlabelled": jobs.percent("thorough", "balanced_accuracy"),
        "Its adapters": "kept" if has_adapters else "dropped",
        "Seconds": seconds,
    }


def compare(figures: Callable[[Jobs], dict[str, str]], data: Path, output: Path) -> str:
    columns = [figures(Jobs(data, name, output)) for name in POOLS]
    return table([("", *POOLS), *((row, *(each[row] for each in columns)) for row in columns[0])])
