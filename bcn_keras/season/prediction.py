"""The `predict` command's job: an answer for each picture, box or burst, in a CSV file."""

import dataclasses
import functools
import hashlib
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from bcn_keras.common.console import log
from bcn_keras.common.outputs import require_replaceable
from bcn_keras.common.parallel import for_each_file
from bcn_keras.common.spreadsheets import FORMULA_STARTS, resuming_rows, unescape_formula
from bcn_keras.common.stamps import stamp
from bcn_keras.dataset.identity import with_digests
from bcn_keras.dataset.table import Record
from bcn_keras.images.boxes import box_text
from bcn_keras.inference.decision import Decision, Prediction
from bcn_keras.inference.trade_off import describe_offers
from bcn_keras.readers.corrections import correction_files
from bcn_keras.readers.unlabelled import list_images, named_paths
from bcn_keras.reports.columns import ranked_cells, ranked_columns
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season import sidecars, sorting
from bcn_keras.season.audit import HOW_TO_DRAW_AUDIT, Audit
from bcn_keras.season.audited_precision import fit_decision_to_audit, warn_of_drift
from bcn_keras.season.decided import read_corrected_labels
from bcn_keras.season.forecast import with_forecast
from bcn_keras.season.options import PredictOptions
from bcn_keras.season.sharing import Answerer, run_on_devices
from bcn_keras.season.subjects import (
    Subject,
    group_into_subjects,
    group_of,
    majority_label,
    pictures_of,
    without_discards,
)

VERDICT_COLUMNS = ("unsure", "error", "novel", "parent", "parent_score")  # Fields of `Prediction`.


def predict(run: StoredRun, options: PredictOptions) -> None:
    """Labels a season's pictures, writes the answers as a CSV file, and files the photos if asked.

    A stopped job goes on where it was, for as long as its model, pictures and labels are the same.
    """
    pictures = list_images(options.pictures, options.subjects.group_column)
    run_on_devices(functools.partial(_predict, options, pictures), run, pictures, options.devices)


def _predict(
    options: PredictOptions, pictures: list[Record], run: StoredRun, answerer: Answerer
) -> None:
    """Does the work of `predict`, on the chief alone if there are several workers."""
    output = Path(options.output).expanduser()
    label_files = [
        *correction_files(options.audited or ""),
        *correction_files(options.corrections or ""),
    ]
    _require_safe_outputs(output, options, label_files)

    # What gets an answer, and what a person has said about it.
    image_root = options.pictures.image_root
    if label_files:  # A person's labels find their pictures by digest.
        pictures = with_digests(pictures)
    corrections = read_corrected_labels(run, options.corrections, pictures, image_root)
    subjects = without_discards(group_into_subjects(pictures, options.subjects), corrections)

    # Which scores are sure: an audit decides that, or else the run's held-out answers do.
    if options.audited:
        audit = Audit.read(run, options.audited, pictures, image_root)
        precision = _target_precision(run, options)
        decision, audit_summary = fit_decision_to_audit(
            run, audit, subjects, precision, options.min_recall
        )
    else:
        audit, audit_summary = None, ""
        decision = run.with_min_recall(options.min_recall).decision
        decision = decision.at_precision(options.target_precision)

    table = _PredictionTable(run, answerer, options, subjects, corrections)
    answers = _write_answers(output, table, decision, audit)

    _log_tally(output, answers, run.record.knows_novel)
    if audit:
        log.info("%s", audit_summary)
    else:
        _log_unaudited_caveats(run, decision, answers, options)
    _file_photos(options, pictures, subjects, _with_alarms_shown(answers, decision), corrections)


def _require_safe_outputs(output: Path, options: PredictOptions, label_files: list[Path]) -> None:
    """Checks that the CSV file may be written, and that `--sort_into` is a suitable folder."""
    named_images = named_paths(options.pictures)
    require_replaceable([output], [*named_images, *map(str, label_files)])
    if options.sort_into:
        sorting.require_outside_images(options.sort_into, named_images)


def _target_precision(run: StoredRun, options: PredictOptions) -> float:
    """Returns the precision that `--target_precision` asks for, or else the run's."""
    if options.target_precision is None:
        return run.record.flags["target_precision"]
    return options.target_precision


class _PredictionTable:
    """The header and rows of the output, with a row for each subject.

    Beside each row it gives a brief answer, which has no path and only two labels and scores.
    A large season's brief answers fit in memory.
    """

    def __init__(
        self,
        run: StoredRun,
        answerer: Answerer,
        options: PredictOptions,
        subjects: list[Subject],
        corrections: dict[str, str],
    ) -> None:
        self.run = run
        self.answerer = answerer
        self.subjects = subjects
        self.corrections = corrections
        self.top_k = min(options.top_k, len(run.class_names))
        self.is_in_working_folder = Path(options.output).expanduser().parent.resolve() == Path.cwd()

        self.extra_columns = []
        if options.subjects.are_grouped:
            self.extra_columns += ["group", "pictures"]
        elif any(subject[0].box for subject in subjects):
            self.extra_columns.append("box")
        if options.corrections:
            self.extra_columns.append("labelled_by")
        self.header = ["path", *ranked_columns(self.top_k), *VERDICT_COLUMNS, *self.extra_columns]

    def fingerprint(self, decision: Decision) -> str:
        """Hashes all that the rows depend on, so that only the same job resumes a stopped one."""
        rule = decision.thresholds, decision.recall_limits
        settings = (self.run.record, self.header, rule, self.corrections)
        hasher = hashlib.sha256(repr(settings).encode())
        for subject in self.subjects:
            hasher.update(repr(subject).encode())
        paths = [picture.path for picture in pictures_of(self.subjects)]
        hasher.update(b"".join(for_each_file(stamp, paths)))
        return hasher.hexdigest()[:12]

    def rows(self, decision: Decision, start: int) -> Iterator[tuple[Prediction, list[object]]]:
        """Yields the brief answer and the row of each subject from index `start` on.

        The model sees only the subjects that no person has labelled or discarded.
        """
        remaining = self.subjects[start:]
        uncorrected = [
            subject for subject in remaining if majority_label(self.corrections, subject) is None
        ]
        answers = self.answerer(uncorrected, self.top_k, decision)
        model_answers = with_forecast(answers, self.run, uncorrected)
        for subject in remaining:
            corrected_label = majority_label(self.corrections, subject)
            if corrected_label is None:
                answer = next(model_answers)
                label_cells = ranked_cells(answer.labels, answer.scores)
                labelled_by = "model" if answer.labels else ""
            else:
                answer = _human_answer(subject[0].path, corrected_label)
                label_cells = [corrected_label]
                labelled_by = "person"
            yield _brief_answer(answer), self._row(subject, answer, label_cells, labelled_by)
        next(model_answers, None)  # Ends its progress bar, and lets it give its warnings.

    def parse_row(self, row: list[str]) -> Prediction:
        """Returns the brief answer of a row that a stopped job has written."""
        cells = dict(zip(self.header, row, strict=True))
        labels, scores = ((cells[name], cells.get(f"{name}_2")) for name in ("label", "score"))
        return Prediction(
            path="",
            labels=tuple(unescape_formula(label) for label in labels if label),
            scores=tuple(float(score) for score in scores if score),
            unsure=cells["unsure"] == "true",
            error=cells["error"] or None,
            novel=cells["novel"] == "true",
        )

    def _row(
        self, subject: Subject, answer: Prediction, label_cells: Sequence[object], labelled_by: str
    ) -> list[object]:
        """Lays out one row. `label_cells` are its labels and scores in turn, and may be few."""
        num_empty_cells = 2 * self.top_k - len(label_cells)
        extra_cells = {
            "group": group_of(subject[0]),
            "pictures": len(subject),
            "box": box_text(subject[0].box),
            "labelled_by": labelled_by,
        }
        row: list[object] = [self._path_cell(answer.path), *label_cells]
        row += [None] * num_empty_cells
        row += [getattr(answer, column) for column in VERDICT_COLUMNS]
        row += [extra_cells[column] for column in self.extra_columns]
        return row

    def _path_cell(self, path: str) -> str:
        """Returns a path in a form that still leads to its picture when the output is read again.

        A list's paths count from its own folder, and must not look like spreadsheet formulas.
        """
        looks_like_formula = path.lstrip(" ").startswith(FORMULA_STARTS)
        if self.is_in_working_folder and not looks_like_formula:
            return path
        return os.path.abspath(path)


def _brief_answer(answer: Prediction) -> Prediction:
    """Keeps only what the summary and the filing of the photos need of an answer."""
    return Prediction(
        path="",
        labels=answer.labels[:2],
        scores=answer.scores[:2],
        unsure=answer.unsure,
        error=answer.error,
        novel=answer.novel,
    )


def _human_answer(path: str, label: str) -> Prediction:
    """Returns a person's label, or a discard's empty one, as a sure answer with no score."""
    return Prediction(path, labels=(label,) if label else (), unsure=False)


def _write_answers(
    output: Path, table: _PredictionTable, decision: Decision, audit: Audit | None
) -> list[Prediction]:
    """Writes the rows that a stopped job has not written, and returns every subject's brief answer.

    Raises:
        UserError: If the scores show that the audit is no random sample. No output appears then.
    """
    with resuming_rows(output, table.header, table.fingerprint(decision)) as (write, written_rows):
        if written_rows:
            log.info("Going on after the %d rows that have their answers.", len(written_rows))
        answers = [table.parse_row(row) for row in written_rows]
        for answer, row in table.rows(decision, start=len(written_rows)):
            write(row)
            answers.append(answer)
        if audit and not audit.is_drawn:
            scores = _model_scores(table.run, table.subjects, answers)
            audit.require_typical_scores(table.subjects, scores)
    return answers


def _model_scores(
    run: StoredRun, subjects: list[Subject], answers: list[Prediction]
) -> list[float | None]:
    """Returns the model's score for each subject, even where a person's label overrules it."""
    scores = [answer.score for answer in answers]
    corrected_rows = [row for row, answer in enumerate(answers) if _kind_of(answer) == "person"]
    if corrected_rows:
        corrected_subjects = [subjects[row] for row in corrected_rows]
        model_answers = run.answers(corrected_subjects, top_k=1, title="Auditing")
        for row, answer in zip(corrected_rows, model_answers, strict=True):
            scores[row] = answer.score
    return scores


def _kind_of(answer: Prediction) -> Literal["error", "person", "novel", "unsure", "sure"]:
    """Classifies an answer. One that has neither scores nor an error is a person's."""
    if not answer.scores:
        return "error" if answer.error else "person"
    if answer.novel:
        return "novel"
    return "unsure" if answer.unsure else "sure"


def _log_tally(output: Path, answers: list[Prediction], knows_novel: bool) -> None:
    """Says how many answers of each kind were written."""
    tally = Counter(_kind_of(answer) for answer in answers)
    person_note = f"{tally['person']} decisions of yours, " if tally["person"] else ""
    novel_note = f" ({tally['novel']} of them novel)" if knows_novel else ""
    log.info(
        "Wrote %s: %s%d sure answers, %d unsure%s, and %d rows with an error.",
        output,
        person_note,
        tally["sure"],
        tally["unsure"] + tally["novel"],
        novel_note,
        tally["error"],
    )


def _log_unaudited_caveats(
    run: StoredRun, decision: Decision, answers: list[Prediction], options: PredictOptions
) -> None:
    """Warns if the season is unlike the training pictures, and says what can be promised."""
    # A label of `--min_recall` would pass for drift. The best class is the next one then.
    if options.top_k > 1 or not decision.recall_limits:
        likeliest = [_by_score(answer) for answer in answers if answer.scores]
        warn_of_drift(run, likeliest, "the sure answers may be right less often than in the report")
    offers = (
        decision.trade_off.offers(_target_precision(run, options)) if decision.trade_off else []
    )
    if offers:
        log.info("%s", describe_offers(offers))
    promise = "No precision or recall" if decision.recall_limits else "No precision"
    log.info("%s is promised for these pictures without an audit. %s", promise, HOW_TO_DRAW_AUDIT)


def _by_score(answer: Prediction) -> Prediction:
    """Returns a brief answer with the class that has the higher score first."""
    if answer.scores[0] >= answer.scores[-1]:
        return answer
    return dataclasses.replace(answer, labels=answer.labels[::-1], scores=answer.scores[::-1])


def _with_alarms_shown(answers: list[Prediction], decision: Decision) -> list[Prediction]:
    """Lets a novel picture be filed under a class of `--min_recall`, or it would be missed."""
    watched = {limit.name for limit in decision.recall_limits}
    return [
        dataclasses.replace(answer, novel=False) if answer.label in watched else answer
        for answer in answers
    ]


def _file_photos(
    options: PredictOptions,
    pictures: list[Record],
    subjects: list[Subject],
    answers: list[Prediction],
    corrections: dict[str, str],
) -> None:
    """Sorts the photos into folders for `--sort_into`, and writes their keywords for `--xmp`.

    A frame that a person has decided on keeps that decision. The others get their subject's answer.
    """
    corrected_photos = [
        (picture.path, corrections[picture.key])
        for picture in pictures
        if picture.key in corrections
    ]
    answered_photos = [
        (picture.path, answer)
        for subject, answer in zip(subjects, answers, strict=True)
        for picture in subject
        if picture.key not in corrections
    ]
    if options.sort_into:
        human_answers = [(path, _human_answer(path, label)) for path, label in corrected_photos]
        folder = Path(options.sort_into).expanduser()
        sorting.sort_into(folder, answered_photos + human_answers, copies=options.copy)
    if options.xmp:
        sidecars.write_keywords(answered_photos, corrected_photos)
