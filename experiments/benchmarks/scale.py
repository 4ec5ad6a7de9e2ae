"""The cost of iNaturalist's size, on made-up data: to the recipe's first step, and of a search."""

import contextlib
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
from PIL import Image

from bcn_keras.cli import flags
from bcn_keras.common.console import table
from bcn_keras.common.runtime import loading_tensorflow
from bcn_keras.common.stamps import FileFacts, stamp
from bcn_keras.dataset import pictures
from bcn_keras.dataset.identity import Inspection
from bcn_keras.training.recipe.options import TrainOptions
from experiments.benchmarks.measurements import measure
from experiments.benchmarks.timing import BATCH, serve

ROWS, CLASSES = 437_513, 8_142
ADDED_AT_ONCE = 100_000
RECIPE = Path(__file__).parents[1] / "inat.flags"


def compare(output: Path) -> str:
    rows = [("Rows", "Seconds to the first step", "Peak memory (GB)")]
    for count in (ROWS, 10 * ROWS):
        folder = output / f"scale-{count}"
        for work in ("prepare", "first_step"):
            command = [sys.executable, "-m", "experiments.benchmarks.scale", work, folder, count]
            cost = measure(folder / f"{work}.json", command, BCN_KERAS_CACHE=folder / "cache")
        rows.append((f"{count:,}", f"{cost['seconds']:.0f}", f"{cost['peak_gb']:.1f}"))
    return f"{table(rows)}\n\n{_searches(output)}"


def _searches(output: Path) -> str:
    rows = [("Search", "Classes in the last fits", "Vectors read", "Seconds", "Peak memory (GB)")]
    for title, stop in {"Stopped in the final fit": 1.3, "Run again": 9}.items():
        command = [sys.executable, "-m", "experiments.benchmarks.search", "search", output, stop]
        cost = measure(output / f"search-{stop}.json", command)
        rows.append(
            (
                title,
                f"{cost['classes']:,}",
                f"{cost['rows']:,}",
                f"{cost['seconds']:.0f}",
                f"{cost['peak_gb']:.1f}",
            )
        )
    return table(rows)


def class_sizes(count: int) -> np.ndarray:
    tail = 1 / (np.arange(CLASSES) + 200.0) ** 1.2
    return np.diff(np.round(count * np.cumsum([0, *tail]) / tail.sum())).astype(int)


def prepare(folder: str, count: str) -> dict[str, float]:
    """Writes the index, whose class folders all link to one, and fills the check's cache."""
    root, sizes = Path(folder), class_sizes(int(count))
    (root / "pictures").mkdir(parents=True, exist_ok=True)
    for number in range(sizes.max()):
        Image.new("RGB", (400, 300), number * 997).save(root / f"pictures/{number:032d}.jpg")
    with (root / "index.csv").open("w") as index:
        index.write("path,label\n")
        for label, size in enumerate(sizes):
            if not (link := root / str(label)).exists():
                link.symlink_to("pictures")
            index.writelines(
                f"{label}/{number:032d}.jpg,species {label}\n" for number in range(size)
            )

    # The pictures are known to be good, and checking them all would take hours.
    paths = (f"{root}/{i}/{n:032d}.jpg" for i, size in enumerate(sizes) for n in range(size))
    stamps = sorted(map(stamp, paths))
    with contextlib.closing(FileFacts()) as facts:
        for start in range(0, len(stamps), ADDED_AT_ONCE):
            chunk = stamps[start : start + ADDED_AT_ONCE]
            facts.add({each: Inspection(each.hex(), is_decoded=True) for each in chunk})
    return {"rows": int(sizes.sum())}


def first_step(folder: str, _: str) -> None:
    with loading_tensorflow():
        from bcn_keras.jobs.train import train
        from bcn_keras.training.tuning.checkpoints import Checkpointer

    def stop(*_: object) -> None:
        print("{}", flush=True)
        os._exit(0)

    given = flags.parse(TrainOptions, [f"--flagfile={RECIPE}", f"--batch_size={BATCH}"])
    # The digests are made up, so that the few files count as different pictures.
    any_digest = mock.patch.object(pictures, "digest_of", return_value=mock.ANY)
    with any_digest, mock.patch.object(Checkpointer, "record_step", stop):
        train(given | {"data": f"{folder}/index.csv", "workdir": f"{folder}/run"})


if __name__ == "__main__":
    serve(prepare, first_step)
