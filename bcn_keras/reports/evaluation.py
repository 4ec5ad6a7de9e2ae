"""Scoring a run on labelled pictures, less those that would flatter it, and the `evaluate` job."""

import csv
import dataclasses
import functools
import io
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from bcn_keras.common.batches import Arrays, in_batches
from bcn_keras.common.console import caveat, caveats, collecting_caveats, in_silence, log, some
from bcn_keras.common.errors import UserError
from bcn_keras.common.outputs import claimed, replacing, require_replaceable
from bcn_keras.common.spreadsheets import TEXT, as_read
from bcn_keras.dataset.identity import check_pictures, recognised, recognised_table
from bcn_keras.dataset.near_duplicates import sketched
from bcn_keras.dataset.places import without_places
from bcn_keras.dataset.splits import AS_SEEN, BY_SIZE, Splits
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.images.boxes import box_text
from bcn_keras.inference.decision import Answers
from bcn_keras.readers.class_lists import renamed
from bcn_keras.readers.reading import read_dataset
from bcn_keras.reports.comparison import CHANGES, Comparison
from bcn_keras.reports.options import EvaluateOptions
from bcn_keras.reports.places import scored_places
from bcn_keras.reports.report import REPORT, RESULTS, write_results
from bcn_keras.reports.scores import TOP_K, Scored, summarize
from bcn_keras.runs import cached_outputs
from bcn_keras.runs.migrate import STORES_PICTURES
from bcn_keras.runs.record import METRICS, PREDICTIONS, RECORD, RunRecord, read_pictures
from bcn_keras.runs.stored_run import StoredRun, all_of

AT_ONCE = 256  # Pictures, so that pictures × classes are never held whole.


@collecting_caveats()
def evaluate(run: StoredRun, options: EvaluateOptions) -> dict[str, Any]:
    output = Path(options.output or run.folder / "evaluation").expanduser()
    data = options.dataset.data
    if output.is_file() or (output / RECORD).exists():
        raise UserError(f"--output={output} is a file or a run folder. Give a new folder.")
    other = StoredRun.open(options.against, "against") if options.against else None
    files = [output / name for name in (*RESULTS, *[CHANGES] * bool(other))]
    require_replaceable(files, [data])
    own = run.dataset(data, options.dataset.image_root)
    split, pictures = chosen_split(_labelled(run, own, options) if data else own, options.split)
    pictures = check_pictures(pictures, options.dataset.strict_pictures)
    _report_unknown(pictures.usable(), run.record)

    scored = score(run, split, pictures, own, functools.partial(_outputs, run))
    if not scored:
        raise UserError(
            f"No picture is left to score: the model has trained on each, or on {AS_SEEN}. Give "
            f"other pictures as --data. The run's own figures are in {run.folder / REPORT}."
        )
    if other and not (scored := compared(scored, other, data)).comparison:
        raise UserError(
            f"--against={options.against} has trained on these pictures. Give other --data."
        )
    with claimed(output / METRICS), replacing(*files):
        write_results(output, run, scored)
    written = " and ".join(str(output / name) for name in (REPORT, *[CHANGES] * bool(other)))
    log.info("%s\nWrote %s.", summarize(scored.metrics), written)
    return scored.metrics


def compared(scored: Scored, other: StoredRun, hint: str | None) -> Scored:
    """With the `other` run's answers for the pictures that it has not trained on either."""
    pictures, their_table = scored.pictures, other.dataset(hint)
    # A class may have no picture in the table, and must be translated all the same.
    listed = their_table.records() + [Record("", name) for name in other.class_names]
    with in_silence():
        renames = scored.record.vocabulary().translation_of_data(listed, pictures)
    known = {*scored.record.class_names, *(renames[name] for name in other.class_names)}
    pictures = pictures.take(pictures.relabelled(sorted(known)).labels >= 0)
    if scored.split == "folds":
        theirs = _answers_on_folds(other, their_table)
    else:
        split = "all" if scored.split == "train" else scored.split
        with in_silence():
            outputs_of = functools.partial(_outputs, other)
            answered = _answered(other, split, pictures, their_table, outputs_of)
        theirs = answered.labels_by_key() if answered else {}
    before = {key: renames.get(label, label) for key, label in theirs.items()}
    comparison = Comparison.of(other.folder, pictures, before, scored.labels_by_key())
    return dataclasses.replace(scored, comparison=comparison)


def _answers_on_folds(run: StoredRun, table: Dataset) -> dict[str, str]:
    """Gives a run's stored answers by the pictures' keys, if it was scored on its folds."""
    if run.metrics["split"] != "folds" or not (run.folder / PREDICTIONS).is_file():
        return {}
    records = table.records()
    if run.record.format_version >= STORES_PICTURES:  # With the paths from before any move.
        records = recognised(read_pictures(run.folder), records)
    keys = {(record.path, box_text(record.box)): record.key for record in records}
    text = (run.folder / PREDICTIONS).read_bytes().decode(**TEXT)
    stored = csv.DictReader(io.StringIO(text, newline=""))
    rows = [((as_read(row["path"]), row.get("box", "")), row["label"]) for row in stored]
    return {keys[picture]: as_read(label) for picture, label in rows if picture in keys}


def _labelled(run: StoredRun, table: Dataset, options: EvaluateOptions) -> Dataset:
    """Reads `--data`, with its classes called as the run calls them."""
    dataset = read_dataset(options.dataset)
    records = dataset.records()
    translation = run.record.vocabulary().translation_of_data(records, table)
    if all(label == name for label, name in translation.items()):
        return dataset
    return Dataset.from_records(renamed(records, translation))


def _outputs(run: StoredRun, pictures: Dataset) -> Iterator[Arrays]:
    return all_of(records := pictures.records(), cached_outputs.outputs(run, records, "Scoring"))


def chosen_split(dataset: Dataset, split: str) -> tuple[str, Dataset]:
    """The name and the labelled pictures of `--split`."""
    if not len(dataset := dataset.take(dataset.labels >= 0)):
        raise UserError("The run has no labelled pictures, or they are gone. Give some as --data.")
    if split == "auto":
        split = dataset.reported_split().replace("train", "all")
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
    own: Dataset,
    outputs_of: Callable[[Dataset], Iterable[Arrays]],
) -> Scored | None:
    """`None` if no picture is left. Only the split `train` keeps what the model has learnt from.

    Args:
        run: The model.
        split: What the figures call the pictures.
        pictures: Checked ones, with those that cannot be read.
        own: The run's table.
        outputs_of: Gives each picture's `logits`, `vector` and `contrast`.
    """
    scored = _answered(run, split, pictures, own, outputs_of)
    return scored if scored and np.any(scored.labels >= 0) else None


def _answered(
    run: StoredRun,
    split: str,
    pictures: Dataset,
    own: Dataset,
    outputs_of: Callable[[Dataset], Iterable[Arrays]],
) -> Scored | None:
    usable, parts, sketches = pictures.usable(), [], []
    own = recognised_table(own, usable.records())
    both = own, usable
    if column := run.record.place_column:  # New pictures of a known place count, with a note.
        both = without_places(own, column), without_places(usable, column)
    is_seen = Splits.used_by(*both, split == "test") & (split != "train")
    if len(fresh := usable.take(~is_seen)):
        for batch in in_batches(outputs_of(fresh), AT_ONCE):
            parts.append(run.decision.answers(run.decision.evidence(batch), TOP_K))
            sketches.append(sketched(batch["vector"]))
    is_twin = np.zeros(len(fresh), bool)
    if parts and split != "train" and run.twins:
        is_seen[~is_seen] = is_twin = run.twins.among(fresh, np.concatenate(sketches))
    if split == "train":
        caveat("The model has trained on these pictures, so the figures flatter it.")
    if is_seen.any():
        kind = "" if split == "all" else f" {split}"
        caveat(
            f"{is_seen.sum():,} of the {len(usable):,}{kind} pictures count in no figure, since "
            f"the model has trained on them or on {AS_SEEN}: "
            f"{some(usable.paths[is_seen].tolist())}."
        )
    if not len(left := fresh.take(~is_twin)):
        return None
    unreadable = int(np.sum(pictures.labels >= 0)) - len(usable)
    left_out = {"unreadable": unreadable, "seen_in_training": int(is_seen.sum())}
    answers = Answers.joined(parts).take(~is_twin)
    return Scored(
        *(split, left, answers, run.record, run.decision, left_out, caveats()),
        units=Splits.of(left, np.concatenate(sketches)[~is_twin], BY_SIZE).units,
        places=scored_places(run.record, left, own),
    )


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
