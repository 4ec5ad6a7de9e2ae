"""The precision and recall that an audit proves on a season, or else a warning of drift."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bcn_keras.common.batches import stacked
from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.inference.calibration import HeldOut
from bcn_keras.inference.decision import Decision, Prediction
from bcn_keras.inference.novelty import MIN_KNOWN_SHARE_KEPT
from bcn_keras.inference.recall import ClassScores, RecallLimit, wanted_recalls
from bcn_keras.inference.trade_off import TradeOff, describe_offers, effective_units, lower_bound
from bcn_keras.readers.corrections import CANNOT_TELL
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season.audit import Audit
from bcn_keras.season.subjects import Subject, pictures_of

MIN_ANSWERS_FOR_DRIFT = 30  # Fewer tell nothing of a season.
# How far a season may drift, beyond what chance explains, before there is a warning.
MAX_MIX_SHIFT = 0.15  # The share of the pictures that would have to change class.
MAX_MEAN_SCORE_FALL = 0.03


class _AuditedSubject(NamedTuple):
    """The model's evidence on one subject of an audit, beside the person's label.

    Attributes:
        logits: The logits, pooled over the subject's pictures.
        peak_scores: Each class's highest score in any of them.
        label: The index of the person's class, or -1 if they named none that the model knows.
        weight: How many of the season's subjects it stands for.
        is_always_unsure: Whether it is novel or its frames disagree, so that no score is enough.
        could_not_tell: Whether the person could not tell its class.
        photo_digest: The digest of its first photo.
    """

    logits: np.ndarray
    peak_scores: np.ndarray
    label: int
    weight: float
    is_always_unsure: bool
    could_not_tell: bool
    photo_digest: str


def fit_decision_to_audit(
    run: StoredRun,
    audit: Audit,
    subjects: Sequence[Subject],
    precision: float,
    min_recall: str | None,
) -> tuple[Decision, str]:
    """Fits the thresholds for a target precision, and for any `--min_recall`, on the audit.

    Returns:
        The run's decision with those thresholds, and what the audit shows, worded for the user.

    Raises:
        UserError: If the model can answer for none of the audit's subjects.
    """
    sample = _run_model_on_audit(run, audit, subjects)
    if not sample:
        raise UserError(f"--audited={audit.flag} labels nothing that the model can answer for.")
    trade_off = _trade_off_on(sample, run.decision)
    decision = dataclasses.replace(run.decision, trade_off=trade_off).at_precision(precision)
    summary = _describe_audit(
        trade_off,
        could_not_tell=np.array([subject.could_not_tell for subject in sample]),
        unsure_below=decision.thresholds.unsure_below,
        precision=precision,
        num_unlabelled=audit.num_unlabelled,
    )
    limits, findings = _fit_recall_limits(run, min_recall, sample, trade_off)
    return dataclasses.replace(decision, recall_limits=limits), "\n".join([summary, *findings])


def _fit_recall_limits(
    run: StoredRun, flag: str | None, sample: Sequence[_AuditedSubject], answers: TradeOff
) -> tuple[list[RecallLimit], list[str]]:
    """Fits the limits of `--min_recall`, or else the run's, and words what the audit shows.

    An audit that is too small to prove a recall may lower the run's own threshold, never raise it.
    """
    names = run.class_names
    wanted = wanted_recalls(
        run.record.flags["min_recall"] if flag is None else flag, run.record.vocabulary()
    )
    labels = np.array([subject.label for subject in sample])
    scores = np.array([subject.peak_scores for subject in sample])
    audited = ClassScores.of(scores, labels, answers.weights, answers.units)
    limits = audited.limits(wanted, names)

    thresholds = {names.index(limit.name): limit.threshold for limit in limits}
    unproven = {limit.name: limit.wanted for limit in limits if limit.proven < limit.wanted}
    if run.decision.class_scores:
        for usual in run.decision.class_scores.limits(unproven, names):
            label = names.index(usual.name)
            thresholds[label] = min(thresholds[label], usual.threshold)
    limits = [
        audited.limit_at(thresholds, names.index(name), name, recall)
        for name, recall in wanted.items()
    ]
    return limits, [limit.describe("the audit") for limit in limits]


def _run_model_on_audit(
    run: StoredRun, audit: Audit, subjects: Sequence[Subject]
) -> list[_AuditedSubject]:
    """Returns the evidence on each subject of the audit's sample that has a readable picture."""
    class_indices = {name: i for i, name in enumerate(run.class_names)}
    sampled_subjects = [
        subject
        for subject in audit.without_discards(subjects)
        if audit.label_of(subject) is not None and not audit.is_settled(subject)
    ]
    outputs = run.outputs(pictures_of(sampled_subjects), "Auditing")
    sample = []
    for subject in sampled_subjects:
        subject_outputs = itertools.islice(outputs, len(subject))
        readable_outputs = [output for output in subject_outputs if isinstance(output, dict)]
        if not readable_outputs:
            continue
        evidence = run.decision.evidence(stacked(readable_outputs))
        pooled = evidence.pooled()
        label = audit.label_of(subject)
        sample.append(
            _AuditedSubject(
                logits=pooled.logits[0],
                peak_scores=run.decision.peak_scores(evidence),
                label=class_indices.get(label or "", -1),
                weight=audit.weight_of(subject),
                is_always_unsure=pooled.novel[0] or run.decision.is_disputed(evidence),
                could_not_tell=label == CANNOT_TELL,
                photo_digest=subject[0].digest,
            )
        )
    return sample


def _trade_off_on(sample: Sequence[_AuditedSubject], decision: Decision) -> TradeOff:
    """Scores the audit's answers as held-out ones, from which thresholds can be fitted."""
    logits = np.array([subject.logits for subject in sample])
    labels = np.array([subject.label for subject in sample])
    weights = np.array([subject.weight for subject in sample])
    held_out = HeldOut(logits, labels, weights / weights.sum())
    # Copies of a photo, and its boxes, share their mistakes. So they count as one unit.
    _, units = np.unique([subject.photo_digest for subject in sample], return_inverse=True)
    trade_off = TradeOff.of(held_out, units, decision.temperature, decision.hierarchy)
    is_always_unsure = np.array([subject.is_always_unsure for subject in sample])
    trade_off.scores[is_always_unsure, 0] = -1  # No threshold makes them sure.
    return trade_off


def _describe_audit(
    answers: TradeOff,
    could_not_tell: np.ndarray,
    unsure_below: float,
    precision: float,
    num_unlabelled: int,
) -> str:
    """Words what an audit shows, and whether more labels would help.

    Args:
        answers: The model's answers on the audit.
        could_not_tell: For each answer, whether the person could not tell the class.
        unsure_below: The confidence threshold that was fitted.
        precision: The target precision.
        num_unlabelled: How many of the season's pictures could still be added to the audit.
    """
    overall = _describe_precision(answers, could_not_tell)
    sentences = [f"Of the audit's {len(answers.weights):,} answers, {overall} are right."]
    if could_not_tell.any():
        sentences.append(
            f"The {could_not_tell.sum():,} that you could not tell count as wrong, except in the "
            "upper end of an interval."
        )

    is_sure = answers.scores[:, 0] >= unsure_below
    if is_sure.any():
        sure_precision = _describe_precision(answers.take(is_sure), could_not_tell[is_sure])
        sentences.append(
            f"The {is_sure.sum():,} that score {unsure_below:.3f} or more are sure, and their "
            f"precision is {sure_precision}."
        )
    else:
        sentences.append(
            f"It proves a precision of {precision:.0%} for no score, so no answer is sure."
        )

    outlook = answers.outlook(precision, num_unlabelled)
    if outlook:
        sentences.append(
            f"With about {outlook.labels:,} more pictures in the audit, "
            f"{outlook.coverage:.0%} of the answers could be sure."
        )
    sentences.append(describe_offers(answers.offers(precision)))
    return " ".join(filter(None, sentences))


def _describe_precision(answers: TradeOff, could_not_tell: np.ndarray) -> str:
    """Words the share of the answers that are right, with its 90% interval.

    An answer that the person could not judge counts as wrong, except in the interval's upper end.
    """
    weights = answers.weights / answers.weights.sum()
    num_units = effective_units(weights, answers.units)
    is_right = answers.right[:, 0]
    is_wrong = ~is_right & ~could_not_tell
    low = lower_bound(weights @ is_right, num_units, 0.95) if is_right.any() else 0
    high = 1 - lower_bound(weights @ is_wrong, num_units, 0.95) if is_wrong.any() else 1
    return f"{weights @ is_right:.1%} (90% interval {low:.1%} to {high:.1%})"


def warn_of_drift(run: StoredRun, answers: Sequence[Prediction], consequence: str) -> None:
    """Warns if a season differs from the training pictures beyond chance.

    Args:
        run: The run that gave the answers.
        answers: The model's answers, without errors and without a person's labels.
        consequence: What the drift means for the user, as a clause that can follow "So".
    """
    if len(answers) < MIN_ANSWERS_FOR_DRIFT:
        return
    descriptions = [
        _describe_class_mix_drift(run, answers),
        _describe_score_drift(run, answers),
        _describe_novelty_drift(answers),
    ]
    differences = [description for description in descriptions if description]
    if differences:
        log.warning(
            "These pictures differ from the training pictures: %s. So %s.",
            "; ".join(differences),
            consequence,
        )


def _describe_class_mix_drift(run: StoredRun, answers: Sequence[Prediction]) -> str | None:
    """Words how the mix of predicted classes is unusual, or returns `None` if it is not."""
    class_counts = np.array(run.record.class_counts)
    if not class_counts.any():
        return None
    num_classes = len(class_counts)
    class_indices = {name: i for i, name in enumerate(run.class_names)}
    predicted = [class_indices[answer.labels[0]] for answer in answers]
    mix = np.bincount(predicted, minlength=num_classes) / len(answers)

    training_mix = class_counts / class_counts.sum()
    usual_mixes = [training_mix]
    if run.record.flags["goal"] == "balanced":  # Such a run is measured on an even mix.
        usual_mixes.append(np.ones(num_classes) / num_classes)
    if not all(_mix_shift(mix, usual, len(answers)) > MAX_MIX_SHIFT for usual in usual_mixes):
        return None
    most_grown = int((mix - training_mix).argmax())
    return (
        f"their mix of classes is another, with {mix[most_grown]:.0%} "
        f"{run.class_names[most_grown]} where training had {training_mix[most_grown]:.0%}"
    )


def _mix_shift(mix: np.ndarray, usual_mix: np.ndarray, num_answers: int) -> float:
    """Returns the share of the answers that would have to change class to give `usual_mix`.

    It takes off the share that chance explains, going by samples of the same size from `usual_mix`.
    """
    sampled_mixes = np.random.default_rng(0).multinomial(num_answers, usual_mix, 100) / num_answers
    distance = np.abs(mix - usual_mix).sum()
    distance_by_chance = np.quantile(np.abs(sampled_mixes - usual_mix).sum(axis=1), 0.9)
    return (distance - distance_by_chance) / 2


def _describe_score_drift(run: StoredRun, answers: Sequence[Prediction]) -> str | None:
    """Words how the scores are lower than on held-out pictures, or returns `None` if not."""
    held_out = run.decision.trade_off
    if not held_out:
        return None
    scores = np.array([answer.score for answer in answers])
    held_out_scores = held_out.scores[:, 0]
    expected = min(held_out_scores.mean(), held_out.weights @ held_out_scores)
    variance = scores.var() / len(scores) + held_out_scores.var() / len(held_out_scores)
    if expected - scores.mean() > MAX_MEAN_SCORE_FALL + 2 * np.sqrt(variance):
        return f"their mean score is {scores.mean():.2f}, where it was {expected:.2f}"
    return None


def _describe_novelty_drift(answers: Sequence[Prediction]) -> str | None:
    """Words the share of novel answers if it is over twice the usual, or else returns `None`."""
    novel_share = np.mean([bool(answer.novel) for answer in answers])
    usual_share = 1 - MIN_KNOWN_SHARE_KEPT
    if lower_bound(novel_share, len(answers)) > 2 * usual_share:
        return f"{novel_share:.0%} are novel, where {usual_share:.0%} is usual"
    return None
