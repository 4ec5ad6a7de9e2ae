"""`metrics.json`, `predictions.csv` and `report.html`."""

from collections.abc import Sequence
from pathlib import Path

from bcn_keras.data.boxes import box_text
from bcn_keras.files import write_json, write_text
from bcn_keras.metrics.ranking import ranked_cells, ranked_columns
from bcn_keras.metrics.scores import Scored
from bcn_keras.reports.page import render
from bcn_keras.runs.record import METRICS, PREDICTIONS
from bcn_keras.runs.run import Run
from bcn_keras.spreadsheets import writing_rows

REPORT = "report.html"
FILES = (METRICS, PREDICTIONS, REPORT)


def write_results(folder: Path, run: Run, scored: Scored) -> None:
    write_json(folder / METRICS, scored.metrics)
    write_predictions(folder / PREDICTIONS, scored)
    write_text(folder / REPORT, render(run, scored))


def write_predictions(path: Path, scored: Scored) -> None:
    pictures, names = scored.pictures, scored.vocabulary.names
    extras: dict[str, Sequence[object]] = {
        "unsure": scored.unsure.tolist(),
        "novel": [None] * len(pictures) if scored.novel is None else scored.novel.tolist(),
    }
    if any(pictures.boxes):
        extras["box"] = list(map(box_text, pictures.boxes))
    header = ["path", "true_label", *ranked_columns(scored.ranking.classes.shape[1]), *extras]
    rows = zip(pictures.paths, pictures.labels, *scored.ranking, *extras.values(), strict=True)
    with writing_rows(path, header) as write:
        for picture, label, classes, scores, *rest in rows:
            ranked = ranked_cells((names[i] for i in classes), scores)
            write([picture, pictures.class_names[label], *ranked, *rest])
