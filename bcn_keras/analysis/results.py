"""`metrics.json` and `predictions.csv`."""

import csv
import json
from pathlib import Path
from typing import Any

from bcn_keras.data.index import Index
from bcn_keras.files import atomic, write_json
from bcn_keras.serving.ranking import Ranking

METRICS = "metrics.json"
PREDICTIONS = "predictions.csv"


def write_metrics(folder: Path, metrics: dict[str, Any]) -> None:
    write_json(folder / METRICS, metrics)


def read_metrics(folder: Path) -> dict[str, Any]:
    return json.loads((folder / METRICS).read_text(encoding="utf-8"))


def write_predictions(folder: Path, scored: Index, ranking: Ranking, unsure_below: float) -> None:
    names = [as_text(name) for name in scored.class_names]
    suffixes = ["", *(f"_{place}" for place in range(2, ranking.classes.shape[1] + 1))]
    ranked = [f"{column}{suffix}" for suffix in suffixes for column in ("label", "score")]
    with (
        atomic(folder / PREDICTIONS) as draft,
        draft.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(["path", "true_label", *ranked, "unsure"])
        for path, label, classes, scores in zip(scored.paths, scored.labels, *ranking, strict=True):
            pairs = [(names[i], f"{score:.6f}") for i, score in zip(classes, scores, strict=True)]
            unsure = "true" if scores[0] < unsure_below else "false"
            writer.writerow([as_text(path), names[label], *sum(pairs, ()), unsure])


def as_text(cell: str) -> str:
    """Keeps a spreadsheet from running a user's text as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
