"""The `count` command's job: how many of each class a season holds, by site or period."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.common.console import log, some, table
from bcn_keras.common.errors import UserError
from bcn_keras.common.outputs import claimed, replacing, require_replaceable
from bcn_keras.common.spreadsheets import writing_rows
from bcn_keras.dataset.identity import with_digests
from bcn_keras.dataset.table import Record
from bcn_keras.inference.decision import Prediction
from bcn_keras.readers.corrections import CANNOT_TELL, correction_files
from bcn_keras.readers.unlabelled import list_images, named_paths
from bcn_keras.reports import drawing
from bcn_keras.reports.count_chart import count_chart
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season.audit import HOW_TO_DRAW_AUDIT, Audit
from bcn_keras.season.audited_precision import warn_of_drift
from bcn_keras.season.count_divisions import Part, assign_parts
from bcn_keras.season.count_estimates import (
    UNLABELLED,
    CountEstimates,
    Season,
    estimate_counts,
    tally_counts,
)
from bcn_keras.season.decided import read_corrected_labels
from bcn_keras.season.options import CountOptions
from bcn_keras.season.sharing import Answerer, run_on_devices
from bcn_keras.season.subjects import (
    Subject,
    group_into_subjects,
    majority_label,
    without_discards,
)

COLUMNS = ("label", "predicted", "count", "low", "high")
TOP_K = 20  # How many of each answer's scores are kept.
MAX_CLASSES_PRINTED = 20


def count(run: StoredRun, options: CountOptions) -> list[dict[str, Any]]:
    """Counts a season's pictures, boxes or bursts by class, and writes a CSV file and a plot.

    With an audit the counts are corrected and get intervals. Without one they are the model's plain
    tally, with any corrections in place of its labels.

    Returns:
        The rows of the CSV file: one for each class in each part of `--by`. In a cluster only
        the chief gets them.
    """
    listed = list_images(options.pictures, options.subjects.group_column)
    job = functools.partial(_count, options, listed)
    return run_on_devices(job, run, listed, options.devices) or []


def _count(
    options: CountOptions, listed: list[Record], run: StoredRun, answerer: Answerer
) -> list[dict[str, Any]]:
    """Does the work of `count`, on the chief alone if there are several workers."""
    named_images = named_paths(options.pictures)
    csv_file, plot_file = _checked_output_files(options, named_images)

    # What there is to count, and what a person has said about it.
    image_root = options.pictures.image_root
    pictures = _without_copies(with_digests(listed))
    corrections = read_corrected_labels(run, options.corrections, pictures, image_root)
    subjects = without_discards(group_into_subjects(pictures, options.subjects), corrections)
    audit = None
    if options.audited:
        audit = Audit.read(run, options.audited, pictures, image_root)
        subjects = audit.without_discards(subjects)
    first_pictures = [subject[0] for subject in subjects]
    parts = assign_parts(
        first_pictures, options.divisions, named_images, options.subjects.date_order
    )

    # The model's answers. A subject that has none is in no count.
    answers = list(answerer(subjects, TOP_K, run.decision))
    if audit:
        audit.require_typical_scores(subjects, [answer.score for answer in answers])
    counted = _indices_with_answers(answers, options)
    answers = [answers[i] for i in counted]
    human_labels = [_human_label_of(subjects[i], audit, corrections) for i in counted]
    distinct_parts, part_indices = _number_parts(parts, counted)

    # The counts, which an audit corrects.
    class_names = _class_names_with_additions(run, human_labels)
    season = _as_season(run, class_names, answers, human_labels, part_indices, len(distinct_parts))
    overall, by_part = estimate_counts(season) if audit else tally_counts(season)

    rows = _count_rows(options.divisions, distinct_parts, class_names, by_part)
    noun = _noun_for_subjects(options, pictures)
    totals = _count_rows(by=(), parts=[()], class_names=class_names, estimates=overall)
    with claimed(csv_file), replacing(csv_file, plot_file):
        with writing_rows(csv_file, [*options.divisions, *COLUMNS]) as write:
            for row in rows:
                write(row.values())
        drawing.save(count_chart(totals, rows, options.divisions, noun), plot_file)
    if audit:
        _log_totals(totals, COLUMNS, len(answers), noun)
        _log_audit_note(audit)
    else:
        warn_of_drift(run, answers, "the plain tally may be far off")
        _log_totals(totals, ("label", "count"), len(answers), noun)
        _log_plain_tally_note(answers, noun)
    log.info("Wrote %s and %s.", csv_file, plot_file)
    return rows


def _checked_output_files(options: CountOptions, named_images: Sequence[str]) -> tuple[Path, Path]:
    """Returns the paths of the CSV file and the plot, and checks that both may be written."""
    csv_file = Path(options.output).expanduser()
    if csv_file.is_dir() or not csv_file.suffix:
        csv_file /= "counts.csv"
    plot_file = csv_file.with_suffix(".png")
    if plot_file == csv_file or any(name in COLUMNS for name in options.divisions):
        raise UserError(f"--output must be a CSV file, and --by none of {', '.join(COLUMNS)}.")
    label_files = [
        *correction_files(options.audited or ""),
        *correction_files(options.corrections or ""),
    ]
    require_replaceable([csv_file, plot_file], [*named_images, *map(str, label_files)])
    return csv_file, plot_file


def _without_copies(pictures: list[Record]) -> list[Record]:
    """Keeps the first copy of each picture, since a memory card is often downloaded twice."""
    first_copies: dict[str, Record] = {}
    kept, copy_paths = [], []
    for picture in pictures:
        first_copy = first_copies.setdefault(picture.key, picture)
        if picture is first_copy or picture.problem:
            kept.append(picture)
        else:
            copy_paths.append(picture.path)
    if copy_paths:
        log.warning(
            "%d pictures are copies of others, and count once: %s.",
            len(copy_paths),
            some(copy_paths, 3),
        )
    return kept


def _indices_with_answers(answers: Sequence[Prediction], options: CountOptions) -> list[int]:
    """Returns the indices of the answers that have no error, and warns of the others.

    Raises:
        UserError: If every answer has an error.
    """
    errors = [f"{answer.path} ({answer.error})" for answer in answers if answer.error]
    if errors:
        if len(errors) == len(answers):
            raise UserError(
                f"--images={options.pictures.images} holds nothing to count: {errors[0]}."
            )
        log.warning("%d have no answer, and are not counted: %s.", len(errors), some(errors, 3))
    return [i for i, answer in enumerate(answers) if not answer.error]


def _number_parts(parts: Sequence[Part], counted: Sequence[int]) -> tuple[list[Part], np.ndarray]:
    """Returns the sorted parts that get rows, and the index of each counted subject's part.

    Args:
        parts: The part of every subject.
        counted: The indices of the subjects that are counted.
    """
    counted_parts = [parts[i] for i in counted]
    # A site where nothing was found gets its rows too. But a bad row's empty cells name no site.
    fully_named_parts = [part for part in parts if all(part)]
    distinct_parts = sorted({*counted_parts, *fully_named_parts})
    index_of = {part: i for i, part in enumerate(distinct_parts)}
    return distinct_parts, np.array([index_of[part] for part in counted_parts])


class _HumanLabel(NamedTuple):
    """A person's label for a subject, with its weight in the audit.

    Attributes:
        label: The class's name. It is empty for a discard, and `None` if nobody has given one.
        weight: How many subjects it stands for if it is in the audit's sample, and 0 if it is not.
    """

    label: str | None
    weight: float = 0.0


def _human_label_of(
    subject: Subject, audit: Audit | None, corrections: dict[str, str]
) -> _HumanLabel:
    """Looks a subject up in the audit's sample, then the corrections, then what the run settled."""
    if audit and not audit.is_settled(subject):
        audited_label = audit.label_of(subject)
        if audited_label is not None:
            return _HumanLabel(audited_label, audit.weight_of(subject))
    corrected_label = majority_label(corrections, subject)
    if corrected_label is None and audit:
        return _HumanLabel(majority_label(audit.settled, subject))
    return _HumanLabel(corrected_label)


def _class_names_with_additions(run: StoredRun, human_labels: Sequence[_HumanLabel]) -> list[str]:
    """Returns the run's classes, followed by any that only a person has named.

    Discards are such a class, whose name is empty.
    """
    given_names = {label for label, _ in human_labels if label is not None} - {CANNOT_TELL}
    return [*run.class_names, *sorted(given_names - set(run.class_names))]


def _as_season(
    run: StoredRun,
    class_names: Sequence[str],
    answers: Sequence[Prediction],
    human_labels: Sequence[_HumanLabel],
    part_indices: np.ndarray,
    num_parts: int,
) -> Season:
    """Turns the counted subjects' answers and labels into the arrays that the estimates need."""
    class_indices: dict[str | None, int] = {name: i for i, name in enumerate(class_names)}
    num_added_classes = len(class_names) - len(run.class_names)
    return Season(
        classes=np.array([[class_indices[name] for name in answer.labels] for answer in answers]),
        scores=np.array([answer.scores for answer in answers]),
        labels=np.array([class_indices.get(label, UNLABELLED) for label, _ in human_labels]),
        weights=np.array([weight for _, weight in human_labels]),
        parts=part_indices,
        trained_on=np.pad(run.record.class_counts, (0, num_added_classes)),
        num_parts=num_parts,
    )


def _count_rows(
    by: Sequence[str], parts: Sequence[Part], class_names: Sequence[str], estimates: CountEstimates
) -> list[dict[str, Any]]:
    """Returns a row for every class in every part, since to find none is a finding too.

    The classes are sorted by name. Discards get no row.
    """
    named_classes = sorted((name, i) for i, name in enumerate(class_names) if name)
    rows = []
    for part_index, part in enumerate(parts):
        for name, class_index in named_classes:
            figures = [
                None if column is None else column.item(part_index, class_index)
                for column in estimates
            ]
            rows.append(dict(zip([*by, *COLUMNS], [*part, name, *figures], strict=True)))
    return rows


def _noun_for_subjects(options: CountOptions, pictures: Sequence[Record]) -> str:
    if options.subjects.are_grouped:
        return "bursts"
    if any(picture.box for picture in pictures):
        return "boxes"
    return "pictures"


def _log_totals(
    totals: list[dict[str, Any]], columns: Sequence[str], num_counted: int, noun: str
) -> None:
    """Prints a table of the commonest classes over the whole season."""
    commonest = sorted(totals, key=lambda row: -row["count"])[:MAX_CLASSES_PRINTED]
    caption = ""
    if len(totals) > MAX_CLASSES_PRINTED:
        caption = f" The {MAX_CLASSES_PRINTED} commonest classes:"
    cells = [[row[column] for column in columns] for row in commonest]
    lines = table([columns, *cells])
    log.info("Counted %s %s in all.%s\n%s", f"{num_counted:,}", noun, caption, lines)


def _log_audit_note(audit: Audit) -> None:
    """Explains the intervals of counts that an audit has corrected."""
    log.info(
        "The audit's %d labels have corrected the counts. About 9 in 10 true counts lie "
        "between their low and high.",
        len(audit.labels),
    )
    num_untold = sum(label == CANNOT_TELL for label in audit.labels.values())
    if num_untold:
        log.info("The intervals are wider for the %d pictures that you could not tell.", num_untold)


def _log_plain_tally_note(answers: Sequence[Prediction], noun: str) -> None:
    """Says that counts without an audit can be far off, and how to draw one."""
    num_novel = sum(1 for answer in answers if answer.novel)
    novel_note = ""
    if num_novel:
        novel_note = f" It includes {num_novel:,} novel {noun}, which may be of no class."
    log.info(
        "This is the model's plain tally, which can be far off.%s An audit corrects it, and gives "
        "intervals. %s Give its labels as --audited.",
        novel_note,
        HOW_TO_DRAW_AUDIT,
    )
