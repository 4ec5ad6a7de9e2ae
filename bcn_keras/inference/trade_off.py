"""Which scores count as sure: those for which held-out answers prove the precision asked for.

A few hundred answers often reach a precision by luck. So it is their lower confidence bound that
must reach it, at the number of independent units that they are worth.
"""

from typing import NamedTuple, Self

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

from bcn_keras.inference.calibration import HeldOut
from bcn_keras.inference.hierarchy import Hierarchy

NEVER = 2.0  # No score reaches it, whereas a score can be rounded to 1.
# Of the bound at one score. All scores are tried, so the lowest that passes holds less often:
# at 0.95, in under nine runs of ten on a steep long tail.
CONFIDENCE = 0.98
LOWEST_PARENT_SCORE = 0.5
GROWTHS = (1.25, 1.5, 2, 3, 5, 10)  # Of the labels.
WORTH_SAYING = 0.05  # A gain in coverage.


class Thresholds(NamedTuple):
    """The scores that a class must reach, a parent in its place, and a novel picture's parent."""

    unsure_below: float = NEVER
    parent_from: float = NEVER
    novel_parent_from: float = NEVER


class Outlook(NamedTuple):
    """`labels` more, and as much accuracy, would raise the share that is sure to `coverage`."""

    labels: int
    coverage: float


class TradeOff(NamedTuple):
    """Held-out answers, kept so that any precision can be asked for later.

    Attributes:
        scores: (pictures, 1 + levels): the best class's, and then its parents' from the nearest up.
        right: Whether each of those is true.
        weights: Each picture's. They sum to one.
        units: Each picture's. Those of one unit, such as a burst, share their mistakes.
    """

    scores: np.ndarray
    right: np.ndarray
    weights: np.ndarray
    units: np.ndarray

    @classmethod
    def of(
        cls, held_out: HeldOut, units: np.ndarray, temperature: float, hierarchy: Hierarchy
    ) -> Self:
        """A label of -1 is of no class that the model knows."""
        probabilities = scipy.special.softmax(held_out.logits / temperature, axis=1)
        answers, labels = held_out.logits.argmax(axis=1), held_out.labels
        scores = probabilities.max(axis=1), list(map(hierarchy.scores, probabilities))
        right = np.column_stack([answers == labels, hierarchy.are_right(answers, labels)])
        return cls(np.column_stack(scores), right & (labels >= 0)[:, None], held_out.weights, units)

    def take(self, rows: np.ndarray) -> "TradeOff":
        return TradeOff(*(part[rows] for part in self))

    def thresholds(self, precision: float) -> Thresholds:
        unsure_below = self._lowest_sure_score(precision)
        # Among the unsure alone, or the parents of the sure answers would carry them.
        unsure = self.take(self.scores[:, 0] < unsure_below)
        candidates = sorted({*np.arange(LOWEST_PARENT_SCORE, 1, 0.01).round(2).tolist(), precision})
        enough = (score for score in candidates if unsure._parents_reach(precision, score))
        parent_from = next(enough, NEVER)
        # The held-out pictures are of known classes, so for a new one they earn no lower score.
        return Thresholds(unsure_below, parent_from, max(parent_from, precision))

    def coverage(self, precision: float, growth: float = 1) -> float:
        """Gives the share of the answers that would be sure with `growth` times the labels."""
        is_sure = self.scores[:, 0] >= self._lowest_sure_score(precision, growth)
        return float(self.weights @ is_sure)

    def outlook(self, precision: float, unlabelled: float = np.inf) -> Outlook | None:
        """Says how many more labels would help, if there are so many `unlabelled` pictures.

        It is `None` unless it is the evidence that is short, and not the model's accuracy.
        """
        count, now = len(self.weights), self.coverage(precision)
        more = {int(min(np.ceil(count * (growth - 1)), unlabelled)) for growth in GROWTHS}
        outlooks = [Outlook(n, self.coverage(precision, 1 + n / count)) for n in sorted(more)]
        gain = outlooks[-1].coverage - now
        if gain < WORTH_SAYING:
            return None
        return next(each for each in outlooks if each.coverage - now >= 0.8 * gain)

    def _lowest_sure_score(self, precision: float, growth: float = 1) -> float:
        curve = precision_curve(self.scores[:, 0], self.right[:, 0], self.weights, self.units)
        is_proven = lower_bound(curve.precisions, growth * curve.units) >= precision
        return float(
            curve.scores[is_proven & (curve.scores >= floor(precision))].min(initial=NEVER)
        )

    def _parents_reach(self, precision: float, least: float) -> bool:
        reaching = self.scores[:, 1:] >= least
        lowest = reaching & (reaching.cumsum(axis=1) == 1)
        if not (given := lowest.any(axis=1)).any():
            return least >= precision
        weights = self.weights[given] / self.weights[given].sum()
        share = weights @ (lowest & self.right[:, 1:]).any(axis=1)[given]
        units = effective_units(weights, self.units[given])
        # A calibrated score vouches for as much precision as itself. A lower one needs proof.
        return bool((share if least >= precision else lower_bound(share, units)) >= precision)


def floor(precision: float) -> float:
    """No sure answer is over four times as likely to be wrong as is allowed on average."""
    return max(1 - 4 * (1 - precision), min(precision, 0.5))


def lower_bound(
    share: ArrayLike, count: np.ndarray | float, confidence: float = CONFIDENCE
) -> np.ndarray:
    """Jeffreys's, for a share of so many independent trials."""
    share = np.clip(share, 0, 1)
    return scipy.special.betaincinv(share * count + 0.5, (1 - share) * count + 0.5, 1 - confidence)


def effective_units(weights: np.ndarray, units: np.ndarray) -> float:
    """How many independent pictures of equal weight some are worth (Kish's number)."""
    return weights.sum() ** 2 / np.square(np.bincount(units, weights)).sum()


class Curve(NamedTuple):
    """For each score from the highest down, of the answers that reach it.

    Attributes:
        coverages: Their total weight.
        units: Their `effective_units`.
    """

    scores: np.ndarray
    coverages: np.ndarray
    precisions: np.ndarray
    units: np.ndarray


def precision_curve(
    scores: np.ndarray, right: np.ndarray, weights: np.ndarray, units: np.ndarray
) -> Curve:
    order = np.argsort(-scores, kind="stable")
    scores, right, weights, units = (each[order] for each in (scores, right, weights, units))
    # The weight that each picture's unit has gathered before it.
    by_unit, earlier = np.argsort(units, kind="stable"), np.empty(len(order))
    before = weights[by_unit].cumsum() - weights[by_unit]
    earlier[by_unit] = before - before[np.searchsorted(units[by_unit], units[by_unit])]
    totals, squares = weights.cumsum(), (weights * (weights + 2 * earlier)).cumsum()
    curve = scores, totals, (weights * right).cumsum() / totals, totals**2 / squares
    is_last_of_its_score = np.diff(scores, append=-np.inf) < 0
    return Curve(*(each[is_last_of_its_score] for each in curve))
