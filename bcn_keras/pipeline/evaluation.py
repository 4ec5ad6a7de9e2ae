"""The `evaluate` command's job: a finished run on labelled pictures, matched by class name."""

from pathlib import Path
from typing import Any

import numpy as np

from bcn_keras.console import log, some
from bcn_keras.data.checking import check_pictures
from bcn_keras.data.index import Index
from bcn_keras.data.sources import read_index
from bcn_keras.errors import UserError
from bcn_keras.files import require_replaceable
from bcn_keras.metrics.scores import summarize
from bcn_keras.pipeline.settings import EvaluateSettings
from bcn_keras.reports import results
from bcn_keras.runs import own_data
from bcn_keras.runs.record import RECORD, RunRecord
from bcn_keras.runs.run import Run


def evaluate(run: Run, settings: EvaluateSettings) -> dict[str, Any]:
    output = Path(settings.output or run.folder / "evaluation").expanduser()
    if output.is_file() or (output / RECORD).exists():
        raise UserError(f"--output={output} is a file or a run folder. Give a new folder.")
    for name, mark in results.MARKS.items():
        require_replaceable(output / name, mark, [settings.dataset.data])
    record = run.record
    index = read_index(settings.dataset) if settings.dataset.data else own_data.read(run)
    split, pictures = _chosen(index, settings.split)
    if split in ("train", "all") and _is_training_data(index, record):
        log.warning("The model trained on these pictures, so the figures flatter it.")
    pictures = check_pictures(pictures, settings.dataset.strict_pictures)
    _report_unknown(pictures, record)

    scored = run.score(split, pictures)
    results.write_results(output, run, scored)
    log.info("%s\nWrote %s.", summarize(scored.metrics), output / results.REPORT)
    return scored.metrics


def _chosen(index: Index, split: str) -> tuple[str, Index]:
    if split == "auto":
        split = index.reported_split().replace("train", "all")
    if split == "all":
        return split, index
    if split not in index.splits:
        found = ", ".join(np.unique(index.splits))
        raise UserError(f"--split={split} is not in the data, which has: {found}. Try --split=all.")
    return split, index.split(split)


def _is_training_data(index: Index, record: RunRecord) -> bool:
    same_names = list(index.class_names) == record.class_names
    return same_names and index.counts().tolist() == record.class_counts


def _report_unknown(pictures: Index, record: RunRecord) -> None:
    is_unknown = pictures.relabelled(record.class_names).labels < 0
    names = [pictures.class_names[i] for i in np.unique(pictures.labels[is_unknown])]
    if is_unknown.all():
        raise UserError(
            f"The model knows none of the data's classes ({some(names)}). Its own are "
            f"{some(record.class_names)}. For pictures without such labels, use bcn_keras.predict."
        )
    if names:
        log.warning(
            "%d pictures count in no accuracy, since the model does not know their classes: %s.",
            *(is_unknown.sum(), some(names, 20)),
        )
