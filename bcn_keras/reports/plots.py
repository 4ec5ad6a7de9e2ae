"""The report's plots."""

import itertools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from bcn_keras.inference.calibration import precision_curve
from bcn_keras.reports.scores import calibration_bins

BLUE, ORANGE, GREY = "#2563a8", "#d9730d", "#8a8f98"
BANDS = 8
MAX_VECTOR_DOTS = 500  # More are drawn as a bitmap, which keeps the page small.


def recall_by_size(counts: np.ndarray, recalls: np.ndarray) -> Figure:
    figure, axes = _by_size(counts, recalls, "Found (recall)")
    _percent(axes.yaxis)
    return figure


def norms_by_size(counts: np.ndarray, norms: np.ndarray) -> Figure:
    figure, axes = _by_size(counts, norms, "Norm of the class's weights")
    axes.set_ylim(0, 1.1 * norms.max() or 1)
    return figure


def reliability(scores: np.ndarray, right: np.ndarray, unsure_below: float) -> Figure:
    figure, axes = _plot("The model's score", "Answers that are right")
    _, bins, sizes = np.unique(calibration_bins(scores), return_inverse=True, return_counts=True)
    stated, true = (np.bincount(bins, values) / sizes for values in (scores, right))
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=1, label="perfect")
    axes.axvline(unsure_below, color=ORANGE, linestyle="--", linewidth=1, label="unsure below")
    axes.scatter(
        stated, true, s=10 + 300 * sizes / sizes.max(), color=BLUE, alpha=0.7, linewidths=0
    )
    _percent(axes.xaxis)
    _percent(axes.yaxis)
    axes.legend(frameon=False, loc="upper left")
    return figure


def precision_by_coverage(scores: np.ndarray, right: np.ndarray, metrics: dict[str, Any]) -> Figure:
    figure, axes = _plot("Pictures answered, the surest first", "Answers that are right")
    lowest, precision = precision_curve(scores, right)
    coverage = 1 - np.searchsorted(np.sort(scores), lowest) / len(scores)
    shown = np.unique(np.linspace(0, len(lowest) - 1, MAX_VECTOR_DOTS).astype(int))
    axes.plot(coverage[shown], precision[shown], color=BLUE)
    if sure := metrics["sure_coverage"]:
        axes.plot(sure, metrics["sure_precision"], "o", color=ORANGE, label="the sure answers")
        axes.legend(frameon=False, loc="lower left")
    _percent(axes.xaxis)
    _percent(axes.yaxis)
    floor = min(precision[0] - 0.05, 0.85)
    axes.set_ylim(floor, 1 + (1 - floor) / 20)
    return figure


def learning_curves(history: list[dict[str, Any]]) -> list[Figure]:
    first, loss = _plot("Epoch", "Training loss")
    second, accuracy = _plot("Epoch", "Accuracy")
    curves = (
        (loss, "loss", BLUE, "training"),
        (accuracy, "accuracy", BLUE, "training"),
        (accuracy, "val_balanced_accuracy", ORANGE, "held out, balanced"),
    )
    for axes, name, colour, label in curves:
        points = [(i, e) for i, e in enumerate(history, start=1) if name in e]
        # Each stage has a line of its own, since its loss and batches may be of another kind.
        for _, stage in itertools.groupby(points, lambda point: point[1]["stage"]):
            epochs, values = zip(*((i, epoch[name]) for i, epoch in stage), strict=True)
            axes.plot(epochs, values, ".-", color=colour, label=label)
            label = "_"
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    _percent(accuracy.yaxis)
    accuracy.legend(frameon=False)
    return [first, second]


def _plot(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5, 3.3), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return figure, axes


def _percent(axis: Any) -> None:
    axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axis.axes.set(**{f"{axis.axis_name}lim": (-0.04, 1.06)})


def _by_size(counts: np.ndarray, values: np.ndarray, label: str) -> tuple[Figure, Axes]:
    """A dot for each class, and a line through the means of classes of like size."""
    figure, axes = _plot("Training pictures of the class", label)
    counts, is_crowded = np.maximum(counts, 1), len(counts) > MAX_VECTOR_DOTS
    size, alpha = (5, 0.15) if is_crowded else (24, 0.55)
    axes.scatter(counts, values, size, BLUE, alpha=alpha, linewidths=0, rasterized=is_crowded)
    edges = np.quantile(counts, np.linspace(0, 1, BANDS + 1)[1:-1])
    _, bands, sizes = np.unique(np.digitize(counts, edges), return_inverse=True, return_counts=True)
    centres = np.exp(np.bincount(bands, np.log(counts)) / sizes)
    axes.plot(centres, np.bincount(bands, values) / sizes, color=ORANGE, linewidth=2)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(
        LogLocator(subs=(1, 2, 5) if np.ptp(np.log10(counts)) < 2 else [1])
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    return figure, axes
