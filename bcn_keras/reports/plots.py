"""The report's plots."""

import itertools
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from bcn_keras.inference.trade_off import precision_curve
from bcn_keras.reports.drawing import literal
from bcn_keras.reports.scores import calibration_bins

BLUE, ORANGE, GREY = "#2563a8", "#d9730d", "#8a8f98"
BANDS = 8
MAX_BARS, MAX_PANELS = 40, 12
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
    if unsure_below <= 1:
        axes.axvline(unsure_below, color=ORANGE, linestyle="--", linewidth=1, label="unsure below")
    axes.scatter(
        stated, true, s=10 + 300 * sizes / sizes.max(), color=BLUE, alpha=0.7, linewidths=0
    )
    _percent(axes.xaxis)
    _percent(axes.yaxis)
    axes.legend(frameon=False, loc="upper left")
    return figure


def precision_by_coverage(
    scores: np.ndarray, right: np.ndarray, novel: np.ndarray, metrics: dict[str, Any]
) -> Figure:
    """No threshold makes a novel picture sure, so those come last."""
    figure, axes = _plot("Pictures answered, the surest first", "Answers that are right")
    weights, units = np.full(len(scores), 1 / len(scores)), np.arange(len(scores))
    _, coverage, precision, _ = precision_curve(scores - novel, right, weights, units)
    shown = np.unique(np.linspace(0, len(coverage) - 1, MAX_VECTOR_DOTS).astype(int))
    axes.plot(coverage[shown], precision[shown], color=BLUE)
    if sure := metrics["sure_coverage"]:
        axes.plot(sure, metrics["sure_precision"], "o", color=ORANGE, label="the sure answers")
        axes.legend(frameon=False, loc="lower left")
    _percent(axes.xaxis)
    _percent(axes.yaxis)
    floor = min(precision[-1] - 0.05, (metrics["sure_precision"] or 1) - 0.05, 0.85)
    axes.set_ylim(floor, 1 + (1 - floor) / 20)
    return figure


def counts(rows: list[dict[str, Any]], by: list[str], noun: str) -> Figure:
    """Of `count`'s rows: a bar for each class, or a panel for each with a bar for each part."""
    by_label = defaultdict(list)
    for row in rows:
        by_label[row["label"]].append(row)
    ranked = sorted(by_label, key=lambda label: -sum(row["count"] for row in by_label[label]))
    shown = ranked[: MAX_PANELS if by else MAX_BARS]
    panels = {x: by_label[x] for x in shown} if by else {"": [by_label[x][0] for x in shown]}
    bars, columns = len(next(iter(panels.values()))), min(len(panels), 4)
    lines = -(-len(panels) // columns)
    size = 4 + 3 * columns, 1 + lines * (0.7 + 0.22 * min(bars, MAX_BARS))
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(lines, columns, sharey=True, squeeze=False).ravel()
    for axes, (title, own) in zip(grid, panels.items(), strict=False):
        _bars(axes, own, [", ".join(row[name] for name in by or ["label"]) for row in own])
        axes.set_title(_short(title), fontsize="medium")
    for unused in grid[len(panels) :]:
        unused.set_visible(False)
    cut = f", in the {len(shown)} commonest of {len(ranked)} classes" * (len(shown) < len(ranked))
    kind = "The plain tally of" if rows[0]["low"] is None else "Corrected counts of"
    figure.suptitle(f"{kind} {noun}{cut}")
    if rows[0]["low"] is not None:
        figure.legend(*grid[0].get_legend_handles_labels(), loc="outside lower center", ncols=2)
    return figure


def _bars(axes: Axes, rows: list[dict[str, Any]], names: list[str]) -> None:
    places, step = np.arange(len(rows)), -(-len(rows) // MAX_BARS)
    predicted, count, low, high = (
        [x[k] for x in rows] for k in ("predicted", "count", "low", "high")
    )
    axes.barh(places, count, color=BLUE, alpha=0.6)
    if low[0] is not None:
        axes.hlines(places, low, high, color="black", label="90% interval")
        axes.plot(predicted, places, "|", color=ORANGE, markeredgewidth=2, label="the plain tally")
    axes.set_yticks(places[::step], map(_short, names[::step]))
    axes.set(xlim=(0, max(axes.get_xlim()[1], 1)), ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.spines[["top", "right"]].set_visible(False)


def _short(text: str) -> str:
    return literal(text if len(text) <= 36 else f"{text[:17]}…{text[-18:]}")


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
