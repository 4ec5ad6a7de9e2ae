"""Measures accuracy and time from photos to a scored test split, with start-up and no cache."""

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
# A backbone and its method, as `probes.py` names its figures.
PEERS = (("dinov2_small", "probe"), ("siglip2_base", "names"), ("siglip2_base", "probe"))

TableRow = tuple[str, ...]


def compare(data: Path, output: Path, peer_python: str) -> str:
    """Returns the table of every contender's accuracy and time, and that of `auto`'s overhead."""
    manifests = {name: write_manifest(data, name, output) for name in DATA_SETS}
    rows: list[TableRow] = [
        ("Data", "Contender", "Balanced accuracy (%)", "Seconds", "Peak memory (GB)")
    ]
    rows += _our_rows(manifests)
    overhead = _overhead_table(manifests)
    rows += _peer_rows(manifests, output, peer_python)
    return f"{table(rows)}\n\nProcessor time over that of the winner's passes:\n{overhead}"


def write_manifest(data: Path, name: str, output: Path) -> Path:
    """Lists a data set's pictures in one file, so that all contenders see the very same cut."""
    source, imbalance_ratio = DATA_SETS[name]
    dataset = read_dataset(DataOptions(data=str(data / source), imbalance_ratio=imbalance_ratio))
    manifest = output / f"{name}.csv"
    with manifest.open("w", newline="") as file:
        labels = np.array(dataset.class_names)[dataset.labels]
        rows = zip(dataset.paths, labels, dataset.splits, strict=True)
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    return manifest


def run_ours(manifest: Path, recipe: str) -> dict[str, float]:
    """Trains a run beside the manifest, unless that is done, and returns its costs and metrics."""
    run = manifest.with_name(f"{manifest.stem}-{recipe}")
    result = run.with_suffix(".json")
    cache = run.with_suffix(".cache")
    if not result.exists():  # Half a run would resume, and seem quick.
        remove(run)
        remove(cache)
    command = [sys.executable, "-m", "experiments.benchmarks.costs", "train", manifest, run, recipe]
    costs = measure(result, command, BCN_KERAS_CACHE=cache)
    return costs | json.loads((run / "metrics.json").read_text(encoding="utf-8"))


def run_probes(manifest: Path) -> dict[str, float]:
    """Returns the figures of the peers' probes on the data and the cache of the `auto` run."""
    run = manifest.with_name(f"{manifest.stem}-auto")
    command = [sys.executable, "-m", "experiments.benchmarks.probes", "probes", run]
    result = manifest.with_suffix(".probes.json")
    return measure(result, command, BCN_KERAS_CACHE=run.with_suffix(".cache"))


def _our_rows(manifests: dict[str, Path]) -> list[TableRow]:
    """Returns a row for each of the recipes on each data set."""
    rows: list[TableRow] = []
    for recipe, name in itertools.product(RECIPES, manifests):
        figures = run_ours(manifests[name], recipe)
        accuracy = f"{100 * figures['balanced_accuracy']:.1f}"
        seconds = f"{figures['seconds']:.0f}"
        memory = f"{figures['peak_gb']:.1f}"
        rows.append((name, f"--recipe={recipe}", accuracy, seconds, memory))
    return rows


def _overhead_table(manifests: dict[str, Path]) -> str:
    """Returns what `auto` costs in multiples of its winning backbones' passes, and its forecast."""
    rows = [("Data", "All passes", "The whole job", "Announced (s)", "Taken (s)")]
    for name, manifest in manifests.items():
        figures = run_ours(manifest, "auto")
        all_passes = f"{figures['passes'] / figures['winning_passes']:.2f}"
        whole_job = f"{figures['job'] / figures['winning_passes']:.2f}"
        announced = f"{figures['announced']:.0f}"
        taken = f"{figures['taken']:.0f}"
        rows.append((name, all_passes, whole_job, announced, taken))
    return table(rows)


def _peer_rows(manifests: dict[str, Path], output: Path, peer_python: str) -> list[TableRow]:
    """Returns a row for each peer on each data set.

    A peer's time is reckoned from the pictures that it needs and its backbone's speed in PyTorch.
    """
    command = [peer_python, "-m", "experiments.benchmarks.peers", "passes"]
    speeds = measure(output / "passes.json", command, **KEEP_HEAP)
    rows: list[TableRow] = []
    for name, manifest in manifests.items():
        figures = run_probes(manifest)
        for backbone, method in PEERS:
            peer = f"{backbone} {method}"
            num_pictures = figures["test"]
            if method == "probe":  # The names alone need no training picture.
                num_pictures += figures["train"]
            seconds = num_pictures / speeds[backbone]
            rows.append((name, peer, f"{100 * figures[peer]:.1f}", f"{seconds:.0f}", ""))
    return rows
