"""A candidate's held-out predictions, and the best way to turn its scores into logits."""

from typing import NamedTuple

import numpy as np

from bcn_keras.common.options import Flags
from bcn_keras.dataset.table import picture_weights
from bcn_keras.inference.calibration import HeldOut, fit_temperature
from bcn_keras.ops.class_weights import log_prior
from bcn_keras.training.probe.paired_test import simplest_of_the_best
from bcn_keras.training.recipe.recipe import Blend, Candidate, Recipe, Ridge


class LogitMix(NamedTuple):
    """The formula for a solved head's logits, from its scores, the names and the class counts.

    logits = logit_scale · scores + names_weight · cosines − prior_correction · log prior
    """

    logit_scale: float
    names_weight: float = 0.0
    prior_correction: float = 0.0

    def logits(
        self, scores: np.ndarray, cosines: np.ndarray | float, counts: np.ndarray
    ) -> np.ndarray:
        """Applies the formula to the pictures' scores and their cosines with the classes' names."""
        offsets = self.names_weight * cosines - self.prior_correction * log_prior(counts)
        return (self.logit_scale * scores + offsets).astype(np.float32)


class Trial(NamedTuple):
    """The result of cross-validating one candidate.

    Attributes:
        held_out: Its logits for the pictures of the folds that it was not fitted on.
        errors: Each of those pictures' squared error, once the logits are calibrated.
    """

    candidate: Candidate
    mix: LogitMix
    held_out: HeldOut
    errors: np.ndarray

    @property
    def brier_score(self) -> float:
        """The mean squared error. It follows accuracy, and on few pictures is much less noisy."""
        return float(self.held_out.weights @ self.errors)

    def summary(self) -> Flags:
        """Returns its flags and its figures, for the run's record."""
        flags = dict(self.candidate.flags)
        if self.mix.names_weight:
            flags["names_weight"] = self.mix.names_weight
        flags["prior_correction"] = self.mix.prior_correction
        accuracy = self.held_out.accuracy()
        return {"flags": flags, "accuracy": accuracy, "brier_score": self.brier_score}


def best_mix(
    recipe: Recipe,
    candidate: Candidate,
    scores: HeldOut,
    cosines: np.ndarray | float,
    counts: np.ndarray,
) -> Trial:
    """Chooses the candidate's weight of the names, and then its prior correction.

    Args:
        recipe: Gives the goal, and the corrections to choose from.
        candidate: Gives the weights of the names to choose from.
        scores: The candidate's held-out scores, with all classes weighted alike.
        cosines: The cosines of the same pictures with the classes' names.
        counts: The number of training pictures in each class.
    """
    # Least squares gives no logits until its scores are scaled.
    scale = 1 / fit_temperature(scores) if isinstance(candidate.probe, Ridge | Blend) else 1.0
    if not recipe.is_balanced:  # By the counts, since a sample's own frequencies are flatter.
        weights = scores.weights * counts[scores.labels]
        scores = scores._replace(weights=weights / weights.sum())

    def trial_of(mix: LogitMix) -> Trial:
        held_out = scores._replace(logits=mix.logits(scores.logits, cosines, counts))
        return Trial(candidate, mix, held_out, held_out.squared_errors())

    corrections = recipe.open_choices.prior_corrections or (recipe.prior_correction,)
    mildest, *others = sorted(corrections, key=abs)
    by_weight = [trial_of(LogitMix(scale, weight, mildest)) for weight in candidate.names_weights]
    best = _best_names_weight(by_weight, prefers_names=recipe.relies_on_names)
    corrected = [trial_of(best.mix._replace(prior_correction=other)) for other in others]
    return min([best, *corrected], key=lambda trial: trial.brier_score)


def balanced_scores(scores: np.ndarray, labels: np.ndarray, rows: np.ndarray) -> HeldOut:
    """Pairs the `scores` of some `rows` with their labels, and weighs all classes alike."""
    return HeldOut(scores, labels[rows], picture_weights(labels[rows], balanced=True), rows)


def _best_names_weight(trials: list[Trial], prefers_names: bool) -> Trial:
    """Picks among trials that differ in their weight of the names.

    Names that do not clearly help are left out, since they may be codes, or wrong. But where some
    classes have nothing else, the names stay unless they clearly harm.
    """
    uses_names = [trial.mix.names_weight > 0 for trial in trials]
    costs = [0 if is_used == prefers_names else 1 for is_used in uses_names]
    errors = [trial.errors for trial in trials]
    return trials[simplest_of_the_best(errors, costs, trials[0].held_out.weights)]
