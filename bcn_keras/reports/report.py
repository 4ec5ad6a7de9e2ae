"""What scoring writes: `metrics.json`, `predictions.csv` and `report.html`."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from bcn_keras.files import printable, write_json, write_text
from bcn_keras.images.boxes import box_text
from bcn_keras.inference.prediction import ranked_cells, ranked_columns
from bcn_keras.inference.record import METRICS, PREDICTIONS
from bcn_keras.inference.run import StoredRun
from bcn_keras.options import as_flags
from bcn_keras.reports import advice, drawing, plots
from bcn_keras.reports.mistakes import Mistakes, confusion_matrix
from bcn_keras.reports.scores import Scored
from bcn_keras.spreadsheets import writing_rows

REPORT = "report.html"
RESULTS = (METRICS, PREDICTIONS, REPORT)

THUMBNAIL = 240


def write_results(folder: Path, run: StoredRun, scored: Scored) -> None:
    write_json(folder / METRICS, scored.metrics)
    write_predictions(folder / PREDICTIONS, scored)
    write_text(folder / REPORT, render(run, scored))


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
        coverage_plot=plots.precision_by_coverage(scores, scored.right[known], metrics),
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
