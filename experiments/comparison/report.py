"""A comparison's table and plots: the mean over seeds, and the standard deviation."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from bcn_keras.console import log, table
from bcn_keras.files import write_text
from bcn_keras.reports.drawing import literal

Results = dict[str, list[dict[str, Any]]]

COLUMNS = {
    "balanced_accuracy": "Balanced",
    "top1": "Top-1",
    "frequent": "Frequent",
    "common": "Common",
    "rare": "Rare",
}
LINES = ("-", "--", ":")


def write_report(folder: Path, results: Results) -> None:
    text = _table(results)
    write_text(folder / "table.md", text + "\n")
    _accuracy_plot(results).savefig(folder / "accuracy.png", dpi=100)
    _norms_plot(results).savefig(folder / "norms.png", dpi=100)
    log.info("%s\nWrote %s.", text, folder)


def _mean_and_spread(runs: list[dict[str, Any]], name: str) -> tuple[float, float]:
    values = [100 * run[name] for run in runs]
    return float(np.mean(values)), float(np.std(values, ddof=1)) if values[1:] else 0.0


def _cell(runs: list[dict[str, Any]], name: str) -> str:
    mean, spread = _mean_and_spread(runs, name)
    return f"{mean:.1f} ± {spread:.1f}" if runs[1:] else f"{mean:.1f}"


def _table(results: Results) -> str:
    every = [run for runs in results.values() for run in runs]
    shown = [name for name in COLUMNS if all(run[name] is not None for run in every)]
    rows = [
        [
            variant,
            *(_cell(runs, name) for name in shown),
            f"{runs[0]['head_bytes'] / 2**20:.2f}",
            f"{np.median([run['seconds'] for run in runs]):.0f}",
        ]
        for variant, runs in results.items()
    ]
    return table([["Variant", *map(COLUMNS.get, shown), "Head (MB)", "Seconds"], *rows])


def _accuracy_plot(results: Results) -> Figure:
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(results)), layout="constrained")
    means, spreads = zip(
        *(_mean_and_spread(r, "balanced_accuracy") for r in results.values()), strict=True
    )
    axes = figure.subplots()
    axes.errorbar(means, list(map(literal, results)), xerr=spreads, fmt="o", capsize=3)
    axes.set_xlabel("Balanced accuracy (%)")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    return figure


def _norms_plot(results: Results) -> Figure:
    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    for number, (variant, runs) in enumerate(results.items()):
        norms = np.mean([run["class_norms"] for run in runs], axis=0)
        # Neighbouring ranks are averaged, since single classes differ more than methods do.
        bands = np.array_split(np.arange(len(norms)), min(len(norms), 10))
        curve = [(band.mean() + 1, norms[band].mean() / norms.mean()) for band in bands]
        axes.plot(*zip(*curve, strict=True), LINES[number // 10 % 3], label=literal(variant))
    axes.set(xlabel="Class rank, largest first", ylabel="Classifier weight norm / its mean")
    figure.legend(loc="outside right upper", fontsize="small")
    return figure
