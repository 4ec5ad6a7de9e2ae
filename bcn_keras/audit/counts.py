"""The pictures of each class, as a table and a plot."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bcn_keras.data.dataset import Dataset
from bcn_keras.reports import drawing
from bcn_keras.spreadsheets import writing_rows

SPLITS = ("train", "val", "test")
HEADER = ("label", *SPLITS)
MAX_NAMED = 100  # More names would not be legible.


def write_counts(path: Path, dataset: Dataset) -> None:
    """Writes the CSV file, largest class first, and a PNG beside it."""
    order = np.argsort(-dataset.counts(), kind="stable")
    names = [dataset.class_names[i] for i in order]
    counts = np.array([np.bincount(dataset.split(s).labels, minlength=len(order)) for s in SPLITS])
    with writing_rows(path, HEADER) as write:
        for row in zip(names, *counts[:, order], strict=True):
            write(row)
    drawing.save(_plot(names, counts[:, order]), path.with_suffix(".png"))


def _plot(names: list[str], counts: np.ndarray) -> Figure:
    figure = Figure(figsize=(12, 5), layout="constrained")
    axes, edges = figure.subplots(), np.arange(len(names) + 1) + 0.5
    for split, sizes in zip(SPLITS, counts, strict=True):
        if sizes.any():
            axes.stairs(sizes, edges, fill=split == "train", label=split)
    if len(names) <= MAX_NAMED:
        labels = [drawing.literal(name[:30]) for name in names]
        axes.set_xticks(edges[:-1] + 0.5, labels, rotation=90, fontsize=7)
    axes.set(xlabel="Classes, largest first", ylabel="Pictures", xlim=edges[[0, -1]])
    if counts.max() > 50 * max(np.median(counts[0]), 1):
        axes.set_yscale("log")
    axes.legend()
    return figure
