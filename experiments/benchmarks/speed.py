"""The speed tables: ours and the peer in alternation, then the layers."""

import statistics
import sys
from pathlib import Path

import numpy as np
from PIL import Image

from bcn_keras.console import table
from experiments.benchmarks.measurements import KEEP_HEAP, measure, median_and_range
from experiments.benchmarks.timing import BATCH

CAMERA = (4032, 3024)


def make_photos(data: Path, folder: Path) -> Path:
    """A batch of real photos, and the same at a phone's size with a sensor's noise."""
    rng = np.random.default_rng(0)
    for size in ("small", "large"):
        (folder / size).mkdir(parents=True, exist_ok=True)
    for number, path in enumerate(sorted(data.glob("grocery/train/**/*_001.jpg"))[:BATCH]):
        (folder / "small" / f"{number}.jpg").write_bytes(path.read_bytes())
        if not (large := folder / "large" / f"{number}.jpg").exists():
            pixels = np.asarray(Image.open(path).resize(CAMERA), np.int16)
            noisy = pixels + rng.integers(-6, 7, (*CAMERA[::-1], 1), np.int16)
            Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(large, quality=90)
    return folder


def against_peers(data: Path, output: Path, peer_python: str, repeats: int) -> str:
    photos, sides = (
        make_photos(data, output / "photos"),
        {"ours": sys.executable, "peers": peer_python},
    )
    runs: dict[str, list[dict[str, float]]] = {side: [] for side in sides}
    for repeat in range(repeats):
        for side, python in sides.items():
            command = [python, "-m", f"experiments.benchmarks.{side}", "speeds", photos]
            heap = KEEP_HEAP if side == "peers" else {}
            runs[side].append(measure(output / f"speed-{side}-{repeat}.json", command, **heap))
    rows = [("Work", "bcn_keras (pictures/s)", "PyTorch (pictures/s)", "Ratio")]
    for work in sorted(name for name in runs["ours"][0] if "," in name):
        ours, theirs = ([run[work] for run in runs[side]] for side in sides)
        ratio = statistics.median(ours) / statistics.median(theirs)
        rows.append((work, median_and_range(ours), median_and_range(theirs), f"{ratio:.2f}"))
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
