"""Labels for picture files."""

from collections import Counter
from pathlib import Path

from bcn_keras.console import log
from bcn_keras.data.sources.images import list_images
from bcn_keras.metrics.ranking import ranked_cells, ranked_columns
from bcn_keras.pipeline.settings import PredictSettings
from bcn_keras.runs.run import Run
from bcn_keras.spreadsheets import require_replaceable, writing_rows


def predict(run: Run, settings: PredictSettings) -> None:
    """The `predict` command's job. Each row reaches the file as soon as it is known."""
    output, paths = Path(settings.output).expanduser(), list_images(settings.pictures)
    require_replaceable(output, ["path", *ranked_columns(1)])
    top_k = min(settings.top_k, len(run.record.class_names))
    run.model  # noqa: B018  (a damaged model is refused before the output is touched)
    tally: Counter[str] = Counter()
    with writing_rows(output, ["path", *ranked_columns(top_k), "unsure", "error"]) as write:
        for each in run.answers(paths, top_k):
            cells = ranked_cells(each.labels, each.scores) or [None] * 2 * top_k
            write([each.path, *cells, each.unsure, each.error])
            tally["error" if each.error else "unsure" if each.unsure else "sure"] += 1
    log.info(
        "Wrote %s: %d sure answers, %d unsure, and %d pictures that cannot be read.",
        *(output, tally["sure"], tally["unsure"], tally["error"]),
    )
