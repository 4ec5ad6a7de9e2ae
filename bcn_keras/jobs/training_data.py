"""A job's table: its `--data`, joined to the pictures of `--add_to`, under its `--corrections`."""

import itertools
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcn_keras.common.console import log, some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset import revisions
from bcn_keras.dataset.identity import identified, table_with_current_digests, with_current_digests
from bcn_keras.dataset.lineages import grafted
from bcn_keras.dataset.names import is_container, is_unlabelled
from bcn_keras.dataset.renaming import Vocabulary
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.readers.class_lists import (
    apply_renames,
    read_class_names,
    read_renames,
    with_descriptions,
)
from bcn_keras.readers.corrections import correction_files, read_corrections
from bcn_keras.readers.detections import labelled_animals
from bcn_keras.readers.layouts import label_files
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.questions import QuestionError, format_flag
from bcn_keras.readers.reading import read_dataset
from bcn_keras.readers.sorted_mark import question_if_model_sorted
from bcn_keras.readers.walk import find_files, is_picture_name
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season.audit_draws import keys_drawn_for_audits
from bcn_keras.training.recipe.options import TrainOptions
from bcn_keras.training.recipe.resolving import NAMING_BACKBONE

# The default flags of a model that must know some classes by their names alone.
FROM_NAMES_FLAGS = {"backbone": NAMING_BACKBONE, "framing": "stretch", "start": "ridge"}


class TrainingData(NamedTuple):
    """A job's table, with what the new run must remember of `--classes` and `--rename`.

    Attributes:
        named_classes: The classes of `--classes`, in this job or in those that it adds to.
        renames: The old and new names of each `--rename`, from the oldest on.
    """

    table: Dataset
    named_classes: list[str]
    renames: list[dict[str, str]]


def gather_training_data(job: TrainOptions, origin: StoredRun | None) -> TrainingData:
    """Returns the job's table, after its corrections, its renames and its named classes.

    It opens no picture unless it has to match some with an old run's, or with corrections.

    Args:
        job: The flags of `train`.
        origin: The run of `--add_to` or `--init_from`. Only the former brings its pictures along.
    """
    old_run = origin if job.add_to else None
    table = _corrected_table(job, old_run)
    named_classes = old_run.record.named_classes if old_run else []
    renames = old_run.record.renames if old_run else []

    new_names: dict[str, str] = {}
    if job.rename:
        new_names = read_renames(job.rename, {*table.class_names, *named_classes})
        table = Dataset.from_records(apply_renames(table.records(), new_names))
        named_classes = [new_names.get(name, name) for name in named_classes]
        renames = [*renames, new_names]
    if job.classes:
        newly_named = read_class_names(job.classes, {*table.class_names, *named_classes})
        named_classes = named_classes + newly_named
    if origin and not job.add_to:
        _warn_of_dropped_classes(origin, table)
        table = _with_seen_pictures(table, origin.dataset(job.dataset.data))
    table = table.relabelled(sorted({*table.class_names, *named_classes}))
    if job.classes:
        table = with_descriptions(table, job.classes)

    if old_run:
        old_classes = {new_names.get(name, name) for name in old_run.class_names}
        added = sorted(set(table.class_names) - old_classes)
        log.info("Together: %s New classes: %s.", table.describe(), some(added, 20) or "none")
    return TrainingData(table, sorted(set(named_classes)), renames)


def _corrected_table(job: TrainOptions, old_run: StoredRun | None) -> Dataset:
    """Returns the pictures of `--data` and of the run of `--add_to`, under any `--corrections`."""
    if old_run:
        table = _apply_corrections(_join_with_old_run(old_run, job), job, old_run)
        _require_old_classes(old_run, table, job)
        return table
    table = read_dataset(job.dataset, classes=_named_classes(job), for_training=not job.corrections)
    if job.init_from or job.corrections:  # Both match pictures by their digests.
        return _apply_corrections(identified(table.records()), job, old_run=None)
    return table


def _named_classes(job: TrainOptions) -> list[str]:
    """Returns the names in `--classes`, which are classes whatever a reader would make of them."""
    return read_class_names(job.classes) if job.classes else []


def _apply_corrections(
    records: list[Record], job: TrainOptions, old_run: StoredRun | None
) -> Dataset:
    """Returns the table of identified records under any `--corrections`, and says what changes."""
    if not job.corrections:
        return Dataset.from_records(records)
    classes = {record.label for record in records} - {""}
    known_classes = set(classes)
    if job.classes:  # What --classes names is no slip, however like another name it is.
        known_classes.update(read_class_names(job.classes, classes))
    vocabulary = old_run.record.vocabulary(known_classes) if old_run else Vocabulary(known_classes)
    decisions = read_corrections(
        correction_files(job.corrections), job.dataset.image_root, vocabulary
    )

    # Either side may know a picture by an older format's digest.
    records, decisions = (
        with_current_digests(records, decisions),
        with_current_digests(decisions, records),
    )
    table = Dataset.from_records(revisions.corrected(records, decisions))

    if old_run:
        _warn_of_audited_pictures(old_run, decisions)
    if not job.add_to:
        gained = sorted(set(table.class_names) - classes)
        log.info("%s New classes: %s.", table.describe(), some(gained, 20) or "none")
    lost = sorted(classes - set(table.class_names))
    if lost:
        log.warning("The corrections leave no picture of %s.", some(lost, 20))
    return table


def _warn_of_audited_pictures(old_run: StoredRun, decisions: list[Record]) -> None:
    """Warns if the new run will train on pictures that were drawn to audit the old one."""
    audited = keys_drawn_for_audits(old_run.folder, decisions)
    if audited:
        log.warning(
            "%d of the corrections are pictures of an audit. The new run trains on them, so it "
            "will need another.",
            len(audited),
        )


def _warn_of_dropped_classes(origin: StoredRun, table: Dataset) -> None:
    """Warns if the run of `--init_from` has classes that the table lacks."""
    dropped = sorted(set(origin.class_names) - set(table.class_names))
    if dropped:
        log.warning(
            "The new model will not know %d of the old run's classes, which --data lacks: %s. To "
            "keep them, give --add_to in place of --init_from.",
            len(dropped),
            some(dropped),
        )


def _with_seen_pictures(table: Dataset, old_table: Dataset) -> Dataset:
    """Marks in `table` the pictures that the old run's weights have learnt from.

    Those that `table` lacks are added without a label.
    """
    old_table = table_with_current_digests(old_table, table.records())
    seen = {record.key: record for record in old_table.take(old_table.seen_by != "").records()}
    records = [
        record._replace(seen_by=seen[record.key].seen_by) if record.key in seen else record
        for record in table.records()
    ]
    for key in seen.keys() - set(table.keys):
        records.append(seen[key]._replace(label="", labelled_by="data"))
    return Dataset.from_records(records)


def _join_with_old_run(old_run: StoredRun, job: TrainOptions) -> list[Record]:
    """Returns the identified pictures of the run of `--add_to`, and any new ones of `--data`."""
    if not (job.dataset.data or job.corrections or job.rename or job.classes):
        raise UserError(
            "--add_to needs something to add: new pictures as --data, --corrections, --classes or "
            "--rename."
        )
    old_table = old_run.dataset(job.dataset.data, job.dataset.image_root)
    classes = [*old_run.class_names, *_named_classes(job)]
    listed = _read_new_records(job.dataset, classes) if job.dataset.data else []
    new_records = _with_old_names(identified(listed), old_table, old_run)
    old_records = with_current_digests(identified(old_table.records()), new_records)
    return revisions.extended(old_records, new_records)


def _require_old_classes(old_run: StoredRun, table: Dataset, job: TrainOptions) -> None:
    """Raises `UserError` if a class of the old run is left without training pictures by mishap.

    A class may go by the user's decision, but not because its files have.
    """
    if table.seen_by.astype(bool).any():
        is_lost = (table.labels >= 0) & (table.splits == "train") & (table.problems != "")
        at_risk = {table.class_names[label] for label in table.labels[is_lost]}
    else:  # The run is of an old format that kept no table, and its data is gone.
        at_risk = set(itertools.compress(old_run.class_names, old_run.record.class_counts))
    with_pictures = {table.class_names[label] for label in np.flatnonzero(table.counts())}
    lost = sorted(at_risk.intersection(old_run.class_names) - with_pictures)
    if lost:
        raise UserError(
            f"--add_to={job.add_to} needs that run's own pictures, and finds none of {some(lost)}. "
            "Put them back, or give a --data that has them too."
        )


def _read_new_records(options: DataOptions, old_classes: Collection[str]) -> list[Record]:
    """Reads the `--data` that is added to an old run.

    A folder of pictures with no folders or labels in it is one class, named after the folder.
    """
    folder = Path(options.data).expanduser().absolute()
    files = _files_of_lone_class(folder, old_classes)
    pictures = [file for file in files if is_picture_name(file.name)]
    if not pictures:
        return read_dataset(options, classes=old_classes).records()
    if not options.class_depth:
        question = question_if_model_sorted(folder, files)
        if question:
            raise QuestionError(question, {format_flag("class_depth", 1): [folder.name]})
    log.info("Read %s as %d pictures of the class %s.", folder, len(pictures), folder.name)
    return labelled_animals([Record(str(file), folder.name) for file in pictures], options)


def _files_of_lone_class(folder: Path, old_classes: Collection[str]) -> list[Path]:
    """Returns the folder's files if it can be the folder of one class, and otherwise none."""
    is_generic_name = is_container(folder.name) or is_unlabelled(folder.name)
    is_class_name = folder.name in old_classes or not is_generic_name
    if not (folder.is_dir() and is_class_name):
        return []
    files = list(find_files(folder))
    has_subfolders = any(file.parent != folder for file in files)
    has_label_files = any(file.suffix.lower() in label_files.SUFFIXES for file in files)
    return [] if has_subfolders or has_label_files else files


def _with_old_names(records: list[Record], old_table: Dataset, old_run: StoredRun) -> list[Record]:
    """Returns new records with their classes spelt, and given parents, as in the old run."""
    names = old_run.record.vocabulary().translation_of_data(records, old_table)
    new_lineages = {record.lineage for record in records}
    lineages = {lineage: grafted(lineage, old_table.lineages) for lineage in new_lineages}
    return [
        record._replace(label=names[record.label], lineage=lineages[record.lineage])
        for record in records
    ]
