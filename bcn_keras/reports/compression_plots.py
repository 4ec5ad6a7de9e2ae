"""The plots of `compress`, which follow those of the low-rank bilinear poster."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bcn_keras.reports import drawing

MAX_SPECTRUM_CLASSES = 200  # More would not move the mean or the spread.


class HeadFigures(NamedTuple):
    """The size and accuracy of one head. The full bilinear one has no rank, dimension or PSNR."""

    head_bytes: int
    top1: float
    balanced_accuracy: float
    rank: int | None = None
    reduced_dim: int | None = None
    psnr: float | None = None


def draw_compression(
    path: Path, classifiers: np.ndarray, full: HeadFigures, points: Sequence[HeadFigures]
) -> None:
    """Saves a figure of the eigenvalue spectrum, and of each head's accuracy, PSNR and size.

    Args:
        path: The PNG file to write.
        classifiers: The full bilinear head's matrix for each class.
        full: That head's figures.
        points: The figures of the low-rank heads.
    """
    figure = Figure(figsize=(10, 7), layout="constrained")
    spectrum_axes, accuracy_axes, psnr_axes, size_axes = figure.subplots(2, 2).flat
    _plot_spectrum(spectrum_axes, classifiers[:MAX_SPECTRUM_CLASSES])

    def plot(axes: Axes, title: str, measure: Callable[[HeadFigures], float | None]) -> None:
        """Plots a measure against the reduced dimension, with a line for each rank."""
        for rank in sorted({point.rank or 0 for point in points}):
            of_rank = [point for point in points if point.rank == rank]
            line = sorted((point.reduced_dim, measure(point)) for point in of_rank)
            dimensions, values = zip(*line, strict=True)
            axes.plot(dimensions, values, marker="o", label=f"r = {rank}")
        reference = measure(full)
        if reference is not None:
            axes.axhline(reference, color="grey", linestyle="--", label="full bilinear")
        axes.set(xlabel="Reduced dimension m", ylabel=title)

    plot(accuracy_axes, "Balanced accuracy (%)", lambda point: 100 * point.balanced_accuracy)
    plot(psnr_axes, "PSNR (dB)", lambda point: point.psnr)
    plot(size_axes, "Head size (MB)", lambda point: point.head_bytes / 2**20)
    size_axes.set_yscale("log")
    accuracy_axes.legend()
    drawing.save(figure, path)


def _plot_spectrum(axes: Axes, classifiers: np.ndarray) -> None:
    """Plots the mean and spread over the classes of their matrices' sorted eigenvalues."""
    eigenvalues = np.array(
        [np.linalg.eigvalsh((matrix + matrix.T) / 2)[::-1] for matrix in classifiers]
    )
    mean = eigenvalues.mean(axis=0)
    spread = eigenvalues.std(axis=0)
    indices = np.arange(eigenvalues.shape[1])
    axes.plot(indices, mean)
    axes.fill_between(indices, mean - spread, mean + spread, alpha=0.3)
    axes.set(xlabel="Eigenvalue index", ylabel="Eigenvalue, mean ± SD")
