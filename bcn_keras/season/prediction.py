"""The `predict` command's job."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from bcn_keras.common.console import log
from bcn_keras.common.outputs import require_replaceable
from bcn_keras.common.spreadsheets import FORMULA_STARTS, as_read, resuming_rows
from bcn_keras.common.stamps import stamp
from bcn_keras.dataset.identity import with_digests
from bcn_keras.images.boxes import box_text
from bcn_keras.inference.decision import Decision, Prediction
from bcn_keras.readers.corrections import files_in
from bcn_keras.readers.unlabelled import list_images, named_in
from bcn_keras.reports.columns import ranked_cells, ranked_columns
from bcn_keras.runs import cached_outputs
from bcn_keras.runs.stored_run import StoredRun, answered
from bcn_keras.season import sidecars, sorting
from bcn_keras.season.audit import DRAW_ONE, Audit
from bcn_keras.season.audited_precision import audited_decision, warn_of_drift
from bcn_keras.season.decided import decided_among
from bcn_keras.season.forecast import with_forecast
from bcn_keras.season.options import PredictOptions
from bcn_keras.season.subjects import (
    Subject,
    group_of,
    label_among,
    subjects_among,
    without_discards,
)

VERDICTS = ("unsure", "error", "novel", "parent", "parent_score")


def predict(run: StoredRun, options: PredictOptions) -> None:
    """A stopped job goes on, for as long as its model, pictures and labels are the same."""
    output, root = Path(options.output).expanduser(), options.pictures.image_root
    pictures = list_images(options.pictures, options.subjects.group_column)
    labels = [*files_in(options.audited or ""), *files_in(options.corrections or "")]
    require_replaceable([output], [*named_in(options.pictures), *map(str, labels)])
    if options.sort_into:
        sorting.require_apart(options.sort_into, named_in(options.pictures))
    pictures = with_digests(pictures) if labels else pictures
    decided = decided_among(pictures, run, options.corrections, root)
    subjects = without_discards(subjects_among(pictures, options.subjects), decided)
    audit = options.audited and Audit.read(run, options.audited, pictures, root)
    if audit:
        precision = options.target_precision
        precision = run.record.flags["target_precision"] if precision is None else precision
        decision, findings = audited_decision(run, audit, subjects, precision)
    else:
        decision, findings = run.decision.at_precision(options.target_precision), ""

    table = _PredictionRows(run, options, subjects, decided)
    job = hashlib.sha256(repr((run.record, table.header, decision.thresholds, decided)).encode())
    for subject in subjects:
        job.update(repr(subject).encode() + b"".join(stamp(each.path) for each in subject))
    with resuming_rows(output, table.header, job.hexdigest()[:12]) as (write, done):
        if done:
            log.info("Going on after the %d rows that have their answers.", len(done))
        answers = list(map(table.as_answer, done))
        for answer, row in table.rows(decision, len(done)):
            write(row)
            answers.append(answer)
        if audit and not audit.is_drawn:
            audit.require_typical(subjects, _models_scores(run, subjects, answers))

    _tell_tally(output, answers, run.record.knows_novel)
    if audit:
        log.info("%s", findings)
    else:
        models = [answer for answer in answers if answer.scores]
        warn_of_drift(run, models, "the sure answers may be right less often than in the report")
        log.info("No precision is promised for these pictures without an audit. %s", DRAW_ONE)
    # A frame that a person has decided on keeps that, whatever its burst is.
    decisions = [(x.path, decided[x.key]) for x in pictures if x.key in decided]
    guesses = [
        (picture.path, answer)
        for subject, answer in zip(subjects, answers, strict=True)
        for picture in subject
        if picture.key not in decided
    ]
    if options.sort_into:
        filed = guesses + [(path, _as_answer(path, label)) for path, label in decisions]
        sorting.sort_into(Path(options.sort_into).expanduser(), filed, options.copy)
    if options.xmp:
        sidecars.write_keywords(guesses, decisions)


def _models_scores(
    run: StoredRun, subjects: list[Subject], answers: list[Prediction]
) -> list[float | None]:
    """Gives the model's score for each subject, even where a person's label has gone before it."""
    rows = [row for row, answer in enumerate(answers) if not (answer.scores or answer.error)]
    decided, scores = [subjects[row] for row in rows], [answer.score for answer in answers]
    if decided:
        outputs = cached_outputs.outputs(
            run, [x for subject in decided for x in subject], "Auditing"
        )
        for row, answer in zip(rows, answered(decided, outputs, run.decision, 1), strict=True):
            scores[row] = answer.score
    return scores


def _as_answer(path: str, label: str) -> Prediction:
    """Gives a person's label, or a discard's empty one, as an answer with no score."""
    return Prediction(path, (label,) if label else (), unsure=False)


class _PredictionRows:
    """The output's rows. The answers that it gives back hold the first label alone."""

    def __init__(
        self,
        run: StoredRun,
        options: PredictOptions,
        subjects: list[Subject],
        decided: dict[str, str],
    ) -> None:
        self.run, self.subjects, self.decided = run, subjects, decided
        self.top_k = min(options.top_k, len(run.class_names))
        self.is_here = Path(options.output).expanduser().parent.resolve() == Path.cwd()
        has_boxes = any(subject[0].box for subject in subjects)
        self.extras = ["group", "pictures"] if options.subjects.are_grouped else ["box"] * has_boxes
        self.extras += ["labelled_by"] * bool(options.corrections)
        self.header = ["path", *ranked_columns(self.top_k), *VERDICTS, *self.extras]

    def rows(self, decision: Decision, start: int) -> Iterator[tuple[Prediction, list[object]]]:
        left = self.subjects[start:]
        asked = [subject for subject in left if label_among(self.decided, subject) is None]
        pictures = [each for subject in asked for each in subject]
        outputs = with_forecast(
            cached_outputs.outputs(self.run, pictures, "Predicting"), self.run, pictures
        )
        answers = answered(asked, outputs, decision, self.top_k)
        for subject in left:
            if (label := label_among(self.decided, subject)) is None:
                answer = next(answers)
                cells = ranked_cells(answer.labels, answer.scores)
            else:
                answer = _as_answer(subject[0].path, label)
                cells = [label]
            about = {
                "group": group_of(subject[0]),
                "pictures": len(subject),
                "box": box_text(subject[0].box),
                "labelled_by": "person" if label is not None else "model" * bool(answer.labels),
            }
            row: list[object] = [self._listed(answer.path), *cells]
            row += [None] * (2 * self.top_k - len(cells))
            row += [*(getattr(answer, name) for name in VERDICTS), *map(about.get, self.extras)]
            first = answer.labels[:1], answer.scores[:1]
            yield Prediction("", *first, answer.unsure, answer.error, answer.novel), row
        next(answers, None)  # Ends its progress bar, and lets it give its warnings.

    def as_answer(self, row: list[str]) -> Prediction:
        """Of a row that a stopped job has written."""
        cells = dict(zip(self.header, row, strict=True))
        labels = (as_read(cells["label"]),) if cells["label"] else ()
        scores = (float(cells["score"]),) if cells["score"] else ()
        unsure, novel = (cells[name] == "true" for name in ("unsure", "novel"))
        return Prediction("", labels, scores, unsure, cells["error"] or None, novel)

    def _listed(self, path: str) -> str:
        """A list's paths count from its own folder, and must not look like formulas."""
        is_plain = self.is_here and not path.lstrip(" ").startswith(FORMULA_STARTS)
        return path if is_plain else os.path.abspath(path)


def _tell_tally(output: Path, answers: list[Prediction], knows_novel: bool) -> None:
    def kind(answer: Prediction) -> str:
        if not answer.scores:
            return "error" if answer.error else "person"
        return "novel" if answer.novel else "unsure" if answer.unsure else "sure"

    tally = Counter(map(kind, answers))
    log.info(
        "Wrote %s: %s%d sure answers, %d unsure%s, and %d rows with an error.",
        *(output, f"{tally['person']} decisions of yours, " * bool(tally["person"])),
        *(tally["sure"], tally["unsure"] + tally["novel"]),
        *(f" ({tally['novel']} of them novel)" * knows_novel, tally["error"]),
    )
