"""The files that scoring writes: `metrics.json`, `predictions.csv` and `report.html`."""

from collections.abc import Sequence
from pathlib import Path

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from bcn_keras.common.files import printable, write_json, write_text
from bcn_keras.common.options import as_flags
from bcn_keras.common.spreadsheets import writing_rows
from bcn_keras.dataset.table import Dataset
from bcn_keras.images.boxes import box_text
from bcn_keras.inference.decision import Answers
from bcn_keras.inference.trade_off import Offer, describe_offers
from bcn_keras.reports import advice, drawing, plots
from bcn_keras.reports.columns import ranked_cells, ranked_columns
from bcn_keras.reports.comparison import CHANGES
from bcn_keras.reports.mistakes import MistakeGallery, confusion_matrix
from bcn_keras.reports.recall_curves import recall_curves
from bcn_keras.reports.scores import Scored
from bcn_keras.reports.summary import (
    UNTESTED,
    describe_comparison,
    describe_min_recall,
    describe_sure_answers,
    headline_warnings,
    more_labels_advice,
)
from bcn_keras.runs.record import METRICS, PREDICTIONS, REPORT
from bcn_keras.runs.stored_run import StoredRun

RESULT_FILES = (METRICS, PREDICTIONS, REPORT)

MAX_PICTURE_SIDE = 240


def write_results(folder: Path, run: StoredRun, scored: Scored) -> None:
    """Writes the `RESULT_FILES` to `folder`, and `changes.csv` if two runs were compared."""
    write_json(folder / METRICS, scored.metrics)
    write_predictions(folder / PREDICTIONS, scored)
    write_text(folder / REPORT, render(run, scored))
    if scored.comparison:
        scored.comparison.write_changes(folder / CHANGES)


def write_untested(run: StoredRun) -> None:
    """Writes the `RESULT_FILES` of a run that no picture has measured."""
    no_answers = Answers(
        classes=np.zeros((0, 1), int),
        scores=np.zeros((0, 1)),
        unsure=np.zeros(0, bool),
        novel=np.zeros(0, bool),
        parent_levels=np.zeros(0, int),
        parent_scores=np.zeros(0),
    )
    scored = Scored("none", Dataset.from_records([]), no_answers, run.record, run.decision)
    write_json(run.folder / METRICS, scored.metrics)
    write_predictions(run.folder / PREDICTIONS, scored)
    page = drawing.templates().get_template("untested.html")
    write_text(run.folder / REPORT, printable(page.render(text=UNTESTED, names=run.class_names)))


def write_predictions(path: Path, scored: Scored) -> None:
    """Writes a CSV file with each scored picture's true label and ranked answers."""
    pictures, answers = scored.pictures, scored.answers
    names = scored.record.class_names
    last_columns: dict[str, Sequence[object]] = {
        "unsure": answers.unsure.tolist(),
        "novel": answers.novel.tolist() if scored.decision.novelty else [None] * len(pictures),
    }
    if any(pictures.boxes):
        last_columns["box"] = [box_text(box) for box in pictures.boxes]
    header = ["path", "true_label", *ranked_columns(answers.classes.shape[1]), *last_columns]
    with writing_rows(path, header) as write:
        for row, label in enumerate(pictures.labels):
            ranked_names = [names[answer] for answer in answers.classes[row]]
            ranked = ranked_cells(ranked_names, answers.scores[row])
            last_cells = [column[row] for column in last_columns.values()]
            write([pictures.paths[row], pictures.class_names[label], *ranked, *last_cells])


def render(run: StoredRun, scored: Scored) -> str:
    """Returns the report, as one HTML page that holds all its plots and pictures."""
    record, metrics = run.record, scored.metrics
    gallery = MistakeGallery(run, scored)
    class_rows = [[name, *figures.values()] for name, figures in metrics["per_class"].items()]

    class_counts = np.array(record.class_counts)
    recalls = np.array([figures["recall"] for figures in metrics["per_class"].values()], float)
    has_recall = ~np.isnan(recalls)
    norms_plot = None
    if record.class_norms:
        norms_plot = plots.norms_by_size(class_counts, np.array(record.class_norms))

    is_known = scored.labels >= 0
    scores = scored.answers.scores[is_known, 0]
    right = scored.right[is_known]
    novel = scored.answers.novel[is_known]

    page = _report_template().render(
        record=record,
        metrics=metrics,
        thresholds=record.group_thresholds,
        classes=class_rows,
        advice=advice.paragraphs(record, scored),
        matrix=confusion_matrix(scored, run.pictures),
        coverage_plot=plots.precision_by_coverage(scores, right, novel, metrics),
        headline_warnings=headline_warnings(metrics),
        sure_answers=describe_sure_answers(metrics) + more_labels_advice(metrics),
        offers=describe_offers([Offer(**offer) for offer in metrics["provable"]]),
        recall_limits=describe_min_recall(metrics),
        recall_curves=recall_curves(scored.decision),
        against=describe_comparison(metrics),
        pairs=gallery.confused_pairs(),
        mistakes=gallery.surest_mistakes(),
        recall_plot=plots.recall_by_size(class_counts[has_recall], recalls[has_recall]),
        norms_plot=norms_plot,
        reliability_plot=plots.reliability(scores, right, scored.decision.thresholds.unsure_below),
        curves=plots.learning_curves(record.history) if record.history else [],
    )
    return printable(page)


def _report_template() -> jinja2.Template:
    """Loads `report.html`, with the filters that it uses."""
    environment = drawing.templates()
    environment.filters |= {
        "percent": "{:.1%}".format,
        "number": "{:,}".format,
        "flags": lambda flags: " ".join(as_flags(flags)),
        "url": _data_url,
    }
    return environment.get_template("report.html")


def _data_url(shown: Figure | Image.Image) -> str:
    """Returns the data URL of a plot as an SVG, or of a picture as a small JPEG."""
    if isinstance(shown, Figure):
        return drawing.data_url("svg+xml", drawing.encode_figure(shown, "svg"))
    return drawing.jpeg_url(shown, MAX_PICTURE_SIDE)
