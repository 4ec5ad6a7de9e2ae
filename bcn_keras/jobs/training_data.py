"""A job's table: its `--data`, joined to the pictures of `--add_to`, under its `--corrections`."""

import itertools
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bcn_keras.common.console import log, some
from bcn_keras.common.errors import UserError
from bcn_keras.dataset import revisions
from bcn_keras.dataset.identity import identified, recognised, recognised_table
from bcn_keras.dataset.lineages import grafted
from bcn_keras.dataset.names import is_container, is_unlabelled
from bcn_keras.dataset.renaming import Vocabulary
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.readers.class_lists import read_class_names, read_renames, renamed
from bcn_keras.readers.corrections import files_in, read_corrections
from bcn_keras.readers.layouts import label_files
from bcn_keras.readers.options import DataOptions
from bcn_keras.readers.questions import QuestionError, flag
from bcn_keras.readers.reading import read_dataset
from bcn_keras.readers.sorted_mark import question_about
from bcn_keras.readers.walk import find_files, is_picture_name
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season.audit_draws import drawn_for_audits
from bcn_keras.training.probe.race import NAMING_BACKBONE
from bcn_keras.training.recipe.options import TrainOptions

# What suits a model that must know some classes by their names alone.
BY_NAMES = {"backbone": NAMING_BACKBONE, "framing": "stretch", "start": "ridge"}


class Gathered(NamedTuple):
    """The table, with what the new run must remember of `--classes` and `--rename`."""

    table: Dataset
    named_classes: list[str]
    renames: list[dict[str, str]]


def gather(job: TrainOptions, origin: StoredRun | None) -> Gathered:
    """It opens no picture unless it has to match some with an old run's, or with corrections."""
    old = origin if job.add_to else None
    named, renames = (old.record.named_classes, old.record.renames) if old else ([], [])
    if old:
        dataset = _corrected(_with_old(old, job), job, old)
        _require_old_classes(old, dataset, job)
    else:
        dataset = read_dataset(job.dataset, for_training=not job.corrections)
        if job.init_from or job.corrections:
            dataset = _corrected(identified(dataset.records()), job, None)
    now: dict[str, str] = {}
    if job.rename:
        now = read_renames(job.rename, {*dataset.class_names, *named})
        dataset = Dataset.from_records(renamed(dataset.records(), now))
        named = [now.get(name, name) for name in named]
        renames = [*renames, now]
    if job.classes:
        named = named + read_class_names(job.classes, {*dataset.class_names, *named})
    if origin and not old:
        _warn_of_dropped_classes(origin, dataset)
        dataset = _knowing(dataset, origin.dataset(job.dataset.data))
    dataset = dataset.relabelled(sorted({*dataset.class_names, *named}))
    if old:
        added = sorted({*dataset.class_names} - {now.get(x, x) for x in old.class_names})
        log.info("Together: %s New classes: %s.", dataset.describe(), some(added, 20) or "none")
    return Gathered(dataset, sorted({*named}), renames)


def _corrected(records: list[Record], job: TrainOptions, old: StoredRun | None) -> Dataset:
    if not job.corrections:
        return Dataset.from_records(records)
    classes = {record.label for record in records} - {""}
    # What --classes names is no slip, however like another name it is.
    known = classes.union(read_class_names(job.classes, classes) if job.classes else ())
    vocabulary = old.record.vocabulary(known) if old else Vocabulary(known)
    decisions = read_corrections(files_in(job.corrections), job.dataset.image_root, vocabulary)
    records, decisions = recognised(records, decisions), recognised(decisions, records)
    after = Dataset.from_records(revisions.corrected(records, decisions))
    if audited := old and drawn_for_audits(old.folder, decisions):
        log.warning(
            "%d of the corrections are pictures of an audit. The new run trains on them, so it "
            "will need another.",
            len(audited),
        )
    if not job.add_to:
        gained = sorted({*after.class_names} - classes)
        log.info("%s New classes: %s.", after.describe(), some(gained, 20) or "none")
    if lost := sorted(classes - {*after.class_names}):
        log.warning("The corrections leave no picture of %s.", some(lost, 20))
    return after


def _warn_of_dropped_classes(origin: StoredRun, dataset: Dataset) -> None:
    if dropped := sorted({*origin.class_names} - {*dataset.class_names}):
        log.warning(
            "The new model will not know %d of the old run's classes, which --data lacks: %s. To "
            "keep them, give --add_to in place of --init_from.",
            *(len(dropped), some(dropped)),
        )


def _knowing(dataset: Dataset, old: Dataset) -> Dataset:
    """With what the old weights have learnt from. Pictures that `dataset` lacks get no label."""
    old = recognised_table(old, dataset.records())
    seen = {each.key: each for each in old.take(old.seen_by != "").records()}
    own = [
        x._replace(seen_by=seen[x.key].seen_by) if x.key in seen else x for x in dataset.records()
    ]
    others = seen.keys() - {*dataset.keys}
    return Dataset.from_records(
        own + [seen[key]._replace(label="", labelled_by="data") for key in others]
    )


def _with_old(run: StoredRun, job: TrainOptions) -> list[Record]:
    if not (job.dataset.data or job.corrections or job.rename or job.classes):
        raise UserError(
            "--add_to needs something to add: new pictures as --data, --corrections, --classes or "
            "--rename."
        )
    old = run.dataset(job.dataset.data, job.dataset.image_root)
    listed = _new_records(job.dataset, run.class_names) if job.dataset.data else []
    new = _fitted_to(identified(listed), old, run)
    return revisions.extended(recognised(identified(old.records()), new), new)


def _require_old_classes(origin: StoredRun, dataset: Dataset, job: TrainOptions) -> None:
    """A class may go by the user's decision, but not because its files have."""
    found = {dataset.class_names[i] for i in np.flatnonzero(dataset.counts())}
    is_lost = (dataset.labels >= 0) & (dataset.splits == "train") & (dataset.problems != "")
    listed = {dataset.class_names[i] for i in dataset.labels[is_lost]}
    if not dataset.seen_by.astype(bool).any():  # An old run, whose data is gone.
        listed = {*itertools.compress(origin.class_names, origin.record.class_counts)}
    if lost := sorted(listed.intersection(origin.class_names) - found):
        raise UserError(
            f"--add_to={job.add_to} needs that run's own pictures, and finds none of {some(lost)}. "
            "Put them back, or give a --data that has them too."
        )


def _new_records(options: DataOptions, classes: Collection[str]) -> list[Record]:
    """A folder of pictures with no folders or labels in it is one class, named after it."""
    folder = Path(options.data).expanduser().absolute()
    says_no_class = is_container(folder.name) or is_unlabelled(folder.name)
    is_class = folder.name in classes or not says_no_class
    files = list(find_files(folder)) if folder.is_dir() and is_class else []
    is_plain = all(
        x.parent == folder and x.suffix.lower() not in label_files.SUFFIXES for x in files
    )
    if is_plain and (pictures := [file for file in files if is_picture_name(file.name)]):
        if not options.class_depth and (question := question_about(folder, files)):
            raise QuestionError(question, {flag("class_depth", 1): [folder.name]})
        log.info("Read %s as %d pictures of the class %s.", folder, len(pictures), folder.name)
        return [Record(str(file), folder.name) for file in pictures]
    return read_dataset(options).records()


def _fitted_to(new: list[Record], old: Dataset, run: StoredRun) -> list[Record]:
    """With the old spellings and parents."""
    names = run.record.vocabulary().translation_of_data(new, old)
    lineages = {each: grafted(each, old.lineages) for each in {record.lineage for record in new}}
    return [r._replace(label=names[r.label], lineage=lineages[r.lineage]) for r in new]
