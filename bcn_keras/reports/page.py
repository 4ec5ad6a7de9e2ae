"""Fills the report's template."""

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from bcn_keras.files import printable
from bcn_keras.metrics.scores import Scored
from bcn_keras.options import as_flags
from bcn_keras.reports import advice, confusion, drawing, offline, plots
from bcn_keras.reports.examples import Examples
from bcn_keras.runs.run import Run

THUMBNAIL = 240


def render(run: Run, scored: Scored) -> str:
    record, metrics, examples = run.record, scored.metrics, Examples(run, scored)
    classes = [[name, *figures.values()] for name, figures in metrics["per_class"].items()]
    counts = scored.vocabulary.counts
    recalls = np.array([figures["recall"] for figures in metrics["per_class"].values()], float)
    present, known = ~np.isnan(recalls), scored.labels >= 0
    scores = scored.ranking.scores[known, 0]

    environment = offline.templates()
    environment.filters |= {
        "percent": "{:.1%}".format,
        "number": "{:,}".format,
        "flags": lambda flags: " ".join(as_flags(flags)),
        "url": _data_url,
    }
    page = environment.get_template("template.html").render(
        record=record,
        metrics=metrics,
        thresholds=scored.vocabulary.thresholds,
        classes=classes,
        advice=advice.sentences(record, scored),
        matrix=confusion.matrix(scored),
        coverage_plot=plots.precision_by_coverage(scores, scored.right[known], scored.unsure_below),
        pairs=examples.pairs(),
        mistakes=examples.mistakes(),
        recall_plot=plots.recall_by_size(counts[present], recalls[present]),
        norms_plot=plots.norms_by_size(counts, np.array(record.class_norms)),
        reliability_plot=plots.reliability(scores, scored.right[known], scored.unsure_below),
        curves=plots.learning_curves(record.history) if record.history else [],
    )
    return printable(page)


def _data_url(shown: Figure | Image.Image) -> str:
    if isinstance(shown, Figure):
        return offline.data_url("svg+xml", drawing.encoded(shown, "svg"))
    return offline.jpeg_url(shown, THUMBNAIL)
