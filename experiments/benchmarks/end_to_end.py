"""Accuracy and time from photos to a scored test split, start-up included, with no cache."""

import csv
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

from bcn_keras.console import table
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import read_index
from experiments.benchmarks.measurements import KEEP_HEAP, measure, median_and_range

# Under the folder of data sets: the source, and the imbalance ratio to cut it to.
DATA_SETS = {
    "cars": ("cars/long_tail.csv", 1),
    "plankton": ("plankton/long_tail.csv", 1),
    "grocery": ("grocery/long_tail.csv", 1),
    "birds": ("birds", 10),
}
RECIPES = ("auto", "quick")


def write_manifest(data: Path, name: str, output: Path) -> Path:
    """One list for all contenders, so that they see the very same cut."""
    source, ratio = DATA_SETS[name]
    index = read_index(DataSettings(data=str(data / source), imbalance_ratio=ratio))
    manifest = output / f"{name}.csv"
    with manifest.open("w", newline="") as file:
        names = np.array(index.class_names)[index.labels]
        rows = zip(index.paths, names, index.splits, strict=True)
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    return manifest


def run_ours(manifest: Path, name: str, repeat: int) -> dict[str, float]:
    stem = manifest.with_name(f"{manifest.stem}-{name}-{repeat}")
    if not stem.with_suffix(".json").exists():
        shutil.rmtree(stem, ignore_errors=True)  # Half a run would resume, and seem quick.
    command = [sys.executable, "-m", "bcn_keras.train", f"--data={manifest}", f"--workdir={stem}"]
    with tempfile.TemporaryDirectory() as cache:
        cost = measure(
            stem.with_suffix(".json"), [*command, f"--recipe={name}"], BCN_KERAS_CACHE=cache
        )
    return cost | json.loads((stem / "metrics.json").read_text(encoding="utf-8"))


def compare(data: Path, output: Path, python: str, repeats: int) -> str:
    rows = [("Data", "Contender", "Balanced accuracy (%)", "Seconds", "Peak memory (GB)")]
    for data_set in DATA_SETS:
        manifest, runs = write_manifest(data, data_set, output), defaultdict(list)
        for repeat in range(repeats):
            for recipe in RECIPES:
                runs[f"bcn_keras, {recipe}"].append(run_ours(manifest, recipe, repeat))
            command = [python, "-m", "experiments.benchmarks.peers", "fine_tune", manifest]
            stored = output / f"{data_set}-fine_tune-{repeat}.json"
            runs["timm ResNet-18 fine-tune"].append(measure(stored, command, **KEEP_HEAP))
        for contender, figures in runs.items():
            accuracy = median_and_range([100 * run["balanced_accuracy"] for run in figures])
            seconds = median_and_range([run["seconds"] for run in figures], digits=0)
            memory = median_and_range([run["peak_gb"] for run in figures])
            rows.append((data_set, contender, accuracy, seconds, memory))
        command = [sys.executable, "-m", "experiments.benchmarks.probes", "probes"]
        probes = measure(
            output / f"{data_set}-probes.json", [*command, output / f"{data_set}-auto-0"]
        )
        rows += [
            (data_set, k, f"{100 * v:.1f}", "", "")
            for k, v in probes.items()
            if k not in ("seconds", "peak_gb")
        ]
    return table(rows)
