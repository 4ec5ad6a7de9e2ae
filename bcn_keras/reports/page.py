"""Fills the template. Jinja escapes all text, and every picture is inside the page."""

import base64
import io

import jinja2
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from bcn_keras.files import printable
from bcn_keras.metrics.scores import Scored
from bcn_keras.options import as_flags
from bcn_keras.reports import drawing, plots
from bcn_keras.reports.examples import Examples
from bcn_keras.runs.run import Run

THUMBNAIL = (240, 240)


def render(run: Run, scored: Scored) -> str:
    record, metrics, examples = run.record, scored.metrics, Examples(run, scored)
    classes = [[name, *figures.values()] for name, figures in metrics["per_class"].items()]
    counts = scored.vocabulary.counts
    recalls = np.array([figures["recall"] for figures in metrics["per_class"].values()], float)
    present, known = ~np.isnan(recalls), scored.labels >= 0
    scores = scored.ranking.scores[known, 0]

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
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
        kind, contents = "svg+xml", drawing.encoded(shown, "svg")
    else:
        shown.thumbnail(THUMBNAIL)
        shown.save(file := io.BytesIO(), "JPEG", quality=85)
        kind, contents = "jpeg", file.getvalue()
    return f"data:image/{kind};base64,{base64.b64encode(contents).decode()}"
