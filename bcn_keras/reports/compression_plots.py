"""The low-rank bilinear poster's plots."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from bcn_keras.reports import drawing

SPECTRUM_CLASSES = 200  # More would not move the mean or the spread.


class Point(NamedTuple):
    """One head. The full bilinear one has no rank, dimension or PSNR."""

    head_bytes: int
    top1: float
    balanced_accuracy: float
    rank: int | None = None
    reduced_dim: int | None = None
    psnr: float | None = None


def draw_compression(
    path: Path, classifiers: np.ndarray, full: Point, points: Sequence[Point]
) -> None:
    figure = Figure(figsize=(10, 7), layout="constrained")
    spectrum, accuracy, fidelity, size = figure.subplots(2, 2).flat

    values = np.array(
        [np.linalg.eigvalsh((w + w.T) / 2)[::-1] for w in classifiers[:SPECTRUM_CLASSES]]
    )
    mean = values.mean(axis=0)
    spread = values.std(axis=0)
    places = np.arange(values.shape[1])
    spectrum.plot(places, mean)
    spectrum.fill_between(places, mean - spread, mean + spread, alpha=0.3)
    spectrum.set(xlabel="Eigenvalue index", ylabel="Eigenvalue, mean ± SD")

    panels: dict[str, Callable[[Point], float | None]] = {
        "Balanced accuracy (%)": lambda point: 100 * point.balanced_accuracy,
        "PSNR (dB)": lambda point: point.psnr,
        "Head size (MB)": lambda point: point.head_bytes / 2**20,
    }
    for axes, (title, measure) in zip((accuracy, fidelity, size), panels.items(), strict=True):
        for rank in sorted({point.rank or 0 for point in points}):
            line = sorted((p.reduced_dim, measure(p)) for p in points if p.rank == rank)
            axes.plot(*zip(*line, strict=True), marker="o", label=f"r = {rank}")
        if (reference := measure(full)) is not None:
            axes.axhline(reference, color="grey", linestyle="--", label="full bilinear")
        axes.set(xlabel="Reduced dimension m", ylabel=title)
    size.set_yscale("log")
    accuracy.legend()
    drawing.save(figure, path)
