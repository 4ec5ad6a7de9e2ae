"""`metrics.json`, `predictions.csv` and `report.html`."""

from pathlib import Path

from bcn_keras.files import atomic, write_json, write_text
from bcn_keras.metrics.ranking import ranked_cells, ranked_columns
from bcn_keras.metrics.scores import Scored
from bcn_keras.reports.page import render
from bcn_keras.runs.folder import METRICS
from bcn_keras.runs.run import Run
from bcn_keras.spreadsheets import writing_rows

PREDICTIONS = "predictions.csv"
REPORT = "report.html"
FIRST_COLUMNS = ("path", "true_label")


def write_results(folder: Path, run: Run, scored: Scored) -> None:
    write_json(folder / METRICS, scored.metrics)
    write_predictions(folder / PREDICTIONS, scored)
    write_text(folder / REPORT, render(run, scored))


def write_predictions(path: Path, scored: Scored) -> None:
    pictures, names = scored.pictures, scored.vocabulary.names
    header = [*FIRST_COLUMNS, *ranked_columns(scored.ranking.classes.shape[1]), "unsure"]
    rows = zip(pictures.paths, pictures.labels, *scored.ranking, scored.unsure, strict=True)
    with atomic(path) as draft, writing_rows(draft, header) as write:
        for picture, label, classes, scores, unsure in rows:
            ranked = ranked_cells((names[i] for i in classes), scores)
            write([picture, pictures.class_names[label], *ranked, bool(unsure)])
