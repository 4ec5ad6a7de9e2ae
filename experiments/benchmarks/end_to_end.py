"""Accuracy and time from photos to a scored test split, start-up included, with no cache."""

import csv
import itertools
import json
import sys
from pathlib import Path

import numpy as np

from bcn_keras.common.console import table
from bcn_keras.common.files import remove
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.reading import read_dataset
from experiments.benchmarks.measurements import KEEP_HEAP, measure

# Under the folder of data sets: the source, and the imbalance ratio to cut it to.
DATA_SETS = {
    "cars": ("cars/long_tail.csv", 1),
    "plankton": ("plankton/long_tail.csv", 1),
    "grocery": ("grocery/long_tail.csv", 1),
    "birds": ("birds", 10),
    "satellite": ("satellite/long_tail.csv", 1),
}
RECIPES = ("auto", "quick")
PEERS = (("dinov2_small", "probe"), ("siglip2_base", "names"), ("siglip2_base", "probe"))


def write_manifest(data: Path, name: str, output: Path) -> Path:
    """One list for all contenders, so that they see the very same cut."""
    source, ratio = DATA_SETS[name]
    dataset = read_dataset(DataOptions(data=str(data / source), imbalance_ratio=ratio))
    manifest = output / f"{name}.csv"
    with manifest.open("w", newline="") as file:
        names = np.array(dataset.class_names)[dataset.labels]
        rows = zip(dataset.paths, names, dataset.splits, strict=True)
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    return manifest


def run_ours(manifest: Path, recipe: str) -> dict[str, float]:
    run = manifest.with_name(f"{manifest.stem}-{recipe}")
    if not run.with_suffix(".json").exists():  # Half a run would resume, and seem quick.
        remove(run)
        remove(run.with_suffix(".cache"))
    command = [sys.executable, "-m", "experiments.benchmarks.costs", "train", manifest, run, recipe]
    cost = measure(run.with_suffix(".json"), command, BCN_KERAS_CACHE=run.with_suffix(".cache"))
    return cost | json.loads((run / "metrics.json").read_text(encoding="utf-8"))


def run_probes(manifest: Path) -> dict[str, float]:
    run = manifest.with_name(f"{manifest.stem}-auto")
    command = [sys.executable, "-m", "experiments.benchmarks.probes", "probes", run]
    stored = manifest.with_suffix(".probes.json")
    return measure(stored, command, BCN_KERAS_CACHE=run.with_suffix(".cache"))


def compare(data: Path, output: Path, python: str) -> str:
    manifests = {name: write_manifest(data, name, output) for name in DATA_SETS}
    rows = [("Data", "Contender", "Balanced accuracy (%)", "Seconds", "Peak memory (GB)")]
    for recipe, (name, manifest) in itertools.product(RECIPES, manifests.items()):
        run = run_ours(manifest, recipe)
        costs = f"{run['seconds']:.0f}", f"{run['peak_gb']:.1f}"
        rows.append((name, f"--recipe={recipe}", f"{100 * run['balanced_accuracy']:.1f}", *costs))

    spent: list[tuple[str, ...]] = [
        ("Data", "All passes", "The whole job", "Announced (s)", "Taken (s)")
    ]
    for name, manifest in manifests.items():
        run = run_ours(manifest, "auto")
        ratios = (f"{run[x] / run['winning_passes']:.2f}" for x in ("passes", "job"))
        spent.append((name, *ratios, f"{run['announced']:.0f}", f"{run['taken']:.0f}"))

    command = [python, "-m", "experiments.benchmarks.peers", "passes"]
    speeds = measure(output / "passes.json", command, **KEEP_HEAP)
    for name, manifest in manifests.items():
        probes = run_probes(manifest)
        for backbone, method in PEERS:
            pictures = probes["test"] + (method == "probe") * probes["train"]
            accuracy = f"{100 * probes[f'{backbone} {method}']:.1f}"
            rows.append(
                (name, f"{backbone} {method}", accuracy, f"{pictures / speeds[backbone]:.0f}", "")
            )
    return f"{table(rows)}\n\nProcessor time over that of the winner's passes:\n{table(spent)}"
