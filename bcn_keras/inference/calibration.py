"""Turning logits into probabilities that can be trusted, and into thresholds for a precision."""

import warnings
from typing import NamedTuple, Self

import numpy as np
import scipy.optimize
import scipy.special

from bcn_keras.errors import UserError
from bcn_keras.inference.hierarchy import Hierarchy

LOG_TEMPERATURES = (-7.0, 7.0)

LOWEST_PARENT_SCORE = 0.5


class HeldOut(NamedTuple):
    """Logits of pictures that the model did not train on. The weights sum to one."""

    logits: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    rows: np.ndarray | None = None  # Where they stand in the training split, if they are of it.

    def accuracy(self) -> float:
        return float(self.weights @ (self.logits.argmax(axis=1) == self.labels))

    def squared_errors(self) -> np.ndarray:
        """Each picture's, once calibrated. Their mean is the Brier score."""
        errors = scipy.special.softmax(self.logits / fit_temperature(self), axis=1)
        errors[np.arange(len(errors)), self.labels] -= 1
        return np.square(errors).sum(axis=1)


def fit_temperature(held_out: HeldOut) -> float:
    """The T for which softmax(logits / T) has the least weighted cross-entropy."""
    logits, labels, weights, _ = held_out
    # Platt's smoothed targets: n right answers out of n do not justify certainty.
    doubt = 1 / (len(labels) + 2)
    targets = (1 - doubt) * logits[np.arange(len(labels)), labels] + doubt * logits.mean(axis=1)
    peaks = logits.max(axis=1)
    centred = logits - peaks[:, None]

    def cross_entropy(log_temperature: float) -> float:
        logit_scale = float(np.exp(-log_temperature))
        totals = np.exp(centred * logit_scale).sum(axis=1)
        return weights @ (np.log(totals) + (peaks - targets) * logit_scale)

    best = scipy.optimize.minimize_scalar(
        cross_entropy, bounds=LOG_TEMPERATURES, method="bounded", options={"xatol": 1e-3}
    )
    return float(np.exp(best.x))


def require_finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise UserError("The model's outputs are NaN or infinite. Lower --learning_rate.")
    return logits


class Thresholds(NamedTuple):
    """The scores that a class must reach, a parent in its place, and a novel picture's parent."""

    unsure_below: float
    parent_from: float
    novel_parent_from: float


class TradeOff(NamedTuple):
    """Held-out answers, kept so that any precision can be asked for later.

    Attributes:
        scores: (pictures, 1 + levels): the best class's, and then its parents' from the nearest up.
        right: Whether each of those is true.
        weights: Each picture's. They sum to one.
    """

    scores: np.ndarray
    right: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, held_out: HeldOut, temperature: float, hierarchy: Hierarchy) -> Self:
        probabilities = scipy.special.softmax(held_out.logits / temperature, axis=1)
        answers, labels = held_out.logits.argmax(axis=1), held_out.labels
        scores = probabilities.max(axis=1), list(map(hierarchy.scores, probabilities))
        right = answers == labels, hierarchy.are_right(answers, labels)
        return cls(np.column_stack(scores), np.column_stack(right), held_out.weights)

    def thresholds(self, precision: float) -> Thresholds:
        """The lowest scores from which up the answers have that precision. 1 if none does."""
        scores, precisions = precision_curve(self.scores[:, 0], self.right[:, 0], self.weights)
        reached = np.flatnonzero(precisions >= precision)
        unsure_below = float(scores[reached[0]]) if len(reached) else 1.0
        # Among the unsure alone, or the parents of the sure answers would carry them.
        unsure = TradeOff(*(part[self.scores[:, 0] < unsure_below] for part in self))
        candidates = sorted({*np.arange(LOWEST_PARENT_SCORE, 1, 0.01).round(2).tolist(), precision})
        enough = (score for score in candidates if unsure._parents_reach(precision, score))
        parent_from = next(enough, 1.0)
        # The held-out pictures are of known classes, so for a new one they earn no lower score.
        return Thresholds(unsure_below, parent_from, max(parent_from, precision))

    def _parents_reach(self, precision: float, least: float) -> bool:
        reaching = self.scores[:, 1:] >= least
        lowest = reaching & (reaching.cumsum(axis=1) == 1)
        given = lowest.any(axis=1)
        right = (lowest & self.right[:, 1:]).any(axis=1)
        # A score below the precision needs evidence: it must hold with one more mistake.
        if not given.any():
            return least >= precision
        doubt = (least < precision) * self.weights[given].mean()
        return bool(self.weights @ right >= precision * (self.weights @ given + doubt))


def precision_curve(
    scores: np.ndarray, right: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each score from the lowest up, and the precision of the answers that reach it."""
    from sklearn.metrics import precision_recall_curve  # It takes a second, and few jobs need it.

    with warnings.catch_warnings(action="ignore"):  # Of no right answer at all.
        precisions, _, lowest = precision_recall_curve(right, scores, sample_weight=weights)
    return lowest, precisions[:-1]
