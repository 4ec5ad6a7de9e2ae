"""A job's pictures: its `--data`, joined to those of `--add_to`, under its `--corrections`."""

import os
from pathlib import Path

import numpy as np

from bcn_keras.console import log, some
from bcn_keras.data.index import Index, Record
from bcn_keras.data.lineages import grafted
from bcn_keras.data.settings import DataSettings
from bcn_keras.data.sources import label_files, read_index
from bcn_keras.data.sources.corrections import corrected
from bcn_keras.data.sources.names import is_container, speller
from bcn_keras.data.sources.walk import find_files, is_picture_name
from bcn_keras.errors import UserError
from bcn_keras.recipe.settings import Job
from bcn_keras.runs import own_data
from bcn_keras.runs.run import Run


def gather(job: Job) -> Index:
    index = (
        _with_old(Run.open(job.add_to, "add_to"), job) if job.add_to else read_index(job.dataset)
    )
    return corrected(index, job.corrections, job.dataset.image_root) if job.corrections else index


def warn_of_dropped_classes(origin: Run, index: Index) -> None:
    if dropped := sorted({*origin.class_names} - {*index.class_names}):
        log.warning(
            "The new model will not know %d of the old run's classes, which --data lacks: %s. To "
            "keep them, give --add_to in place of --init_from.",
            *(len(dropped), some(dropped)),
        )


def _with_old(run: Run, job: Job) -> Index:
    if not (job.dataset.data or job.corrections):
        raise UserError(
            "--add_to needs something to add: new pictures as --data, or --corrections."
        )
    problem = "Their files are gone."
    try:
        old = own_data.read(run)
    except UserError as error:
        old, problem = Index.from_records([]), f"Its data cannot be read: {error}"
    is_there = np.array([os.path.exists(path) for path in old.paths], bool)
    old, gone = old.take(is_there), old.paths[~is_there].tolist()
    new = _fitted_to(_new_records(job.dataset), old, run) if job.dataset.data else []
    listed = {(os.path.realpath(record.path), record.box) for record in new}
    kept = [r for r in old.records() if (os.path.realpath(r.path), r.box) not in listed]
    trained = {record.label for record in kept + new if record.split == "train"}
    counts = zip(run.class_names, run.record.class_counts, strict=True)
    if lost := [name for name, count in counts if count and name not in trained]:
        raise UserError(
            f"--add_to={job.add_to} needs that run's own pictures, and finds none of {some(lost)}. "
            f"{problem} Put them back, or give a --data that has the old classes too."
        )
    if gone:
        log.warning("%d of the old run's pictures are gone: %s.", len(gone), some(gone))
    index = Index.from_records(kept + new)
    if new:
        added = sorted({*index.class_names} - {*run.class_names})
        log.info("Together: %s New classes: %s.", index.describe(), some(added, 20) or "none")
    return index


def _new_records(dataset: DataSettings) -> list[Record]:
    """A folder of pictures with no folders or labels in it is one class, named after it."""
    folder = Path(dataset.data).expanduser().absolute()
    files = list(find_files(folder)) if folder.is_dir() and not is_container(folder.name) else []
    is_plain = all(
        x.parent == folder and x.suffix.lower() not in label_files.SUFFIXES for x in files
    )
    if is_plain and (pictures := [file for file in files if is_picture_name(file.name)]):
        log.info("Read %s as %d pictures of the class %s.", folder, len(pictures), folder.name)
        return [Record(str(file), folder.name) for file in pictures]
    return read_index(dataset).records()


def _fitted_to(new: list[Record], old: Index, run: Run) -> list[Record]:
    """With the old spellings and parents, and with groups apart from the old ones."""
    spelt = speller(run.class_names)
    lineages = {each: grafted(each, old.lineages) for each in {record.lineage for record in new}}
    return [
        r._replace(
            label=spelt(r.label), lineage=lineages[r.lineage], group=r.group and f"+{r.group}"
        )
        for r in new
    ]
