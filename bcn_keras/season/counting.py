"""The `count` command's job."""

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
from bcn_keras.readers.corrections import CANNOT_TELL, files_in
from bcn_keras.readers.unlabelled import list_images, named_in
from bcn_keras.reports import drawing, plots
from bcn_keras.runs import cached_outputs
from bcn_keras.runs.stored_run import StoredRun, answered
from bcn_keras.season.audit import DRAW_ONE, Audit
from bcn_keras.season.audited_precision import warn_of_drift
from bcn_keras.season.count_divisions import Part, parts_of
from bcn_keras.season.count_estimates import UNLABELLED, CountEstimates, Season, estimated, tallied
from bcn_keras.season.decided import decided_among
from bcn_keras.season.options import CountOptions
from bcn_keras.season.subjects import Subject, label_among, subjects_among, without_discards

COLUMNS = ("label", "predicted", "count", "low", "high")
TOP_K = 20  # The scores that are kept of each answer.
PRINTED = 20  # Classes.


def count(run: StoredRun, options: CountOptions) -> list[dict[str, Any]]:
    output, named = Path(options.output).expanduser(), named_in(options.pictures)
    if output.is_dir() or not output.suffix:
        output /= "counts.csv"
    if (plot := output.with_suffix(".png")) == output or {*options.divisions} & {*COLUMNS}:
        raise UserError(f"--output must be a CSV file, and --by none of {', '.join(COLUMNS)}.")
    labels = [*files_in(options.audited or ""), *files_in(options.corrections or "")]
    require_replaceable([output, plot], [*named, *map(str, labels)])
    root = options.pictures.image_root
    listed = with_digests(list_images(options.pictures, options.subjects.group_column))
    pictures = _without_copies(listed)
    decided = decided_among(pictures, run, options.corrections, root)
    subjects = without_discards(subjects_among(pictures, options.subjects), decided)
    audit = Audit.read(run, options.audited, pictures, root) if options.audited else None
    if audit:
        subjects = audit.without_discards(subjects)
    firsts = [subject[0] for subject in subjects]
    parts = parts_of(firsts, options.divisions, named, options.subjects.date_order)

    outputs = cached_outputs.outputs(
        run, [each for subject in subjects for each in subject], "Predicting"
    )
    answers = list(answered(subjects, outputs, run.decision, TOP_K))
    if audit:
        audit.require_typical(subjects, [each.score for each in answers])
    counted = _counted(answers, options)
    # A site where nothing was found has its rows too. A bad row's empty cells name no site.
    distinct = sorted({parts[i] for i in counted} | {part for part in parts if all(part)})
    numbers = {part: i for i, part in enumerate(distinct)}
    subjects, answers = [subjects[i] for i in counted], [answers[i] for i in counted]
    known = [_known_of(subject, audit, decided) for subject in subjects]
    in_parts = np.array([numbers[parts[i]] for i in counted])
    names, season = _season(run, known, answers, in_parts, len(distinct))
    in_all, by_part = estimated(season) if audit else tallied(season)

    rows = _rows(options.divisions, distinct, names, by_part)
    grouped, boxed = options.subjects.are_grouped, any(each.box for each in pictures)
    noun = "bursts" if grouped else "boxes" if boxed else "pictures"
    with claimed(output), replacing(output, plot):
        with writing_rows(output, [*options.divisions, *COLUMNS]) as write:
            for row in rows:
                write(row.values())
        drawing.save(plots.counts(rows, options.divisions, noun), plot)
    if not audit:
        warn_of_drift(run, answers, "the plain tally may be far off")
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


def _without_copies(pictures: list[Record]) -> list[Record]:
    """Keeps the first of each picture, since a card is often downloaded twice."""
    firsts: dict[str, Record] = {}
    copies = [x for x in pictures if firsts.setdefault(x.key, x) is not x and not x.problem]
    if copies:
        log.warning(
            "%d pictures are copies of others, and count once: %s.",
            *(len(copies), some([copy.path for copy in copies], 3)),
        )
    return [x for x in pictures if x.problem or firsts[x.key] is x]


class _Known(NamedTuple):
    """Any label that a person has given a subject, and its weight in the audit's sample."""

    label: str | None
    weight: float = 0.0


def _known_of(subject: Subject, audit: Audit | None, decided: dict[str, str]) -> _Known:
    if audit and not audit.is_settled(subject):
        label = audit.label_of(subject)
        if label is not None:
            return _Known(label, audit.weight_of(subject))
    corrected = label_among(decided, subject)
    if corrected is None and audit:
        return _Known(label_among(audit.settled, subject))
    return _Known(corrected)


def _season(
    run: StoredRun,
    known: Sequence[_Known],
    answers: Sequence[Prediction],
    parts: np.ndarray,
    num_parts: int,
) -> tuple[list[str], Season]:
    """The names end in any classes that the model lacks. The empty one is for discards."""
    given = {label for label, _ in known if label is not None} - {CANNOT_TELL}
    names = [*run.class_names, *sorted(given - {*run.class_names})]
    numbers: dict[str | None, int] = {name: i for i, name in enumerate(names)}
    return names, Season(
        classes=np.array([[numbers[name] for name in answer.labels] for answer in answers]),
        scores=np.array([answer.scores for answer in answers]),
        labels=np.array([numbers.get(label, UNLABELLED) for label, _ in known]),
        weights=np.array([weight for _, weight in known]),
        parts=parts,
        trained_on=np.pad(run.record.class_counts, (0, len(names) - len(run.class_names))),
        num_parts=num_parts,
    )


def _rows(
    by: Sequence[str], parts: Sequence[Part], names: Sequence[str], counts: CountEstimates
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
        if untold := sum(label == CANNOT_TELL for label in audit.labels.values()):
            log.info("The intervals are wider for the %d pictures that you could not tell.", untold)
        return
    novel = sum(bool(each.novel) for each in answers)
    log.info(
        "This is the model's plain tally, which can be far off.%s An audit corrects it, and gives "
        "intervals. %s Give its labels as --audited.",
        f" It includes {novel:,} novel {noun}, which may be of no class." * bool(novel),
        DRAW_ONE,
    )
