"""How many answers must be given up for the rest to have a precision."""

from typing import NamedTuple, Self

import numpy as np
import scipy.special

from bcn_keras.metrics.calibration import HeldOut
from bcn_keras.metrics.hierarchy import Hierarchy

LOWEST_PARENT_SCORE = 0.5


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
        scores, _, precisions = precision_curve(self.scores[:, 0], self.right[:, 0], self.weights)
        reached = np.flatnonzero(precisions >= precision)
        unsure_below = float(scores[reached[-1]]) if len(reached) else 1.0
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
        given, right = lowest.any(axis=1), (lowest & self.right[:, 1:]).any(axis=1)
        # A score below the precision needs evidence: it must hold with one more mistake.
        if not given.any():
            return least >= precision
        doubt = (least < precision) * self.weights[given].mean()
        return bool(self.weights @ right >= precision * (self.weights @ given + doubt))


def precision_curve(
    scores: np.ndarray, right: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The scores from the highest down, and the coverage and precision of those down to each."""
    order = np.argsort(-scores, kind="stable")
    coverage = np.cumsum(weights[order])
    return scores[order], coverage / coverage[-1], np.cumsum((weights * right)[order]) / coverage
