"""Judging a candidate by its held-out scores, and choosing among candidates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.metrics.calibration import HeldOut, fit_temperature
from bcn_keras.metrics.selection import simplest_of_the_best
from bcn_keras.ops.class_weights import log_prior
from bcn_keras.probe.candidates import Candidate


class Mix(NamedTuple):
    """logits = logit_scale · scores + names_weight · cosines − correction · log prior."""

    logit_scale: float
    names_weight: float = 0.0
    correction: float = 0.0

    def logits(
        self, scores: np.ndarray, cosines: np.ndarray | float, counts: np.ndarray
    ) -> np.ndarray:
        known = self.names_weight * cosines - self.correction * log_prior(counts)
        return (self.logit_scale * scores + known).astype(np.float32)


class Trial(NamedTuple):
    """A candidate's held-out logits, and each picture's squared error once they are calibrated.

    The mean of those is the Brier score. It follows accuracy closely, and on a few hundred
    pictures is much less noisy.
    """

    candidate: Candidate
    mix: Mix
    held_out: HeldOut
    errors: np.ndarray

    @property
    def brier_score(self) -> float:
        return float(self.held_out.weights @ self.errors)

    @property
    def flags(self) -> dict[str, Any]:
        names = {"names_weight": self.mix.names_weight} if self.mix.names_weight else {}
        return self.candidate.flags | names | {"prior_correction": self.mix.correction}


def judge(
    candidate: Candidate,
    scores: HeldOut,
    cosines: np.ndarray | float,
    counts: np.ndarray,
    corrections: Sequence[float],
    is_balanced: bool,
) -> Trial:
    """The candidate at its best weight of the names, and then at its best prior correction."""
    # Least squares gives no logits until its scores are scaled.
    start = Mix(1 / fit_temperature(scores) if candidate.solver == "ridge" else 1.0)
    if not is_balanced:  # By the counts, since a sample's own frequencies are flatter.
        weights = scores.weights * counts[scores.labels]
        scores = scores._replace(weights=weights / weights.sum())

    def trial(mix: Mix) -> Trial:
        held_out = scores._replace(logits=mix.logits(scores.logits, cosines, counts))
        return Trial(candidate, mix, held_out, held_out.squared_errors(fit_temperature(held_out)))

    first, *others = sorted(corrections, key=abs)
    named = [
        trial(start._replace(names_weight=w, correction=first)) for w in candidate.names_weights
    ]
    # Names that do not clearly help are left out: they may be codes, or wrong.
    costs = [each.mix.names_weight > 0 for each in named]
    best = named[simplest_of_the_best([each.errors for each in named], costs, scores.weights)]
    corrected = [trial(best.mix._replace(correction=correction)) for correction in others]
    return min([best, *corrected], key=lambda each: each.brier_score)


def choose(trials: Sequence[Trial], prefers_simple: bool) -> int:
    """The place of the best, or of a simpler head that ties with it."""
    costs = [prefers_simple * each.candidate.second_order_parts for each in trials]
    return simplest_of_the_best([each.errors for each in trials], costs, trials[0].held_out.weights)
