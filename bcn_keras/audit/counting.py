"""The `count` command's job."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bcn_keras.audit.divisions import Part, parts_of
from bcn_keras.audit.estimates import UNLABELLED, Counts, Season, estimated, tallied
from bcn_keras.audit.options import CountOptions
from bcn_keras.console import log, some, table
from bcn_keras.dataset.corrections import files_in
from bcn_keras.dataset.identity import with_digests
from bcn_keras.dataset.unlabelled import list_images, named_in
from bcn_keras.errors import UserError
from bcn_keras.inference.decision import Prediction
from bcn_keras.inference.run import StoredRun, answered
from bcn_keras.outputs import claimed, replacing, require_replaceable
from bcn_keras.reports import drawing, plots
from bcn_keras.season import kept
from bcn_keras.season.audited import DRAW_ONE, Audit
from bcn_keras.season.subjects import Subject, label_among, subjects_among
from bcn_keras.spreadsheets import writing_rows

COLUMNS = ("label", "predicted", "count", "low", "high")
TOP_K = 20  # The scores that are kept of each answer.
PRINTED = 20  # Classes.


def count(run: StoredRun, options: CountOptions) -> list[dict[str, Any]]:
    output, named = Path(options.output).expanduser(), named_in(options.pictures)
    if output.is_dir() or not output.suffix:
        output /= "counts.csv"
    if (plot := output.with_suffix(".png")) == output or {*options.divisions} & {*COLUMNS}:
        raise UserError(f"--output must be a CSV file, and --by none of {', '.join(COLUMNS)}.")
    require_replaceable([output, plot], [*named, *map(str, files_in(options.audited or ""))])
    pictures = list_images(options.pictures, options.subjects.group_column)
    pictures = with_digests(pictures) if options.audited else pictures
    subjects = subjects_among(pictures, options.subjects)
    parts = parts_of([subject[0] for subject in subjects], options.divisions, named)
    audit = None
    if options.audited:
        audit = Audit.read(run, options.audited, pictures, options.pictures.image_root)
        subjects = audit.without_discards(subjects)

    outputs = kept.outputs(run, [each for subject in subjects for each in subject], "Predicting")
    answers = list(answered(subjects, outputs, run.decision, TOP_K))
    if audit:
        audit.require_typical(subjects, [each.score for each in answers])
    counted = _counted(answers, options)
    subjects, parts = [subjects[i] for i in counted], [parts[i] for i in counted]
    answers = [answers[i] for i in counted]
    distinct = sorted({*parts})
    numbers = {part: i for i, part in enumerate(distinct)}
    names, season = _season(run, subjects, answers, [numbers[each] for each in parts], audit)
    in_all, by_part = estimated(season) if audit else tallied(season)

    rows = _rows(options.divisions, distinct, names, by_part)
    grouped, boxed = options.subjects.are_grouped, any(each.box for each in pictures)
    noun = "bursts" if grouped else "boxes" if boxed else "pictures"
    with claimed(output), replacing(output, plot):
        with writing_rows(output, [*options.divisions, *COLUMNS]) as write:
            for row in rows:
                write(row.values())
        drawing.save(plots.counts(rows, options.divisions, noun), plot)
    _tell(_rows((), [()], names, in_all), answers, noun, audit)
    log.info("Wrote %s and %s.", output, plot)
    return rows


def _counted(answers: Sequence[Prediction], options: CountOptions) -> list[int]:
    if errors := [f"{each.path} ({each.error})" for each in answers if each.error]:
        if len(errors) == len(answers):
            raise UserError(
                f"--images={options.pictures.images} holds nothing to count: {errors[0]}."
            )
        log.warning("%d have no answer, and are not counted: %s.", len(errors), some(errors, 3))
    return [i for i, each in enumerate(answers) if not each.error]


def _season(
    run: StoredRun,
    subjects: Sequence[Subject],
    answers: Sequence[Prediction],
    parts: Sequence[int],
    audit: Audit | None,
) -> tuple[list[str], Season]:
    """The names end in any classes that the model lacks. The empty one is for discards."""
    labels, weights = zip(*(_known_of(each, audit) for each in subjects), strict=True)
    names = [*run.class_names, *sorted({x for x in labels if x is not None} - {*run.class_names})]
    numbers = {name: i for i, name in enumerate(names)}
    return names, Season(
        classes=np.array([[numbers[name] for name in each.labels] for each in answers]),
        scores=np.array([each.scores for each in answers]),
        labels=np.array([UNLABELLED if each is None else numbers[each] for each in labels]),
        weights=np.array(weights),
        parts=np.array(parts),
        trained_on=np.pad(run.record.class_counts, (0, len(names) - len(run.class_names))),
    )


def _known_of(subject: Subject, audit: Audit | None) -> tuple[str | None, float]:
    """Any label that a person has given it, and its weight in the sample."""
    if not audit:
        return None, 0.0
    if audit.is_settled(subject):
        return label_among(audit.settled, subject), 0.0
    label = audit.label_of(subject)
    return label, 0.0 if label is None else audit.weight_of(subject)


def _rows(
    by: Sequence[str], parts: Sequence[Part], names: Sequence[str], counts: Counts
) -> list[dict[str, Any]]:
    """One for each class in each part, since none found is a finding too."""
    figures = [[[None] * len(names)] * len(parts) if x is None else x.tolist() for x in counts]
    return [
        dict(zip([*by, *COLUMNS], [*part, name, *(x[i][k] for x in figures)], strict=True))
        for i, part in enumerate(parts)
        for k, name in sorted(enumerate(names), key=lambda pair: pair[1])
        if name
    ]


def _tell(
    totals: list[dict[str, Any]], answers: Sequence[Prediction], noun: str, audit: Audit | None
) -> None:
    largest = sorted(totals, key=lambda row: -row["count"])[:PRINTED]
    shown = COLUMNS if audit else ("label", "count")
    cut = f" The {PRINTED} commonest classes:" * (len(totals) > PRINTED)
    lines = table([shown, *([row[name] for name in shown] for row in largest)])
    log.info("Counted %s %s in all.%s\n%s", f"{len(answers):,}", noun, cut, lines)
    if audit:
        log.info(
            "The audit's %d labels have corrected the counts. About 9 in 10 true counts lie "
            "between their low and high.",
            len(audit.labels),
        )
        return
    novel = sum(bool(each.novel) for each in answers)
    log.info(
        "This is the model's plain tally, which can be far off.%s An audit corrects it, and gives "
        "intervals. %s Give its labels as --audited.",
        f" It includes {novel:,} novel {noun}, which may be of no class." * bool(novel),
        DRAW_ONE,
    )
