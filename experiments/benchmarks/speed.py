"""The speed tables: this package against its peers in PyTorch, and the papers' layers."""

import itertools
import re
import statistics
import sys
from pathlib import Path

from bcn_keras.common.console import table
from experiments.benchmarks.measurements import KEEP_HEAP, measure, median_and_range, without_costs

WORKLOADS = ("features", "training")

Speeds = dict[str, list[float]]  # The pictures a second in each repeat, by the name of the work.


def compare_with_peers(output: Path, peer_python: str, repeats: int) -> str:
    """Returns the table of both sides' speeds. A side's cell is empty for work that it lacks."""
    ours, peers = _measure_sides(output, peer_python, repeats)
    rows = [("Work", "bcn_keras (pictures/s)", "PyTorch (pictures/s)", "Ratio to its float32")]
    for work in sorted({*ours, *peers}):
        our_cell = peer_cell = ratio = ""
        if work in ours:
            our_cell = median_and_range(ours[work])
            baseline = peers[re.sub("int8|bfloat16", "float32", work)]
            ratio = f"{statistics.median(ours[work]) / statistics.median(baseline):.2f}"
        if work in peers:
            peer_cell = median_and_range(peers[work])
        rows.append((work, our_cell, peer_cell, ratio))
    return table(rows)


def _measure_sides(output: Path, peer_python: str, repeats: int) -> tuple[Speeds, Speeds]:
    """Runs each workload on the two sides in alternation, and returns our speeds and the peers'."""
    sides = {"ours": (sys.executable, {}), "peers": (peer_python, KEEP_HEAP)}
    speeds: dict[str, Speeds] = {side: {} for side in sides}
    for workload, repeat, side in itertools.product(WORKLOADS, range(repeats), sides):
        python, environment = sides[side]
        command = [python, "-m", f"experiments.benchmarks.{side}", workload]
        figures = measure(output / f"{workload}-{side}-{repeat}.json", command, **environment)
        for work, speed in without_costs(figures).items():
            speeds[side].setdefault(work, []).append(speed)
    return speeds["ours"], speeds["peers"]


def compare_layers(output: Path, repeats: int) -> str:
    """Returns the table of the layers' milliseconds."""
    command = [sys.executable, "-m", "experiments.benchmarks.layers", "milliseconds"]
    runs = [
        measure(output / f"layers-{repeat}.json", command, TF_ENABLE_ONEDNN_OPTS=1)
        for repeat in range(repeats)
    ]
    rows = [("Layer", "Milliseconds")]
    for layer in without_costs(runs[0]):
        rows.append((layer, median_and_range([run[layer] for run in runs])))
    return table(rows)
