"""What scoring writes: `metrics.json`, `predictions.csv` and `report.html`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from bcn_keras.common.files import printable, write_json, write_text
from bcn_keras.common.options import as_flags
from bcn_keras.common.spreadsheets import writing_rows
from bcn_keras.dataset.table import Dataset
from bcn_keras.images.boxes import box_text
from bcn_keras.inference.decision import Answers
from bcn_keras.reports import advice, drawing, plots
from bcn_keras.reports.columns import ranked_cells, ranked_columns
from bcn_keras.reports.comparison import CHANGES
from bcn_keras.reports.mistakes import Mistakes, confusion_matrix
from bcn_keras.reports.scores import UNTESTED, Scored, against, beside_headline, more_labels
from bcn_keras.runs.record import METRICS, PREDICTIONS
from bcn_keras.runs.stored_run import StoredRun

REPORT = "report.html"
RESULTS = (METRICS, PREDICTIONS, REPORT)

THUMBNAIL = 240


def write_results(folder: Path, run: StoredRun, scored: Scored) -> None:
    write_json(folder / METRICS, scored.metrics)
    write_predictions(folder / PREDICTIONS, scored)
    write_text(folder / REPORT, render(run, scored))
    if scored.comparison:
        scored.comparison.write_changes(folder / CHANGES)


def write_untested(run: StoredRun) -> None:
    """The same files, for a run that no picture has measured."""
    flags, none = np.zeros(0, bool), np.zeros((0, 1), int)
    answers = Answers(none, none, flags, flags, none[:, 0], none[:, 0])
    scored = Scored("none", Dataset.from_records([]), answers, run.record, run.decision)
    write_json(run.folder / METRICS, scored.metrics)
    write_predictions(run.folder / PREDICTIONS, scored)
    page = drawing.templates().get_template("untested.html")
    write_text(run.folder / REPORT, printable(page.render(text=UNTESTED, names=run.class_names)))


def write_predictions(path: Path, scored: Scored) -> None:
    pictures, names = scored.pictures, scored.record.class_names
    answers = scored.answers
    extras: dict[str, Sequence[object]] = {
        "unsure": answers.unsure.tolist(),
        "novel": answers.novel.tolist() if scored.decision.novelty else [None] * len(pictures),
    }
    if any(pictures.boxes):
        extras["box"] = list(map(box_text, pictures.boxes))
    header = ["path", "true_label", *ranked_columns(answers.classes.shape[1]), *extras]
    rows = zip(pictures.paths, pictures.labels, *answers[:2], *extras.values(), strict=True)
    with writing_rows(path, header) as write:
        for picture, label, classes, scores, *rest in rows:
            ranked = ranked_cells((names[i] for i in classes), scores)
            write([picture, pictures.class_names[label], *ranked, *rest])


def render(run: StoredRun, scored: Scored) -> str:
    record, metrics, examples = run.record, scored.metrics, Mistakes(run, scored)
    classes = [[name, *figures.values()] for name, figures in metrics["per_class"].items()]
    counts = np.array(record.class_counts)
    recalls = np.array([figures["recall"] for figures in metrics["per_class"].values()], float)
    present, known = ~np.isnan(recalls), scored.labels >= 0
    scores = scored.answers.scores[known, 0]

    environment = drawing.templates()
    environment.filters |= {
        "percent": "{:.1%}".format,
        "number": "{:,}".format,
        "flags": lambda flags: " ".join(as_flags(flags)),
        "url": _data_url,
    }
    page = environment.get_template("report.html").render(
        record=record,
        metrics=metrics,
        thresholds=record.group_thresholds,
        classes=classes,
        advice=advice.sentences(record, scored),
        matrix=confusion_matrix(scored, run.pictures),
        coverage_plot=plots.precision_by_coverage(
            scores, scored.right[known], scored.answers.novel[known], metrics
        ),
        beside=beside_headline(metrics),
        more_labels=more_labels(metrics),
        against=against(metrics),
        pairs=examples.pairs(),
        mistakes=examples.surest(),
        recall_plot=plots.recall_by_size(counts[present], recalls[present]),
        norms_plot=record.class_norms and plots.norms_by_size(counts, np.array(record.class_norms)),
        reliability_plot=plots.reliability(
            scores, scored.right[known], scored.decision.thresholds.unsure_below
        ),
        curves=plots.learning_curves(record.history) if record.history else [],
    )
    return printable(page)


def _data_url(shown: Figure | Image.Image) -> str:
    if isinstance(shown, Figure):
        return drawing.data_url("svg+xml", drawing.encoded(shown, "svg"))
    return drawing.jpeg_url(shown, THUMBNAIL)
