"""The `evaluate` command's job: a finished run on labelled pictures, matched by class name."""

from pathlib import Path
from typing import Any

import numpy as np

from bcn_keras.console import collecting_caveats, log, some
from bcn_keras.data.checking import check_pictures
from bcn_keras.data.dataset import Dataset
from bcn_keras.data.sources import read_dataset
from bcn_keras.data.splits import AS_SEEN
from bcn_keras.errors import UserError
from bcn_keras.metrics.scores import summarize
from bcn_keras.outputs import claimed, replacing, require_replaceable
from bcn_keras.pipeline import scoring
from bcn_keras.pipeline.settings import EvaluateSettings
from bcn_keras.reports import results
from bcn_keras.runs.migrate import own_pictures
from bcn_keras.runs.record import METRICS, RECORD, RunRecord
from bcn_keras.runs.run import Run


@collecting_caveats()
def evaluate(run: Run, settings: EvaluateSettings) -> dict[str, Any]:
    output, data = (
        Path(settings.output or run.folder / "evaluation").expanduser(),
        settings.dataset.data,
    )
    if output.is_file() or (output / RECORD).exists():
        raise UserError(f"--output={output} is a file or a run folder. Give a new folder.")
    files = [output / name for name in results.FILES]
    require_replaceable(files, [data])
    own = own_pictures(run, data, settings.dataset.image_root)
    split, pictures = _chosen(read_dataset(settings.dataset) if data else own, settings.split)
    pictures = check_pictures(pictures, settings.dataset.strict_pictures)
    _report_unknown(pictures.usable(), run.record)

    if not (scored := scoring.score(run, split, pictures, own, run.outputs_of)):
        raise UserError(
            f"No picture is left to score: the model has trained on each, or on {AS_SEEN}. Give "
            f"other pictures as --data. The run's own figures are in {run.folder / results.REPORT}."
        )
    with claimed(output / METRICS), replacing(*files):
        results.write_results(output, run, scored)
    log.info("%s\nWrote %s.", summarize(scored.metrics), output / results.REPORT)
    return scored.metrics


def _chosen(dataset: Dataset, split: str) -> tuple[str, Dataset]:
    if not len(dataset := dataset.take(dataset.labels >= 0)):
        raise UserError("The run's own pictures are gone. Give them, or others, as --data.")
    if split == "auto":
        split = dataset.reported_split().replace("train", "all")
    if split == "all":
        return split, dataset
    if split not in dataset.splits:
        found = ", ".join(np.unique(dataset.splits))
        raise UserError(f"--split={split} is not in the data, which has: {found}. Try --split=all.")
    return split, dataset.split(split)


def _report_unknown(pictures: Dataset, record: RunRecord) -> None:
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
