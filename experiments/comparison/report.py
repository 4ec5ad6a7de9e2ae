"""A comparison's table and plots: the mean over seeds, and the standard deviation."""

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
LINES = ("-", "--", ":")
PANELS_IN_A_ROW = 4


class Outcome(NamedTuple):
    """A variant's flags as it was trained, what was tuned among them, and each seed's result."""

    flags: Flags
    schedules: list[Schedule]
    results: list[Result]

    def of(self, name: str) -> np.ndarray:
        return np.array([result[name] for result in self.results])


Outcomes = dict[str, Outcome]


def write_report(folder: Path, outcomes: Outcomes) -> None:
    text = _table(outcomes)
    write_text(folder / "table.md", text + "\n")
    _accuracy_plot(outcomes).savefig(folder / "accuracy.png", dpi=100)
    _norms_plot(outcomes).savefig(folder / "norms.png", dpi=100)
    _entropy_plot(outcomes).savefig(folder / "entropy.png", dpi=100)
    log.info("%s\nWrote %s.", text, folder)


def percent(shares: np.ndarray) -> str:
    """Their mean, and their deviation if there are several."""
    spread = f" ± {100 * shares.std(ddof=1):.1f}" if len(shares) > 1 else ""
    return f"{100 * shares.mean():.1f}{spread}"


def _table(outcomes: Outcomes) -> str:
    rows = [{"Variant": variant} | _cells(outcome) for variant, outcome in outcomes.items()]
    headings = [heading for heading in rows[0] if all(heading in row for row in rows)]
    return table([headings, *([row[heading] for heading in headings] for row in rows)])


def _cells(outcome: Outcome) -> dict[str, str]:
    scored = [name for name in COLUMNS if None not in outcome.of(name)]
    cells = {COLUMNS[name]: percent(outcome.of(name)) for name in scored}
    entropies = outcome.of("class_entropies").mean(axis=0)
    cells["Entropy"] = f"{entropies.mean():.2f} ± {entropies.std():.2f}"
    if outcome.schedules:
        last = outcome.schedules[-1]
        cells["Rate"] = f"{last.rate:g}"
        cells["Epochs"] = f"{last.epochs}{'' if last.has_converged else ', still gaining'}"
    cells["Head (MB)"] = f"{outcome.of('head_bytes')[0] / 2**20:.2f}"
    return cells | {"Seconds": f"{np.median(outcome.of('seconds')):.0f}"}


def _accuracy_plot(outcomes: Outcomes) -> Figure:
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(outcomes)), layout="constrained")
    accuracies = 100 * np.array([each.of("balanced_accuracy") for each in outcomes.values()])
    spreads = accuracies.std(axis=1, ddof=1) if accuracies.shape[1] > 1 else None
    axes = figure.subplots()
    names = list(map(escape_maths, outcomes))
    axes.errorbar(accuracies.mean(axis=1), names, xerr=spreads, fmt="o", capsize=3)
    axes.set_xlabel("Balanced accuracy (%)")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    return figure


def _norms_plot(outcomes: Outcomes) -> Figure:
    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    for number, (variant, outcome) in enumerate(outcomes.items()):
        norms = outcome.of("class_norms").mean(axis=0)
        # Neighbouring ranks are averaged, since single classes differ more than methods do.
        bands = np.array_split(np.arange(len(norms)), min(len(norms), 10))
        curve = [(band.mean() + 1, norms[band].mean() / norms.mean()) for band in bands]
        axes.plot(*zip(*curve, strict=True), LINES[number // 10 % 3], label=escape_maths(variant))
    axes.set(xlabel="Class rank, largest first", ylabel="Classifier weight norm / its mean")
    figure.legend(loc="outside right upper", fontsize="small")
    return figure


def _entropy_plot(outcomes: Outcomes) -> Figure:
    """The BCN paper's figure 9a: a point for each class, from its test pictures."""
    columns = min(len(outcomes), PANELS_IN_A_ROW)
    rows = -(-len(outcomes) // columns)
    figure = Figure(figsize=(1 + 2.3 * columns, 0.6 + 2.3 * rows), layout="constrained")
    panels = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, (variant, outcome) in zip(panels, outcomes.items(), strict=False):
        entropies = outcome.of("class_entropies").mean(axis=0)
        axes.scatter(entropies, 100 * outcome.of("class_accuracies").mean(axis=0), s=14)
        axes.set_title(escape_maths(variant), fontsize="medium")
        axes.grid(alpha=0.3)
    for unused in panels[len(outcomes) :]:
        unused.set_visible(False)
    figure.supxlabel("Mean entropy of the class's answers, not calibrated (nats)", size="medium")
    figure.supylabel("The class's accuracy (%)", size="medium")
    return figure
