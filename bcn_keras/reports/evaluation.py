"""Scoring a run on labelled pictures, less those that would flatter it, and the `evaluate` job."""

import csv
import dataclasses
import functools
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bcn_keras.common.batches import Arrays, stacked
from bcn_keras.common.console import caveat, caveats, in_silence, log, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.outputs import claimed, replacing, require_replaceable
from bcn_keras.common.parallel import ONE_BLAS_THREAD, in_lists, in_parallel
from bcn_keras.common.spreadsheets import TEXT, unescape_formula
from bcn_keras.dataset.identity import (
    check_pictures,
    table_with_current_digests,
    with_current_digests,
)
from bcn_keras.dataset.near_duplicates import sketched
from bcn_keras.dataset.places import without_places
from bcn_keras.dataset.splits import BY_SIZE, SAME_UNIT_WORDING, Splits
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.images.boxes import box_text
from bcn_keras.inference.decision import Answers, Decision
from bcn_keras.readers.class_lists import apply_renames
from bcn_keras.readers.reading import read_dataset
from bcn_keras.reports.comparison import CHANGES, Comparison
from bcn_keras.reports.options import EvaluateOptions
from bcn_keras.reports.places import scored_places
from bcn_keras.reports.report import RESULT_FILES, write_results
from bcn_keras.reports.scores import TOP_K, Scored
from bcn_keras.reports.summary import summarize
from bcn_keras.runs.archive import CARD
from bcn_keras.runs.migrate import STORES_PICTURES
from bcn_keras.runs.record import METRICS, PREDICTIONS, RECORD, REPORT, RunRecord, read_pictures
from bcn_keras.runs.stored_run import StoredRun, require_readable

PICTURES_PER_BATCH = 256  # So that the logits of all the pictures are never held at once.


def output_folder(run_folder: Path, options: EvaluateOptions) -> Path:
    """Returns the folder for the results."""
    return Path(options.output or run_folder / "evaluation").expanduser()


def evaluate(run: StoredRun, options: EvaluateOptions) -> dict[str, Any]:
    """Scores a run on its own data or on `--data`, writes the results, and returns the metrics."""
    output = output_folder(run.output_folder, options)
    data = options.dataset.data
    if output.is_file() or (output / RECORD).exists():
        raise UserError(f"--output={output} is a file or a run folder. Give a new folder.")
    other = StoredRun.open(options.against, "against") if options.against else None
    comparison_files = [output / CHANGES] if other else []
    files = [output / name for name in RESULT_FILES] + comparison_files
    require_replaceable(files, [data])

    run_table = run.dataset(data, options.dataset.image_root)
    dataset = _read_with_run_class_names(run, run_table, options) if data else run_table
    split, pictures = select_split(dataset, options.split)
    pictures = check_pictures(pictures, options.dataset.strict_pictures)
    _check_for_unknown_classes(pictures.usable(), run.record)

    scored = score(run, split, pictures, run_table, functools.partial(_model_outputs, run))
    if not scored:
        raise UserError(
            f"No picture is left to score: the model has trained on each, or on "
            f"{SAME_UNIT_WORDING}. Give other pictures as --data. The run's own figures are in "
            f"{run.folder / (CARD if run.is_archive else REPORT)}."
        )
    if other:
        scored = with_comparison(scored, other, data)
        if not scored.comparison:
            raise UserError(
                f"--against={options.against} has trained on these pictures. Give other --data."
            )

    with claimed(output / METRICS), replacing(*files):
        write_results(output, run, scored)
    written = " and ".join(str(file) for file in [output / REPORT, *comparison_files])
    log.info("%s\nWrote %s.", summarize(scored.metrics), written)
    return scored.metrics


def with_comparison(scored: Scored, other: StoredRun, hint: str | None) -> Scored:
    """Adds a comparison with another run, on the pictures that it has not trained on either.

    Args:
        scored: This run's answers.
        other: The run to compare with.
        hint: Where to look for the other run's pictures if they have moved.

    Returns:
        A copy of `scored`, whose `comparison` is `None` if no picture is left.
    """
    pictures = scored.pictures
    other_table = other.dataset(hint)
    # A class may have no picture in the table, and must be translated all the same.
    other_records = other_table.records() + [Record("", name) for name in other.class_names]
    with in_silence():
        renames = scored.record.vocabulary().translation_of_data(other_records, pictures)
    known_to_either = {*scored.record.class_names, *(renames[name] for name in other.class_names)}
    pictures = pictures.take(pictures.relabelled(sorted(known_to_either)).labels >= 0)

    other_answers = _answers_by_key(other, scored.split, pictures, other_table)
    before = {key: renames.get(label, label) for key, label in other_answers.items()}
    comparison = Comparison.of(other.source, pictures, before, scored.answers_by_key())
    return dataclasses.replace(scored, comparison=comparison)


def _answers_by_key(
    run: StoredRun, split: str, pictures: Dataset, run_table: Dataset
) -> dict[str, str]:
    """Returns a run's answers for pictures that it has not trained on, by their keys."""
    if split == "folds":
        return _stored_fold_answers(run, run_table)
    if split == "train":
        split = "all"  # Under the name `train`, what it has trained on would be kept.
    outputs_of = functools.partial(_model_outputs, run)
    with in_silence():
        scored = _answer_unseen(run, split, pictures, run_table, outputs_of)
    return scored.answers_by_key() if scored else {}


def _stored_fold_answers(run: StoredRun, run_table: Dataset) -> dict[str, str]:
    """Returns a run's stored answers by the pictures' keys, if it was scored on its folds."""
    file = run.folder / PREDICTIONS
    if run.metrics["split"] != "folds" or not file.is_file():
        return {}
    records = run_table.records()
    if run.record.format_version >= STORES_PICTURES:  # With the paths from before any move.
        records = with_current_digests(read_pictures(run.folder), records)
    keys = {(record.path, box_text(record.box)): record.key for record in records}

    text = file.read_bytes().decode(**TEXT)
    answers = {}
    for row in csv.DictReader(io.StringIO(text, newline="")):
        path_and_box = unescape_formula(row["path"]), row.get("box", "")
        if path_and_box in keys:
            answers[keys[path_and_box]] = unescape_formula(row["label"])
    return answers


def _read_with_run_class_names(
    run: StoredRun, run_table: Dataset, options: EvaluateOptions
) -> Dataset:
    """Reads `--data`, with its classes called as the run calls them."""
    dataset = read_dataset(options.dataset, classes=run.class_names)
    records = dataset.records()
    translation = run.record.vocabulary().translation_of_data(records, run_table)
    if all(label == name for label, name in translation.items()):
        return dataset
    return Dataset.from_records(apply_renames(records, translation))


def _model_outputs(run: StoredRun, pictures: Dataset) -> Iterator[Arrays]:
    """Returns each picture's outputs, through the cache. An unreadable one raises `UserError`."""
    records = pictures.records()
    return require_readable(records, run.outputs(records, "Scoring"))


def select_split(dataset: Dataset, split: str) -> tuple[str, Dataset]:
    """Returns the name of the split that `--split` stands for, and its labelled pictures."""
    dataset = dataset.take(dataset.labels >= 0)
    if not len(dataset):
        raise UserError("The run has no labelled pictures, or they are gone. Give some as --data.")
    if split == "auto":
        reported = dataset.reported_split()
        split = "all" if reported == "train" else reported
    if split == "all":
        return split, dataset
    if split not in dataset.splits:
        found = ", ".join(np.unique(dataset.splits))
        raise UserError(f"--split={split} is not in the data, which has: {found}. Try --split=all.")
    return split, dataset.split(split)


def score(
    run: StoredRun,
    split: str,
    pictures: Dataset,
    run_table: Dataset,
    outputs_of: Callable[[Dataset], Iterable[Arrays]],
) -> Scored | None:
    """Scores a run on labelled pictures, less those that it has learnt from.

    Args:
        run: The model.
        split: What the figures call the pictures. Only `train` keeps those it has learnt from.
        pictures: Checked pictures, including those that cannot be read.
        run_table: The run's table of its own pictures.
        outputs_of: Gives each picture's `logits`, `vector` and `contrast`.

    Returns:
        The answers, or `None` if no picture of a known class is left.
    """
    scored = _answer_unseen(run, split, pictures, run_table, outputs_of)
    if not (scored and np.any(scored.labels >= 0)):
        return None
    if split != "test" or not scored.left_out["seen_in_training"]:
        return scored
    usable = pictures.usable()
    seen = usable.take(~np.isin(usable.keys, scored.pictures.keys))
    answers, _ = _answers_and_sketches(run.decision, outputs_of(seen))
    is_right = answers.classes[:, 0] == seen.relabelled(run.class_names).labels
    return dataclasses.replace(scored, right_among_seen=int(is_right.sum()))


def _answer_unseen(
    run: StoredRun,
    split: str,
    pictures: Dataset,
    run_table: Dataset,
    outputs_of: Callable[[Dataset], Iterable[Arrays]],
) -> Scored | None:
    """Does the work of `score`, but returns answers even if all the classes are unknown."""
    usable = pictures.usable()
    run_table = table_with_current_digests(run_table, usable.records())
    if split == "train":
        is_seen = np.zeros(len(usable), bool)
    else:
        is_seen = _shares_unit_with_run(run.record, run_table, usable, split)

    # Near-duplicates show only in the model's vectors, so they are left out after it has run.
    candidates = usable.take(~is_seen)
    if not len(candidates):
        _note_seen_pictures(split, usable, is_seen)
        return None
    answers, sketches = _answers_and_sketches(run.decision, outputs_of(candidates))
    is_near_duplicate = np.zeros(len(candidates), bool)
    if split != "train" and run.near_duplicates:
        is_near_duplicate = run.near_duplicates.has_near_duplicate(candidates, sketches)
        is_seen[~is_seen] = is_near_duplicate
    _note_seen_pictures(split, usable, is_seen)

    unseen = candidates.take(~is_near_duplicate)
    if not len(unseen):
        return None
    unreadable = int(np.sum(pictures.labels >= 0)) - len(usable)
    return Scored(
        split=split,
        pictures=unseen,
        answers=answers.take(~is_near_duplicate),
        record=run.record,
        decision=run.decision,
        left_out={"unreadable": unreadable, "seen_in_training": int(is_seen.sum())},
        caveats=caveats(),
        units=Splits.of(unseen, sketches[~is_near_duplicate], BY_SIZE).units,
        places=scored_places(run.record, unseen, run_table),
    )


def _shares_unit_with_run(
    record: RunRecord, run_table: Dataset, pictures: Dataset, split: str
) -> np.ndarray:
    """Returns a mask of the pictures that a copy, a box or a group links to one the run used."""
    if record.place_column:  # New pictures of a known place count, with a note.
        run_table = without_places(run_table, record.place_column)
        pictures = without_places(pictures, record.place_column)
    return Splits.used_by(run_table, pictures, split == "test")


def _answers_and_sketches(
    decision: Decision, outputs: Iterable[Arrays]
) -> tuple[Answers, np.ndarray]:
    """Reduces the outputs for one picture or more to answers, and sketches of their vectors."""

    def reduce(rows: list[Arrays]) -> tuple[Answers, np.ndarray]:
        batch = stacked(rows)
        return decision.answers(decision.evidence(batch), TOP_K), sketched(batch["vector"])

    with ONE_BLAS_THREAD:
        reduced = in_parallel(reduce, in_lists(outputs, PICTURES_PER_BATCH))
        answers, sketches = zip(*reduced, strict=True)
    return Answers.concatenate(answers), np.concatenate(sketches)


def _note_seen_pictures(split: str, pictures: Dataset, is_seen: np.ndarray) -> None:
    """Gives a caveat if pictures that the model has trained on are scored, or are left out."""
    if split == "train":
        caveat("The model has trained on these pictures, so the figures flatter it.")
    if is_seen.any():
        noun = "pictures" if split == "all" else f"{split} pictures"
        caveat(
            f"{is_seen.sum():,} of the {len(pictures):,} {noun} count in no figure, since "
            f"the model has trained on them or on {SAME_UNIT_WORDING}: "
            f"{some(pictures.paths[is_seen].tolist())}."
        )


def _check_for_unknown_classes(pictures: Dataset, record: RunRecord) -> None:
    """Warns of classes that the model does not know, or raises `UserError` if it knows none."""
    is_unknown = pictures.relabelled(record.class_names).labels < 0
    names = [pictures.class_names[label] for label in np.unique(pictures.labels[is_unknown])]
    if is_unknown.all():
        raise UserError(
            f"The model knows none of the data's classes ({some(names)}). Its own are "
            f"{some(record.class_names)}. For pictures without such labels, use bcn_keras.predict."
        )
    if names:
        log.warning(
            "%d pictures count in no accuracy, since the model does not know their classes: %s.",
            is_unknown.sum(),
            some(names, 20),
        )
