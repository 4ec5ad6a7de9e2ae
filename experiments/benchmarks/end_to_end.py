"""Accuracy and time from photos to a scored test split, start-up included, with no cache."""

import csv
import json
import shutil
import sys
import tempfile
from pathlib import Path

from bcn_keras.console import table
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import read_index
from experiments.benchmarks.measurements import KEEP_HEAP, measure, median_and_range

# Under the folder of data sets: the source, and the imbalance ratio to cut it to.
DATA_SETS = {"grocery": ("grocery/long_tail.csv", 1), "birds": ("birds", 10)}
OURS = {"no flags": [], "resnet18": ["--backbone=resnet18", "--image_size=224"]}
PEERS = {"fine_tune": "timm ResNet-18 fine-tune", "probe": "DINOv2-small linear probe"}


def write_manifest(data: Path, name: str, output: Path) -> Path:
    """One list for all contenders, so that they see the very same cut."""
    source, ratio = DATA_SETS[name]
    index = read_index(DataSettings(data=str(data / source), imbalance_ratio=ratio))
    manifest = output / f"{name}.csv"
    with manifest.open("w", newline="") as file:
        rows = zip(index.paths, index.labels, index.splits, strict=True)
        csv.writer(file).writerows([("path", "label", "split"), *rows])
    return manifest


def run_ours(manifest: Path, name: str, repeat: int) -> dict[str, float]:
    stem = manifest.with_name(f"{manifest.stem}-{name.replace(' ', '_')}-{repeat}")
    if not stem.with_suffix(".json").exists():
        shutil.rmtree(stem, ignore_errors=True)  # Half a run would resume, and seem quick.
    command = [sys.executable, "-m", "bcn_keras.train", f"--data={manifest}", f"--workdir={stem}"]
    with tempfile.TemporaryDirectory() as cache:
        cost = measure(stem.with_suffix(".json"), command + OURS[name], BCN_KERAS_CACHE=cache)
    return cost | json.loads((stem / "metrics.json").read_text(encoding="utf-8"))


def run_peer(manifest: Path, name: str, repeat: int, python: str) -> dict[str, float]:
    command = [python, "-m", "experiments.benchmarks.peers", name, manifest]
    return measure(
        manifest.with_name(f"{manifest.stem}-{name}-{repeat}.json"), command, **KEEP_HEAP
    )


def compare(data: Path, output: Path, python: str, repeats: int) -> str:
    rows = [("Data", "Contender", "Balanced accuracy (%)", "Seconds", "Peak memory (GB)")]
    for data_set in DATA_SETS:
        manifest = write_manifest(data, data_set, output)
        runs: dict[str, list[dict[str, float]]] = {}
        for repeat in range(repeats):
            for ours, peer in zip(OURS, reversed(PEERS), strict=True):
                runs.setdefault(f"bcn_keras, {ours}", []).append(run_ours(manifest, ours, repeat))
                runs.setdefault(PEERS[peer], []).append(run_peer(manifest, peer, repeat, python))
        for contender, figures in runs.items():
            accuracy = median_and_range([100 * run["balanced_accuracy"] for run in figures])
            seconds = median_and_range([run["seconds"] for run in figures], digits=0)
            memory = median_and_range([run["peak_gb"] for run in figures])
            rows.append((data_set, contender, accuracy, seconds, memory))
    return table(rows)
