"""Confidence thresholds: the scores at which held-out answers prove the precision asked for.

A few hundred answers often reach a precision by luck. So it is their lower confidence bound that
must reach it, at the number of independent units that they are worth.
"""

import bisect
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import scipy.special
from numpy.typing import ArrayLike

from bcn_keras.inference.calibration import HeldOut
from bcn_keras.inference.hierarchy import Hierarchy

NEVER = 2.0  # A threshold that no score reaches, whereas a score can be rounded to 1.
# The confidence of the bound at one score. All scores are tried, so the lowest that passes holds
# less often: at 0.95, in under nine runs of ten on a steep long tail.
CONFIDENCE = 0.98
LOWEST_PARENT_SCORE = 0.5
LABEL_GROWTH_FACTORS = (1.25, 1.5, 2, 3, 5, 10)  # The multiples of the labels that `outlook` tries.
MIN_COVERAGE_GAIN = 0.05  # A smaller gain is not worth asking for labels.
ENOUGH_SHARE_OF_GAIN = 0.8  # `outlook` asks for the fewest labels that give so much of the gain.
OFFERED_COVERAGES = {0.25: "a quarter", 0.5: "half", 0.75: "three quarters"}


class Thresholds(NamedTuple):
    """A run's confidence thresholds.

    Attributes:
        unsure_below: The score that a class must reach to be a sure answer.
        parent_from: The score that a parent must reach to stand in for an unsure answer.
        novel_parent_from: The score that a novel picture's parent must reach.
    """

    unsure_below: float = NEVER
    parent_from: float = NEVER
    novel_parent_from: float = NEVER


class Outlook(NamedTuple):
    """A forecast: `labels` more, at the same accuracy, would raise the sure share to `coverage`."""

    labels: int
    coverage: float


class Offer(NamedTuple):
    """The highest `precision`, in whole percent, that is proven for a `coverage` of the answers."""

    coverage: float
    precision: float


def describe_offers(offers: Sequence[Offer]) -> str:
    """Says which precisions are proven, each with its flag. It is empty if there are none."""
    phrases = [
        f"{precision:.0%} for {OFFERED_COVERAGES[coverage]} (--target_precision={precision:g})"
        for coverage, precision in offers
    ]
    if not phrases:
        return ""
    return f"For the surest of the pictures, `predict` can prove less: {', or '.join(phrases)}."


class TradeOff(NamedTuple):
    """Held-out answers, kept so that any precision can be asked for later.

    Attributes:
        scores: (pictures, 1 + levels): the best class's score, and then its parents' from the
            nearest up.
        right: Whether that class, and each of those parents, is true.
        weights: Each picture's weight. They sum to one.
        units: Each picture's unit. The pictures of one unit, such as a burst, share their mistakes.
    """

    scores: np.ndarray
    right: np.ndarray
    weights: np.ndarray
    units: np.ndarray

    @classmethod
    def of(
        cls, held_out: HeldOut, units: np.ndarray, temperature: float, hierarchy: Hierarchy
    ) -> Self:
        """Scores held-out logits. A label of -1, for an unknown class, is wrong at every level."""
        probabilities = scipy.special.softmax(held_out.logits / temperature, axis=1)
        scores = np.column_stack([probabilities.max(axis=1), hierarchy.scores(probabilities)])

        answers, labels = held_out.logits.argmax(axis=1), held_out.labels
        right = np.column_stack([answers == labels, hierarchy.are_right(answers, labels)])
        is_known = labels >= 0
        return cls(scores, right & is_known[:, None], held_out.weights, units)

    def take(self, rows: np.ndarray) -> "TradeOff":
        """Returns the answers at `rows`, whose weights are not rescaled."""
        return TradeOff._make(array[rows] for array in self)

    def thresholds(self, precision: float) -> Thresholds:
        """Returns the lowest thresholds at which classes and parents reach `precision`."""
        unsure_below = self._lowest_sure_score(precision)
        # Among the unsure alone, or the parents of the sure answers would carry them.
        unsure = self.take(self.scores[:, 0] < unsure_below)
        parent_from = unsure._lowest_parent_score(precision)
        # The held-out pictures are of known classes, so for a new one they earn no lower score.
        return Thresholds(unsure_below, parent_from, novel_parent_from=max(parent_from, precision))

    def coverage(self, precision: float, growth: float = 1) -> float:
        """Returns the share of the answers that would be sure with `growth` times the labels."""
        is_sure = self.scores[:, 0] >= self._lowest_sure_score(precision, growth)
        return float(self.weights @ is_sure)

    def offers(self, precision: float) -> list[Offer]:
        """Lists what can be proven instead, if `precision` holds for too few answers."""
        if self.coverage(precision) >= min(OFFERED_COVERAGES):
            return []
        coverage_by_precision = {
            self._highest_precision(share): share for share in OFFERED_COVERAGES
        }
        return [Offer(share, proven) for proven, share in coverage_by_precision.items() if proven]

    def outlook(self, precision: float, unlabelled: float = np.inf) -> Outlook | None:
        """Forecasts how many more labels would help, out of so many `unlabelled` pictures.

        Returns:
            `None` unless it is the evidence that is short, and not the model's accuracy.
        """
        count = len(self.weights)
        extra_labels = {
            int(min(np.ceil(count * (growth - 1)), unlabelled)) for growth in LABEL_GROWTH_FACTORS
        }
        outlooks = [
            Outlook(extra, self.coverage(precision, growth=1 + extra / count))
            for extra in sorted(extra_labels)
        ]
        current = self.coverage(precision)
        largest_gain = outlooks[-1].coverage - current
        if largest_gain < MIN_COVERAGE_GAIN:
            return None
        enough_gain = ENOUGH_SHARE_OF_GAIN * largest_gain
        return next(outlook for outlook in outlooks if outlook.coverage - current >= enough_gain)

    def _highest_precision(self, coverage: float) -> float:
        """Returns the highest whole percentage at which that share of the answers is sure, or 0."""
        percents = range(1, 100)
        return bisect.bisect(percents, False, key=lambda x: self.coverage(x / 100) < coverage) / 100

    def _lowest_sure_score(self, precision: float, growth: float = 1) -> float:
        """Returns the lowest score that `growth` times these answers prove sure, or `NEVER`."""
        curve = precision_curve(self.scores[:, 0], self.right[:, 0], self.weights, self.units)
        is_proven = lower_bound(curve.precisions, growth * curve.units) >= precision
        is_allowed = curve.scores >= _score_floor(precision)
        return float(curve.scores[is_proven & is_allowed].min(initial=NEVER))

    def _lowest_parent_score(self, precision: float) -> float:
        """Returns the lowest threshold at which the parents reach `precision`, or `NEVER`."""
        grid = np.arange(LOWEST_PARENT_SCORE, 1, 0.01).round(2).tolist()
        for threshold in sorted({*grid, precision}):
            if self._parents_reach(precision, threshold):
                return threshold
        return NEVER

    def _parents_reach(self, precision: float, threshold: float) -> bool:
        """Returns whether the nearest parents that score `threshold` are right often enough."""
        # A calibrated score vouches for as much precision as itself. A lower one needs proof.
        needs_no_proof = threshold >= precision
        is_high_enough = self.scores[:, 1:] >= threshold
        is_named = is_high_enough & (is_high_enough.cumsum(axis=1) == 1)
        has_parent = is_named.any(axis=1)
        if not has_parent.any():
            return needs_no_proof
        weights = self.weights[has_parent] / self.weights[has_parent].sum()
        share_right = weights @ (is_named & self.right[:, 1:]).any(axis=1)[has_parent]
        if needs_no_proof:
            return bool(share_right >= precision)
        units = effective_units(weights, self.units[has_parent])
        return bool(lower_bound(share_right, units) >= precision)


def _score_floor(precision: float) -> float:
    """Returns the score under which no answer is sure, however well the others do.

    No sure answer is over four times as likely to be wrong as is allowed on average.
    """
    return max(1 - 4 * (1 - precision), 0)


def lower_bound(
    share: ArrayLike, count: np.ndarray | float, confidence: float = CONFIDENCE
) -> np.ndarray:
    """Returns Jeffreys's lower confidence bound for a `share` of `count` independent trials."""
    share = np.clip(share, 0, 1)
    return scipy.special.betaincinv(share * count + 0.5, (1 - share) * count + 0.5, 1 - confidence)


def effective_units(weights: np.ndarray, units: np.ndarray) -> float:
    """Returns how many independent pictures of equal weight these are worth (Kish's number)."""
    return weights.sum() ** 2 / np.square(np.bincount(units, weights)).sum()


class PrecisionCurve(NamedTuple):
    """Precision against coverage, with a point for each distinct score from the highest down.

    Attributes:
        scores: Each point's score.
        coverages: The total weight of the answers that reach it.
        precisions: The weighted share of those that are right.
        units: Their `effective_units`.
    """

    scores: np.ndarray
    coverages: np.ndarray
    precisions: np.ndarray
    units: np.ndarray


def precision_curve(
    scores: np.ndarray, right: np.ndarray, weights: np.ndarray, units: np.ndarray
) -> PrecisionCurve:
    """Computes the precision at every threshold. Each argument has a value for each picture."""
    order = np.argsort(-scores, kind="stable")
    scores, right, weights, units = scores[order], right[order], weights[order], units[order]
    coverages = weights.cumsum()
    precisions = (weights * right).cumsum() / coverages
    # A picture of weight w raises its unit's squared weight from e² to (e + w)².
    earlier = _earlier_weight_in_unit(weights, units)
    squared_unit_weights = (weights * (weights + 2 * earlier)).cumsum()
    unit_counts = coverages**2 / squared_unit_weights

    is_last_of_its_score = np.diff(scores, append=-np.inf) < 0
    return PrecisionCurve(
        scores=scores[is_last_of_its_score],
        coverages=coverages[is_last_of_its_score],
        precisions=precisions[is_last_of_its_score],
        units=unit_counts[is_last_of_its_score],
    )


def _earlier_weight_in_unit(weights: np.ndarray, units: np.ndarray) -> np.ndarray:
    """Returns, for each picture, the total weight of the earlier pictures of its unit."""
    by_unit = np.argsort(units, kind="stable")
    weight_before = weights[by_unit].cumsum() - weights[by_unit]
    unit_starts = np.searchsorted(units[by_unit], units[by_unit])
    earlier = np.empty(len(weights))
    earlier[by_unit] = weight_before - weight_before[unit_starts]
    return earlier
