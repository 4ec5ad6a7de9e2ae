"""Whether a picture is unlike all the classes.

Its novelty is its Mahalanobis distance from the nearest class, less a multiple of its largest
logit. The distance finds things of another kind, and the logit finds look-alikes. Where classes are
broad, all pictures lie far from their means, so a second test asks how far one lies outside the
directions in which the training pictures vary. A blank frame is known by its pixels, since a
backbone hardly tells it from a faint speck on white.
"""

import functools
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.linalg

from bcn_keras.dataset.table import rows_by_class
from bcn_keras.inference.calibration import HeldOut

KEPT = 0.95  # Of the held-out pictures of known classes, at least.
CAUGHT = 0.99  # While this share of the held-out classes is caught, more are kept.
NEARLY_ALL, INSIDE = 0.98, 0.995
MARGIN = 2.0  # In standard errors of a mean. That of a high quantile is about twice as large.
LOGIT_WEIGHTS = (0.0, 0.5, 1.0)  # Against the distance, each in its standard deviations.
ENOUGH_TO_CHOOSE, SMALL_RUNS_WEIGHT = 200, 0.25  # Among fewer units, the choice is mostly luck.
DIRECTIONS, SHRINKAGE = 32, 5.0
REACH = 1.1  # Of the furthest held-out picture's squared distance.
BLANK = 16.0  # The most `contrast` that a blank frame has, of 255.
FURTHEST = 4.0  # The squared distance of opposite unit vectors.
ROUNDING, TINY = 1e-5, 1e-12

Array = Any  # NumPy's, or a tensor where `xp` is `keras.ops`.


class LabelledVectors(NamedTuple):
    """A held-out one is compared with the training pictures of the other `folds`."""

    vectors: np.ndarray
    labels: np.ndarray
    folds: np.ndarray


class _NoveltyArrays(NamedTuple):
    """What a run keeps of a `Novelty`.

    Attributes:
        centre: Of the training pictures' unit vectors, (width,).
        directions: Those in which a class's pictures vary most, (width, k).
        damping: The share of each direction that is taken off, (k,).
        means: Each class's, after that, (width, classes).
        scales: Of each class's squared distance. The mean of few pictures is further from the rest.
        reach: The squared distance past which no logit helps.
        blank_below: The contrast under which a picture is blank.
        axes: The directions in which all the training pictures vary most, (width, k).
        outside_from: The squared distance from those past which a picture is foreign.
    """

    centre: np.ndarray
    directions: np.ndarray
    damping: np.ndarray
    means: np.ndarray
    scales: np.ndarray
    axes: np.ndarray
    logit_weight: float = 0.0
    threshold: float = np.inf
    reach: float = np.inf
    blank_below: float = BLANK
    outside_from: float = np.inf


class Novelty(_NoveltyArrays):
    """Its size depends on the classes alone, and not on how many pictures they have."""

    @classmethod
    def around(cls, vectors: np.ndarray, labels: np.ndarray) -> Self:
        """The classes that occur, with no threshold yet."""

        centre = _unit(vectors).mean(axis=0)
        offsets, classes = _unit(vectors) - centre, rows_by_class(labels)
        vectors = _unit(offsets)
        means = np.stack([vectors[rows].mean(axis=0) for rows in classes])
        residuals = vectors - means[np.unique(labels, return_inverse=True)[1]]
        scatter, width = residuals.T @ residuals, vectors.shape[1]
        largest = max(width - DIRECTIONS, 0), width - 1
        variances, directions = scipy.linalg.eigh(scatter, subset_by_index=largest)
        floor = SHRINKAGE * np.trace(scatter) / width + TINY
        damping = 1 - (1 + variances.clip(0) / floor) ** -0.5
        means -= (means @ directions * damping) @ directions.T
        scales = 1 / (1 + 0.5 / np.array([len(rows) for rows in classes]))
        # Only some of a short vector's directions, or nothing would lie outside them.
        count = min(DIRECTIONS, width // 4, len(vectors) // 2) or 1
        _, axes = scipy.linalg.eigh(offsets.T @ offsets, subset_by_index=(width - count, width - 1))
        arrays = (centre, directions, damping, means.T, scales, axes)
        return cls(*(np.ascontiguousarray(each, np.float32) for each in arrays))  # type: ignore[arg-type]

    @functools.cached_property
    def _squared_lengths(self) -> np.ndarray:
        """Of the means. With many classes they cost more than the rest of a picture's test."""
        return np.square(self.means).sum(axis=0)

    def centred(self, vectors: Array, xp: ModuleType = np) -> Array:
        return _unit(_unit(vectors, xp) - self.centre, xp)

    def distances(self, vectors: Array, xp: ModuleType = np) -> Array:
        """Squared, from each picture to each class."""
        x = self.centred(vectors, xp)
        x = x - xp.matmul(xp.matmul(x, self.directions) * self.damping, self.directions.T)
        lengths = xp.sum(x * x, axis=1, keepdims=True) + self._squared_lengths
        return (lengths - 2 * xp.matmul(x, self.means)) * self.scales

    def outside(self, vectors: Array, xp: ModuleType = np) -> Array:
        """Gives each picture's squared distance from the plane of the `axes`."""
        offsets = _unit(vectors, xp) - self.centre
        along = xp.matmul(offsets, self.axes)
        return xp.sum(offsets * offsets, axis=1) - xp.sum(along * along, axis=1)

    def flags(
        self, vectors: Array, logits: Array, contrasts: Array, xp: ModuleType = np
    ) -> tuple[Array, Array]:
        """Which pictures are novel, and which of those are foreign: blank, or out of reach."""
        nearest = xp.min(self.distances(vectors, xp), axis=1)
        foreign = (nearest > float(self.reach)) | self.is_blank(contrasts)
        foreign = foreign | (self.outside(vectors, xp) > float(self.outside_from))
        return foreign | (self.scores(nearest, logits, xp) > float(self.threshold)), foreign

    def is_blank(self, contrasts: Array) -> Array:
        return contrasts < float(self.blank_below)

    def scores(self, nearest: Array, logits: Array, xp: ModuleType = np) -> Array:
        return nearest - float(self.logit_weight) * xp.max(logits, axis=1)

    def sparing(self, contrasts: Iterable[float]) -> Self:
        """Takes no picture for blank that is as faint as these, which have a class."""
        return self._replace(blank_below=min([BLANK, *(each / 2 for each in contrasts)]))


def _unit(vectors: Array, xp: ModuleType = np) -> Array:
    return vectors / xp.sqrt(xp.sum(vectors * vectors, axis=1, keepdims=True) + TINY)


class Tested(NamedTuple):
    """A test of novelty, and what it does to held-out pictures.

    Attributes:
        marks: Which of them it takes for novel.
        caught: About the share that it would mark if their class were new, if that is known.
    """

    novelty: Novelty
    marks: np.ndarray
    caught: float | None


def fit(train: LabelledVectors, tested: LabelledVectors, held_out: HeldOut, units: int) -> Tested:
    """`held_out` has the logits of the `tested`, which lie in so many `units`.

    Each is judged twice: as it is, and with its class held out, when it should be novel.
    """
    whole, weights = Novelty.around(train.vectors, train.labels), held_out.weights
    distances, outside = _distances(whole, train, tested)
    rivals = held_out.logits.copy()
    rivals[np.arange(len(rivals)), held_out.labels] = rivals.min(axis=1)
    logits = np.stack([held_out.logits.max(axis=1), rivals.max(axis=1)])

    scale = distances[0].std() / logits[0].std() if np.ptp(logits[0]) else 0.0
    tried = LOGIT_WEIGHTS if units >= ENOUGH_TO_CHOOSE else [SMALL_RUNS_WEIGHT]
    weight = scale * max(tried, key=lambda w: _auroc(distances - w * scale * logits, weights))
    known, unseen = distances - weight * logits
    # One more unit than these could lie beyond them all.
    lowest = _quantile(known, min(KEPT * (1 + 1 / units), 1), weights)
    threshold = float(np.clip(_quantile(unseen, 1 - CAUGHT, weights), lowest, known.max()))
    # Few units place that quantile poorly, and seldom show how much new scenes differ.
    threshold = max(threshold, lowest + MARGIN * float(known.std()) / units**0.5)
    outside_from = _quantile(outside, INSIDE, weights) + MARGIN * float(outside.std()) / units**0.5
    fitted = whole._replace(
        logit_weight=float(weight),
        threshold=threshold + ROUNDING,
        reach=_reach(distances),
        outside_from=outside_from + ROUNDING,
    )
    # By the distance alone. The logits would flatter it, since the head has learnt every class.
    as_strict = _quantile(distances[0], min(weights @ (known <= threshold), 1), weights)
    marks = (known > threshold) | (outside > fitted.outside_from)
    return Tested(fitted, marks, float(weights @ (distances[1] > as_strict)))


def fit_untested(train: LabelledVectors) -> Novelty:
    """The model has seen every picture, so only what lies well beyond them all is novel."""
    whole = Novelty.around(train.vectors, train.labels)
    distances, outside = _distances(whole, train, train)
    reach, outside_from = _reach(distances), REACH * float(outside.max()) + ROUNDING
    return whole._replace(threshold=reach, reach=reach, outside_from=outside_from)


def are_unlike(train: LabelledVectors, vectors: np.ndarray) -> np.ndarray:
    """A mask of the `vectors` that lie further from every class than nearly all of `train` do."""
    whole = Novelty.around(train.vectors, train.labels)
    usual = np.quantile(_distances(whole, train, train).to_classes[0], NEARLY_ALL)
    return whole.distances(vectors).min(axis=1) > usual + ROUNDING


class _Distances(NamedTuple):
    """Of held-out pictures.

    Attributes:
        to_classes: (2, pictures): to the nearest class, and to the nearest but a picture's own.
        outside: From the plane in which the training pictures vary.
    """

    to_classes: np.ndarray
    outside: np.ndarray


def _distances(whole: Novelty, train: LabelledVectors, tested: LabelledVectors) -> _Distances:
    distances, outside = np.empty((2, len(tested.labels))), np.empty(len(tested.labels))
    for fold in np.unique(tested.folds):
        seen, rows = train.folds != fold, tested.folds == fold
        others = whole if seen.all() else Novelty.around(train.vectors[seen], train.labels[seen])
        each = others.distances(tested.vectors[rows])
        is_own = np.unique(train.labels[seen]) == tested.labels[rows, None]
        distances[:, rows] = each.min(axis=1), np.where(is_own, FURTHEST, each).min(axis=1)
        outside[rows] = others.outside(tested.vectors[rows])
    return _Distances(distances, outside)


def _reach(distances: np.ndarray) -> float:
    return REACH * float(distances[0].max()) + ROUNDING


def _quantile(values: np.ndarray, share: float, weights: np.ndarray) -> float:
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf"))


def _auroc(scores: np.ndarray, weights: np.ndarray) -> float:
    """The chance that a picture of the second row outscores one of the first."""
    from sklearn.metrics import roc_auc_score  # It takes a second, and answering does not need it.

    is_second = np.repeat([False, True], scores.shape[1])
    return roc_auc_score(is_second, scores.ravel(), sample_weight=np.tile(weights, 2))
