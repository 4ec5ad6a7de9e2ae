"""The speed tables: ours and the peer in alternation, then the layers."""

import itertools
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from bcn_keras.common.console import table
from experiments.benchmarks.measurements import KEEP_HEAP, measure, median_and_range
from experiments.benchmarks.timing import BATCH

CAMERA = (4032, 3024)
WORKLOADS = ("features", "training", "pipeline")


def make_photos(data: Path, folder: Path) -> Path:
    """A batch of real photos at a phone's size, with a sensor's noise."""
    rng = np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    for number, path in enumerate(sorted(data.glob("grocery/train/**/*_001.jpg"))[:BATCH]):
        if not (large := folder / f"{number}.jpg").exists():
            pixels = np.asarray(Image.open(path).resize(CAMERA), np.int16)
            noisy = pixels + rng.integers(-6, 7, (*CAMERA[::-1], 1), np.int16)
            Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(large, quality=90)
    return folder


def against_peers(data: Path, output: Path, peer_python: str, repeats: int) -> str:
    photos = make_photos(data, output / "photos")
    sides = {"ours": (sys.executable, {}), "peers": (peer_python, KEEP_HEAP)}
    speeds: dict[str, dict[str, list[float]]] = {side: defaultdict(list) for side in sides}
    for workload, repeat, side in itertools.product(WORKLOADS, range(repeats), sides):
        python, heap = sides[side]
        command = [python, "-m", f"experiments.benchmarks.{side}", workload, photos]
        for work, speed in measure(
            output / f"{workload}-{side}-{repeat}.json", command, **heap
        ).items():
            speeds[side][work].append(speed)
    ours, peers = speeds.values()
    rows: list[tuple[str, ...]] = [
        ("Work", "bcn_keras (pictures/s)", "PyTorch (pictures/s)", "Ratio to its float32")
    ]
    for work in sorted(name for name in {*ours, *peers} if "," in name):
        base = peers[re.sub("int8|bfloat16", "float32", work)]
        ratio = (
            f"{statistics.median(ours[work]) / statistics.median(base):.2f}" if ours[work] else ""
        )
        rows.append(
            (work, *(median_and_range(x[work]) if x[work] else "" for x in (ours, peers)), ratio)
        )
    return table(rows)


def layers(output: Path, repeats: int) -> str:
    command = [sys.executable, "-m", "experiments.benchmarks.layers", "milliseconds"]
    runs = [
        measure(output / f"layers-{repeat}.json", command, TF_ENABLE_ONEDNN_OPTS=1)
        for repeat in range(repeats)
    ]
    rows = [
        (work, median_and_range([run[work] for run in runs])) for work in runs[0] if " " in work
    ]
    return table([("Layer", "Milliseconds"), *rows])
