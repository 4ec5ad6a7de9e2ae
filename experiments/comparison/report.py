"""A comparison's table and plots: the mean over seeds, and the standard deviation."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from bcn_keras.common.console import log, table
from bcn_keras.common.files import write_text
from bcn_keras.common.options import Flags
from bcn_keras.reports.drawing import escape_maths
from experiments.comparison.runs import Result
from experiments.comparison.schedules import Schedule

COLUMNS = {
    "balanced_accuracy": "Balanced",
    "top1": "Top-1",
    "frequent": "Frequent",
    "common": "Common",
    "rare": "Rare",
}
LINE_STYLES = ("-", "--", ":")
NUM_COLOURS = 10  # In Matplotlib's cycle. The line style changes when the colours start again.
MAX_RANK_BANDS = 10
PANELS_IN_A_ROW = 4


class Outcome(NamedTuple):
    """A variant's flags as it was trained, what was tuned among them, and each seed's result."""

    flags: Flags
    schedules: list[Schedule]
    results: list[Result]

    def per_seed(self, name: str) -> np.ndarray:
        """Returns the named figure of the results, with a row for each seed."""
        return np.array([result[name] for result in self.results])


Outcomes = dict[str, Outcome]


def write_report(folder: Path, outcomes: Outcomes) -> None:
    """Writes the table and the three plots into a folder, and prints the table."""
    text = _table(outcomes)
    write_text(folder / "table.md", text + "\n")
    _accuracy_plot(outcomes).savefig(folder / "accuracy.png", dpi=100)
    _norms_plot(outcomes).savefig(folder / "norms.png", dpi=100)
    _entropy_plot(outcomes).savefig(folder / "entropy.png", dpi=100)
    log.info("%s\nWrote %s.", text, folder)


def format_percent(shares: np.ndarray) -> str:
    """Formats the shares' mean in percent, with their standard deviation if there are several."""
    spread = f" ± {100 * shares.std(ddof=1):.1f}" if len(shares) > 1 else ""
    return f"{100 * shares.mean():.1f}{spread}"


def _table(outcomes: Outcomes) -> str:
    """Returns a table with a row for each variant, and the columns that all of them have."""
    rows = [{"Variant": variant} | _cells(outcome) for variant, outcome in outcomes.items()]
    headings = [heading for heading in rows[0] if all(heading in row for row in rows)]
    body = [[row[heading] for heading in headings] for row in rows]
    return table([headings, *body])


def _cells(outcome: Outcome) -> dict[str, str]:
    """Returns a variant's cells by their headings. An accuracy that any seed lacks is left out."""
    cells = {}
    for name, heading in COLUMNS.items():
        accuracies = outcome.per_seed(name)
        if None not in accuracies:
            cells[heading] = format_percent(accuracies)
    entropies = outcome.per_seed("class_entropies").mean(axis=0)
    cells["Entropy"] = f"{entropies.mean():.2f} ± {entropies.std():.2f}"
    if outcome.schedules:
        last = outcome.schedules[-1]
        cells["Rate"] = f"{last.rate:g}"
        cells["Epochs"] = (
            f"{last.epochs}" if last.has_converged else f"{last.epochs}, still gaining"
        )
    cells["Head (MB)"] = f"{outcome.per_seed('head_bytes')[0] / 2**20:.2f}"
    cells["Seconds"] = f"{np.median(outcome.per_seed('seconds')):.0f}"
    return cells


def _accuracy_plot(outcomes: Outcomes) -> Figure:
    """Plots each variant's balanced accuracy, with its standard deviation over the seeds."""
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(outcomes)), layout="constrained")
    shares = [outcome.per_seed("balanced_accuracy") for outcome in outcomes.values()]
    accuracies = 100 * np.array(shares)
    spreads = accuracies.std(axis=1, ddof=1) if accuracies.shape[1] > 1 else None
    axes = figure.subplots()
    names = list(map(escape_maths, outcomes))
    axes.errorbar(accuracies.mean(axis=1), names, xerr=spreads, fmt="o", capsize=3)
    axes.set_xlabel("Balanced accuracy (%)")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    return figure


def _norms_plot(outcomes: Outcomes) -> Figure:
    """Plots the norms of each variant's classifier weights, from the largest class down."""
    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    for number, (variant, outcome) in enumerate(outcomes.items()):
        norms = outcome.per_seed("class_norms").mean(axis=0)
        # Neighbouring ranks are averaged, since single classes differ more than methods do.
        bands = np.array_split(np.arange(len(norms)), min(len(norms), MAX_RANK_BANDS))
        ranks = [band.mean() + 1 for band in bands]
        relative_norms = [norms[band].mean() / norms.mean() for band in bands]
        style = LINE_STYLES[number // NUM_COLOURS % len(LINE_STYLES)]
        axes.plot(ranks, relative_norms, style, label=escape_maths(variant))
    axes.set(xlabel="Class rank, largest first", ylabel="Classifier weight norm / its mean")
    figure.legend(loc="outside right upper", fontsize="small")
    return figure


def _entropy_plot(outcomes: Outcomes) -> Figure:
    """Plots each class's test accuracy against its answers' entropy, as BCN's figure 9a does."""
    columns = min(len(outcomes), PANELS_IN_A_ROW)
    rows = math.ceil(len(outcomes) / columns)
    figure = Figure(figsize=(1 + 2.3 * columns, 0.6 + 2.3 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, (variant, outcome) in zip(panels, outcomes.items(), strict=False):
        entropies = outcome.per_seed("class_entropies").mean(axis=0)
        axes.scatter(entropies, 100 * outcome.per_seed("class_accuracies").mean(axis=0), s=14)
        axes.set_title(escape_maths(variant), fontsize="medium")
        axes.grid(alpha=0.3)
    for unused in panels[len(outcomes) :]:
        unused.set_visible(False)
    figure.supxlabel("Mean entropy of the class's answers, not calibrated (nats)", size="medium")
    figure.supylabel("The class's accuracy (%)", size="medium")
    return figure
