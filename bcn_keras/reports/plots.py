"""The plots of the report."""

import itertools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from bcn_keras.inference.trade_off import precision_curve
from bcn_keras.reports.scores import calibration_bins

BLUE = "#2563a8"
ORANGE = "#d9730d"
GREY = "#8a8f98"
CLASS_SIZE_BANDS = 8
MAX_VECTOR_DOTS = 500  # More are drawn as a bitmap, which keeps the page small.


def recall_by_size(class_counts: np.ndarray, recalls: np.ndarray) -> Figure:
    """Plots each class's recall against its number of training pictures."""
    figure, axes = _plot_by_class_size(class_counts, recalls, "Found (recall)")
    _format_as_percent(axes.yaxis)
    return figure


def norms_by_size(class_counts: np.ndarray, norms: np.ndarray) -> Figure:
    """Plots the norm of each class's weights against its number of training pictures."""
    figure, axes = _plot_by_class_size(class_counts, norms, "Norm of the class's weights")
    largest = norms.max()
    axes.set_ylim(0, 1.1 * largest if largest else 1)
    return figure


def reliability(scores: np.ndarray, right: np.ndarray, unsure_below: float) -> Figure:
    """Plots the reliability diagram: the accuracy in each bin of scores against its mean score."""
    figure, axes = _new_plot("The model's score", "Answers that are right")
    _, bins, sizes = np.unique(calibration_bins(scores), return_inverse=True, return_counts=True)
    mean_scores = np.bincount(bins, scores) / sizes
    accuracies = np.bincount(bins, right) / sizes
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=1, label="perfect")
    if unsure_below <= 1:
        axes.axvline(unsure_below, color=ORANGE, linestyle="--", linewidth=1, label="unsure below")
    dot_areas = 10 + 300 * sizes / sizes.max()
    axes.scatter(mean_scores, accuracies, s=dot_areas, color=BLUE, alpha=0.7, linewidths=0)
    _format_as_percent(axes.xaxis)
    _format_as_percent(axes.yaxis)
    axes.legend(frameon=False, loc="upper left")
    return figure


def precision_by_coverage(
    scores: np.ndarray, right: np.ndarray, novel: np.ndarray, metrics: dict[str, Any]
) -> Figure:
    """Plots precision against the share of pictures answered, with a dot for the sure answers."""
    figure, axes = _new_plot("Pictures answered, the surest first", "Answers that are right")
    # No threshold makes a novel picture sure, so those come last.
    ranking_scores = np.where(novel, scores - 1, scores)
    weights = np.full(len(scores), 1 / len(scores))
    curve = precision_curve(ranking_scores, right, weights, units=np.arange(len(scores)))
    shown = np.unique(np.linspace(0, len(curve.coverages) - 1, MAX_VECTOR_DOTS).astype(int))
    axes.plot(curve.coverages[shown], curve.precisions[shown], color=BLUE)

    sure_coverage, sure_precision = metrics["sure_coverage"], metrics["sure_precision"]
    if sure_coverage:
        axes.plot(sure_coverage, sure_precision, "o", color=ORANGE, label="the sure answers")
        axes.legend(frameon=False, loc="lower left")
    _format_as_percent(axes.xaxis)
    _format_as_percent(axes.yaxis)
    bottom = min(curve.precisions[-1] - 0.05, (sure_precision or 1) - 0.05, 0.85)
    axes.set_ylim(bottom, 1 + (1 - bottom) / 20)
    return figure


def learning_curves(history: list[dict[str, Any]]) -> list[Figure]:
    """Returns a plot of the loss and a plot of the accuracy, by epoch."""
    loss_figure, loss_axes = _new_plot("Epoch", "Training loss")
    _draw_learning_curve(loss_axes, history, "loss", BLUE, "training")

    accuracy_figure, axes = _new_plot("Epoch", "Accuracy")
    _draw_learning_curve(axes, history, "accuracy", BLUE, "training")
    _draw_learning_curve(axes, history, "val_balanced_accuracy", ORANGE, "held out, balanced")
    _draw_learning_curve(axes, history, "test_balanced_accuracy", ORANGE, "test, balanced")
    _format_as_percent(axes.yaxis)
    axes.legend(frameon=False)
    return [loss_figure, accuracy_figure]


def _draw_learning_curve(
    axes: Axes, history: list[dict[str, Any]], metric: str, colour: str, label: str
) -> None:
    """Draws one metric over the epochs that have it."""
    logs_by_epoch = {epoch: logs for epoch, logs in enumerate(history, start=1) if metric in logs}
    # Each stage has a line of its own, since its loss and batches may be of another kind.
    for _, stage in itertools.groupby(logs_by_epoch, lambda epoch: logs_by_epoch[epoch]["stage"]):
        epochs = list(stage)
        values = [logs_by_epoch[epoch][metric] for epoch in epochs]
        axes.plot(epochs, values, ".-", color=colour, label=label)
        label = "_"  # This keeps the later stages out of the legend.
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))


def _new_plot(x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Returns an empty plot in the report's style."""
    figure = Figure(figsize=(5, 3.3), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return figure, axes


def _format_as_percent(axis: Any) -> None:
    """Makes an axis of fractions run from 0% to 100%, with a small margin."""
    axis.set_major_formatter(PercentFormatter(1, decimals=0))
    axis.axes.set(**{f"{axis.axis_name}lim": (-0.04, 1.06)})


def _plot_by_class_size(
    class_counts: np.ndarray, values: np.ndarray, label: str
) -> tuple[Figure, Axes]:
    """Plots a dot for each class, and a line through the means of classes of like size."""
    figure, axes = _new_plot("Training pictures of the class", label)
    sizes = np.maximum(class_counts, 1)  # The axis is logarithmic.
    is_crowded = len(sizes) > MAX_VECTOR_DOTS
    dot_area, alpha = (5, 0.15) if is_crowded else (24, 0.55)
    axes.scatter(sizes, values, dot_area, BLUE, alpha=alpha, linewidths=0, rasterized=is_crowded)

    edges = np.quantile(sizes, np.linspace(0, 1, CLASS_SIZE_BANDS + 1)[1:-1])
    _, bands, classes_in_band = np.unique(
        np.digitize(sizes, edges), return_inverse=True, return_counts=True
    )
    centres = np.exp(np.bincount(bands, np.log(sizes)) / classes_in_band)
    axes.plot(centres, np.bincount(bands, values) / classes_in_band, color=ORANGE, linewidth=2)

    axes.set_xscale("log")
    decades = np.ptp(np.log10(sizes))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if decades < 2 else [1]))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    return figure, axes
