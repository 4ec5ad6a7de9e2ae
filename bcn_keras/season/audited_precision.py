"""What can be said of the precision on a season: what an audit proves, or else how it differs."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from bcn_keras.common.batches import stacked
from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.inference.calibration import HeldOut
from bcn_keras.inference.decision import Decision, Prediction
from bcn_keras.inference.novelty import KEPT
from bcn_keras.inference.trade_off import TradeOff, effective_units, lower_bound
from bcn_keras.readers.corrections import CANNOT_TELL
from bcn_keras.runs import cached_outputs
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.season.audit import Audit
from bcn_keras.season.subjects import Subject

FEWEST = 30  # Answers, to tell anything of a season.
# Beyond chance: the share that would have to change class, and a fall in the mean score.
OTHER_MIX, LOWER_SCORES = 0.15, 0.03


def audited_decision(
    run: StoredRun, audit: Audit, subjects: Sequence[Subject], precision: float
) -> tuple[Decision, str]:
    """The run's, with thresholds from the audit alone, and what that shows, in words."""
    decision, numbers = run.decision, {name: i for i, name in enumerate(run.class_names)}
    subjects = audit.without_discards(subjects)
    sample = [x for x in subjects if audit.label_of(x) is not None and not audit.is_settled(x)]
    outputs, rows = (
        cached_outputs.outputs(run, [each for x in sample for each in x], "Auditing"),
        [],
    )
    for subject in sample:
        if good := [x for x in itertools.islice(outputs, len(subject)) if isinstance(x, dict)]:
            pooled = (evidence := decision.evidence(stacked(good))).pooled()
            is_barred = pooled.novel[0] or decision.is_disputed(evidence)
            label = numbers.get(audit.label_of(subject) or "", -1)
            weight, photo = audit.weight_of(subject), subject[0].digest
            could_not_tell = audit.label_of(subject) == CANNOT_TELL
            rows.append((pooled.logits[0], label, weight, is_barred, could_not_tell, photo))
    if not rows:
        raise UserError(f"--audited={audit.flag} labels nothing that the model can answer for.")
    logits, labels, weights, is_barred, is_untold, photos = map(np.array, zip(*rows, strict=True))
    held_out = HeldOut(logits, labels, weights / weights.sum())
    units = np.unique(photos, return_inverse=True)[1]  # Copies, and boxes of one photo.
    answers = TradeOff.of(held_out, units, decision.temperature, decision.hierarchy)
    answers.scores[is_barred, 0] = -1  # No threshold makes them sure.
    decision = dataclasses.replace(decision, trade_off=answers).at_precision(precision)
    unsure_below = decision.thresholds.unsure_below
    return decision, _findings(answers, is_untold, unsure_below, precision, audit.unlabelled)


def _findings(
    answers: TradeOff, is_untold: np.ndarray, unsure_below: float, precision: float, unlabelled: int
) -> str:
    """Words what an audit shows. The season has so many `unlabelled` pictures left to add to it."""
    total, is_sure = len(answers.weights), answers.scores[:, 0] >= unsure_below
    text = f"Of the audit's {total:,} answers, {_precision_of(answers, is_untold)} are right. "
    if is_untold.any():
        text += (
            f"The {is_untold.sum():,} that you could not tell count as wrong, except in the upper "
            "end of an interval. "
        )
    if is_sure.any():
        text += (
            f"The {is_sure.sum():,} that score {unsure_below:.3f} or more are sure, and their "
            f"precision is {_precision_of(answers.take(is_sure), is_untold[is_sure])}."
        )
    else:
        text += f"It proves a precision of {precision:.0%} for no score, so no answer is sure."
    if outlook := answers.outlook(precision, unlabelled):
        return (
            f"{text} With about {outlook.labels:,} more pictures in the audit, "
            f"{outlook.coverage:.0%} of the answers could be sure."
        )
    return text if is_sure.any() else f"{text} A lower --target_precision may be proven."


def _precision_of(answers: TradeOff, is_untold: np.ndarray) -> str:
    weights, right = answers.weights / answers.weights.sum(), answers.right[:, 0]
    units, is_wrong = effective_units(weights, answers.units), ~right & ~is_untold
    low = lower_bound(weights @ right, units, 0.95) if right.any() else 0
    high = 1 - lower_bound(weights @ is_wrong, units, 0.95) if is_wrong.any() else 1
    return f"{weights @ right:.1%} (90% interval {low:.1%} to {high:.1%})"


def warn_of_drift(run: StoredRun, answers: Sequence[Prediction], consequence: str) -> None:
    """Says how a season differs from the training pictures, going by the model's own `answers`."""
    if len(answers) >= FEWEST and (differences := list(_differences(run, answers))):
        log.warning(
            "These pictures differ from the training pictures: %s. So %s.",
            *("; ".join(differences), consequence),
        )


def _differences(run: StoredRun, answers: Sequence[Prediction]) -> Iterator[str]:
    counts, total = np.array(run.record.class_counts), len(answers)
    numbers = {name: i for i, name in enumerate(run.class_names)}
    mix = np.bincount([numbers[each.labels[0]] for each in answers], minlength=len(counts)) / total
    # A run is measured on an even mix, and has learnt from its own.
    usual = [np.ones(len(counts))] * (run.record.flags["goal"] == "balanced") + [counts]
    if counts.any() and all(_moved(mix, x / x.sum(), total) > OTHER_MIX for x in usual):
        most = int((mix - counts / counts.sum()).argmax())
        yield (
            f"their mix of classes is another, with {mix[most]:.0%} {run.class_names[most]} where "
            f"training had {counts[most] / counts.sum():.0%}"
        )
    if held_out := run.decision.trade_off:
        scores, before = np.array([each.score for each in answers]), held_out.scores[:, 0]
        expected = min(before.mean(), held_out.weights @ before)
        error = np.sqrt(scores.var() / total + before.var() / len(before))
        if expected - scores.mean() > LOWER_SCORES + 2 * error:
            yield f"their mean score is {scores.mean():.2f}, where it was {expected:.2f}"
    if lower_bound(novel := np.mean([bool(x.novel) for x in answers]), total) > 2 * (1 - KEPT):
        yield f"{novel:.0%} are novel, where {1 - KEPT:.0%} is usual"


def _moved(mix: np.ndarray, usual: np.ndarray, total: int) -> float:
    """The share that would have to change class, less what it is for a sample of the `usual`."""
    samples = np.random.default_rng(0).multinomial(total, usual, 100) / total
    return (np.abs(mix - usual).sum() - np.quantile(np.abs(samples - usual).sum(axis=1), 0.9)) / 2
