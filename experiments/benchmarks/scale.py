"""Measures the cost of iNaturalist's size on made-up data: a recipe's start-up, and a search."""

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from bcn_keras.cli import flags
from bcn_keras.common.console import table
from bcn_keras.common.parallel import in_lists
from bcn_keras.common.runtime import loading_tensorflow
from bcn_keras.common.stamps import stamp
from bcn_keras.dataset.inspection import Inspection, cached_inspections
from bcn_keras.images.encoding import Encoding
from bcn_keras.training.recipe.options import TrainOptions
from experiments.benchmarks.measurements import measure
from experiments.benchmarks.timing import BATCH_SIZE, INAT_CLASSES, run_workload

INAT_PICTURES = 437_513
INAT_FLAGFILE = Path(__file__).parents[1] / "inat.flags"
PHOTO_SIZE = (400, 300)
STAMPS_PER_CACHE_WRITE = 100_000
# Each search's title, and the passes over the vectors after which it is stopped. The second goes on
# from what the first has saved, and ends before its limit.
SEARCHES = {"Stopped in the final fit": 1.3, "Run again": 9}


def compare(output: Path) -> str:
    """Returns the table of the time to the first training step, and that of the search."""
    return f"{_first_step_table(output)}\n\n{_search_table(output)}"


def _first_step_table(output: Path) -> str:
    """Measures the recipe up to its first step, at iNaturalist's size and at ten times that."""
    rows = [("Rows", "Seconds to the first step", "Peak memory (GB)")]
    for count in (INAT_PICTURES, 10 * INAT_PICTURES):
        _measure_workload("prepare", output, count)
        costs = _measure_workload("first_step", output, count)
        rows.append((f"{count:,}", f"{costs['seconds']:.0f}", f"{costs['peak_gb']:.1f}"))
    return table(rows)


def _measure_workload(workload: str, output: Path, count: int) -> dict[str, float]:
    """Runs one of this module's workloads on the made-up set of `count` pictures."""
    folder = output / f"scale-{count}"
    command = [sys.executable, "-m", "experiments.benchmarks.scale", workload, folder, count]
    return measure(folder / f"{workload}.json", command, BCN_KERAS_CACHE=folder / "cache")


def _search_table(output: Path) -> str:
    """Measures a search that is stopped in its final fit, and then the same search again."""
    rows = [("Search", "Classes in the last fits", "Vectors read", "Seconds", "Peak memory (GB)")]
    for title, passes in SEARCHES.items():
        command = [sys.executable, "-m", "experiments.benchmarks.search", "search", output, passes]
        figures = measure(output / f"search-{passes}.json", command)
        rows.append(
            (
                title,
                f"{figures['classes']:,}",
                f"{figures['rows']:,}",
                f"{figures['seconds']:.0f}",
                f"{figures['peak_gb']:.1f}",
            )
        )
    return table(rows)


def class_sizes(count: int) -> np.ndarray:
    """Divides `count` pictures among iNaturalist's classes in a long tail, the largest first."""
    tail = 1 / (np.arange(INAT_CLASSES) + 200.0) ** 1.2
    # Rounding the running total, and not each size, keeps the sum exact.
    return np.diff(np.round(count * np.cumsum([0, *tail]) / tail.sum())).astype(int)


def prepare(folder: str, count: str) -> dict[str, float]:
    """Writes a made-up set of `count` pictures, and fills the cache as if they had been checked.

    Its class folders all link to one, so that it needs only as many files as its largest class.
    """
    root = Path(folder)
    sizes = class_sizes(int(count))
    (root / "pictures").mkdir(parents=True, exist_ok=True)
    for number in range(sizes.max()):
        Image.new("RGB", PHOTO_SIZE, number * 997).save(root / "pictures" / _file_name(number))
    for label in range(len(sizes)):
        link = root / str(label)
        if not link.exists():
            link.symlink_to("pictures")
    with (root / "index.csv").open("w") as index:
        index.write("path,label\n")
        index.writelines(f"{path},species {label}\n" for path, label in _paths_and_labels(sizes))
    _mark_as_checked(root, sizes)
    return {"rows": int(sizes.sum())}


def _file_name(number: int) -> str:
    return f"{number:032d}.jpg"


def _paths_and_labels(sizes: np.ndarray) -> Iterator[tuple[str, int]]:
    """Yields the relative path and the label of each picture, given the classes' sizes."""
    for label, size in enumerate(sizes):
        for number in range(size):
            yield f"{label}/{_file_name(number)}", label


def _mark_as_checked(root: Path, sizes: np.ndarray) -> None:
    """Caches every picture as decoded, with a made-up digest of its own.

    The pictures are known to be good, and checking them all would take hours.
    """
    stamps = sorted(stamp(f"{root}/{path}") for path, _ in _paths_and_labels(sizes))
    encoding = Encoding(*PHOTO_SIZE[::-1], "jpeg", True, landmark="", landmark_distance=0)
    for keys in in_lists(stamps, STAMPS_PER_CACHE_WRITE):
        inspections = {key: json.dumps(Inspection(key.hex(), encoding)).encode() for key in keys}
        cached_inspections().put(inspections)


def first_step(folder: str, _: str) -> None:
    """Trains iNaturalist's recipe on a prepared set, and ends the process after one step."""
    with loading_tensorflow():
        from bcn_keras.jobs.train import train
        from bcn_keras.training.tuning.checkpoints import Checkpointer

    def stop(*_: object) -> None:
        print("{}", flush=True)
        os._exit(0)

    given = flags.parse(TrainOptions, [f"--flagfile={INAT_FLAGFILE}", f"--batch_size={BATCH_SIZE}"])
    # The digests are made up, so that the few files count as different pictures.
    any_digest = mock.patch("bcn_keras.dataset.pictures.picture_digest", return_value=mock.ANY)
    with any_digest, mock.patch.object(Checkpointer, "record_steps", stop):
        train(given | {"data": f"{folder}/index.csv", "workdir": f"{folder}/run"})


if __name__ == "__main__":
    run_workload(prepare, first_step)
