"""The `predict` command's job."""

import hashlib
import os
from collections import Counter
from pathlib import Path

from bcn_keras.console import log
from bcn_keras.data.known_good import stamp
from bcn_keras.data.sources.images import list_images, named_in
from bcn_keras.files import require_replaceable
from bcn_keras.metrics.ranking import RANKED_MARK, ranked_cells, ranked_columns
from bcn_keras.pipeline.settings import PredictSettings
from bcn_keras.runs.run import Run
from bcn_keras.spreadsheets import FORMULA_STARTS, resuming_rows


def predict(run: Run, settings: PredictSettings) -> None:
    """A stopped job goes on, for as long as its model and pictures are the same."""
    output, paths = Path(settings.output).expanduser(), list_images(settings.pictures)
    require_replaceable(output, f"path,{RANKED_MARK},unsure,error", named_in(settings.pictures))
    top_k = min(settings.top_k, len(run.class_names))
    header, tally = ["path", *ranked_columns(top_k), "unsure", "error"], Counter[str]()
    job = hashlib.sha256(repr((run.record, header)).encode() + b"".join(map(stamp, paths)))
    is_here = output.parent.resolve() == Path.cwd()

    with resuming_rows(output, header, job.hexdigest()[:12]) as (write, done):
        if done:
            log.info("Going on after the %d pictures that have their answers.", len(done))
        tally.update(_kind(unsure == "true", error) for *_, unsure, error in done)
        for each in run.answers(paths[len(done) :], top_k):
            cells = ranked_cells(each.labels, each.scores) or [None] * 2 * top_k
            write([_listed(each.path, is_here), *cells, each.unsure, each.error])
            tally[_kind(each.unsure, each.error)] += 1
    log.info(
        "Wrote %s: %d sure answers, %d unsure, and %d pictures that cannot be read.",
        *(output, tally["sure"], tally["unsure"], tally["error"]),
    )


def _listed(path: str, is_output_here: bool) -> str:
    """A list's paths count from its own folder, and must not look like formulas."""
    is_plain = is_output_here and not path.lstrip(" ").startswith(FORMULA_STARTS)
    return path if is_plain else os.path.abspath(path)


def _kind(unsure: bool, error: str | None) -> str:
    return "error" if error else "unsure" if unsure else "sure"
