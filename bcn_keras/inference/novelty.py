"""Novelty detection: finding the pictures that are unlike all the classes.

A picture's novelty is its Mahalanobis distance from the nearest class, less a multiple of its
largest logit. The distance finds things of another kind, and the logit finds look-alikes. Where
classes are broad, all pictures lie far from their means, so a second test asks how far one lies
outside the subspace in which the training pictures vary. A blank frame is known by its pixels,
since a backbone hardly tells it from a faint speck on white.
"""

import functools
from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
import scipy.linalg

from bcn_keras.dataset.table import rows_by_class
from bcn_keras.inference.calibration import HeldOut

# The threshold passes at least this share of the held-out pictures of known classes.
MIN_KNOWN_SHARE_KEPT = 0.95
# It passes more for as long as it still catches this share of those whose class is held out.
ENOUGH_SHARE_CAUGHT = 0.99
USUAL_DISTANCE_QUANTILE = 0.98  # Of the training pictures' distances to the nearest class.
SUBSPACE_DISTANCE_QUANTILE = 0.995  # Of the held-out pictures' distances from the subspace.
# Added to a threshold, in standard errors of a mean. A high quantile's is about twice as large.
MARGIN_STANDARD_ERRORS = 2.0

# The weights to try for the logit against the distance, each in its standard deviations.
LOGIT_WEIGHTS = (0.0, 0.5, 1.0)
MIN_UNITS_TO_CHOOSE_WEIGHT = 200  # Among fewer units, the choice is mostly luck.
DEFAULT_LOGIT_WEIGHT = 0.25

MAX_DIRECTIONS = 32
SHRINKAGE = 5.0  # Added to every direction's variance, in multiples of the mean variance.
REACH_FACTOR = (
    1.1  # A picture is foreign past this multiple of the furthest held-out squared distance.
)
MAX_BLANK_CONTRAST = 16.0  # Out of 255.
MAX_SQUARED_DISTANCE = 4.0  # That of opposite unit vectors.
ROUNDING_TOLERANCE = 1e-5
EPSILON = 1e-12

Array = Any  # NumPy's, or a tensor where `xp` is `keras.ops`.


class LabelledVectors(NamedTuple):
    """Pictures' feature vectors, with each one's class and fold.

    A held-out picture is compared with the training pictures of the other folds only.
    """

    vectors: np.ndarray
    labels: np.ndarray
    folds: np.ndarray


class _NoveltyArrays(NamedTuple):
    """The fields of a `Novelty`, which a run folder stores.

    Attributes:
        centre: The mean of the training pictures' unit vectors, (width,).
        directions: The directions in which pictures vary most within a class, (width, k).
        damping: The share of each direction that is taken off a vector, (k,).
        means: Each class's mean, after that damping, (width, classes).
        scales: A factor for each class's squared distance. It makes up for the mean of few
            pictures lying further from the rest of their class.
        axes: The directions in which all the training pictures vary most, (width, k).
        logit_weight: The multiple of the largest logit that is taken off the squared distance.
        threshold: The score past which a picture is novel.
        reach: The squared distance past which a picture is foreign, whatever its logits.
        blank_below: The contrast under which a picture is blank.
        outside_from: The squared distance from the span of `axes` past which a picture is foreign.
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
    blank_below: float = MAX_BLANK_CONTRAST
    outside_from: float = np.inf


class Novelty(_NoveltyArrays):
    """A novelty detector. Its size depends on the classes, not on how many pictures they have."""

    @classmethod
    def from_vectors(cls, vectors: np.ndarray, labels: np.ndarray) -> Self:
        """Fits the means and covariance of the classes that occur, and sets no threshold yet."""
        centre = _normalised(vectors).mean(axis=0)
        offsets = _normalised(vectors) - centre
        vectors = _normalised(offsets)
        class_rows = rows_by_class(labels)
        means = np.stack([vectors[rows].mean(axis=0) for rows in class_rows])
        _, class_indices = np.unique(labels, return_inverse=True)
        directions, damping = _fit_whitening(vectors - means[class_indices])
        means -= (means @ directions * damping) @ directions.T
        scales = 1 / (1 + 0.5 / np.array([len(rows) for rows in class_rows]))
        return cls(
            centre=_contiguous_float32(centre),
            directions=_contiguous_float32(directions),
            damping=_contiguous_float32(damping),
            means=_contiguous_float32(means.T),
            scales=_contiguous_float32(scales),
            axes=_contiguous_float32(_principal_axes(offsets)),
        )

    @functools.cached_property
    def _squared_mean_lengths(self) -> np.ndarray:
        """The means' squared lengths. With many classes they cost more than the rest of a test."""
        return np.square(self.means).sum(axis=0)

    def centred(self, vectors: Array, xp: ModuleType = np) -> Array:
        """Returns the unit direction in which each picture lies from the training `centre`."""
        return _normalised(_normalised(vectors, xp) - self.centre, xp)

    def distances(self, vectors: Array, xp: ModuleType = np) -> Array:
        """Returns the squared Mahalanobis distance from each picture to each class."""
        centred = self.centred(vectors, xp)
        damped_parts = xp.matmul(centred, self.directions) * self.damping
        whitened = centred - xp.matmul(damped_parts, self.directions.T)
        lengths = xp.sum(whitened * whitened, axis=1, keepdims=True) + self._squared_mean_lengths
        return (lengths - 2 * xp.matmul(whitened, self.means)) * self.scales

    def subspace_distances(self, vectors: Array, xp: ModuleType = np) -> Array:
        """Returns each picture's squared distance from the subspace that the `axes` span."""
        offsets = _normalised(vectors, xp) - self.centre
        along_axes = xp.matmul(offsets, self.axes)
        return xp.sum(offsets * offsets, axis=1) - xp.sum(along_axes * along_axes, axis=1)

    def flags(
        self, vectors: Array, logits: Array, contrasts: Array, xp: ModuleType = np
    ) -> tuple[Array, Array]:
        """Returns a mask of the novel pictures, and a mask of those among them that are foreign.

        A foreign picture is blank, out of `reach` of every class, or far outside the subspace.
        """
        nearest = xp.min(self.distances(vectors, xp), axis=1)
        foreign = (nearest > float(self.reach)) | self.is_blank(contrasts)
        foreign = foreign | (self.subspace_distances(vectors, xp) > float(self.outside_from))
        novel = foreign | (self.scores(nearest, logits, xp) > float(self.threshold))
        return novel, foreign

    def is_blank(self, contrasts: Array) -> Array:
        """Returns a mask of the pictures whose contrast is that of a blank frame."""
        return contrasts < float(self.blank_below)

    def scores(self, nearest: Array, logits: Array, xp: ModuleType = np) -> Array:
        """Returns each picture's novelty, given its squared distance to the `nearest` class."""
        return nearest - float(self.logit_weight) * xp.max(logits, axis=1)

    def with_blank_threshold(self, contrasts: Iterable[float]) -> Self:
        """Returns a copy that takes no picture for blank that is as faint as a labelled one.

        Args:
            contrasts: The contrasts of pictures that have a class.
        """
        halves = [contrast / 2 for contrast in contrasts]
        return self._replace(blank_below=min([MAX_BLANK_CONTRAST, *halves]))


def _normalised(vectors: Array, xp: ModuleType = np) -> Array:
    """Scales each row to unit length."""
    return vectors / xp.sqrt(xp.sum(vectors * vectors, axis=1, keepdims=True) + EPSILON)


def _contiguous_float32(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array, np.float32)


def _fit_whitening(residuals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the `directions` and `damping` that whiten the residuals' shrunk covariance."""
    width = residuals.shape[1]
    scatter = residuals.T @ residuals
    largest = max(width - MAX_DIRECTIONS, 0), width - 1
    variances, directions = scipy.linalg.eigh(scatter, subset_by_index=largest)
    added_variance = SHRINKAGE * np.trace(scatter) / width + EPSILON
    damping = 1 - (1 + variances.clip(0) / added_variance) ** -0.5
    return directions, damping


def _principal_axes(offsets: np.ndarray) -> np.ndarray:
    """Returns the directions in which centred vectors vary most, (width, k)."""
    pictures, width = offsets.shape
    # Only some of a short vector's directions, or nothing would lie outside them.
    count = max(min(MAX_DIRECTIONS, width // 4, pictures // 2), 1)
    _, axes = scipy.linalg.eigh(offsets.T @ offsets, subset_by_index=(width - count, width - 1))
    return axes


class FittedNovelty(NamedTuple):
    """A fitted novelty detector, and what it does to held-out pictures.

    Attributes:
        novelty: The detector.
        marks: A mask of the held-out pictures that it takes for novel.
        caught: About the share that it would mark if their class were new, if that is known.
    """

    novelty: Novelty
    marks: np.ndarray
    caught: float | None


def fit(
    train: LabelledVectors, tested: LabelledVectors, held_out: HeldOut, units: int
) -> FittedNovelty:
    """Fits a detector to training pictures, and sets its thresholds on held-out ones.

    Each held-out picture is judged twice: as it is, when it should pass, and with its class held
    out, when it should be novel. Those are the two rows of the distances, logits and scores here.

    Args:
        train: The training pictures.
        tested: The held-out pictures.
        held_out: Their logits and weights.
        units: The number of independent units, such as bursts, in which they lie.
    """
    weights = held_out.weights
    detector = Novelty.from_vectors(train.vectors, train.labels)
    distances, subspace_distances = _out_of_fold_distances(detector, train, tested)
    logits = _largest_logits(held_out)

    logit_weight = _choose_logit_weight(distances, logits, weights, units)
    known_scores, unseen_scores = distances - logit_weight * logits
    threshold = _choose_threshold(known_scores, unseen_scores, weights, units)
    outside_from = _quantile(subspace_distances, SUBSPACE_DISTANCE_QUANTILE, weights)
    outside_from += _margin(subspace_distances, units)
    detector = detector._replace(
        logit_weight=float(logit_weight),
        threshold=threshold + ROUNDING_TOLERANCE,
        reach=_limit_beyond(distances[0]),
        outside_from=outside_from + ROUNDING_TOLERANCE,
    )

    is_novel = (known_scores > threshold) | (subspace_distances > detector.outside_from)
    share_kept = min(weights @ (known_scores <= threshold), 1)
    return FittedNovelty(detector, is_novel, _share_caught(distances, share_kept, weights))


def fit_without_held_out(train: LabelledVectors) -> Novelty:
    """Fits a detector for a run that held no picture out.

    The model has seen every picture, so only what lies well beyond them all is novel. Fine-tuning
    draws the training pictures together, so after it too many new pictures are marked.
    """
    detector = Novelty.from_vectors(train.vectors, train.labels)
    distances, subspace_distances = _out_of_fold_distances(detector, train, train)
    reach = _limit_beyond(distances[0])
    outside_from = _limit_beyond(subspace_distances)
    return detector._replace(threshold=reach, reach=reach, outside_from=outside_from)


def are_far_from_classes(train: LabelledVectors, vectors: np.ndarray) -> np.ndarray:
    """Returns a mask of the `vectors` that lie further from every class than nearly all `train`."""
    detector = Novelty.from_vectors(train.vectors, train.labels)
    train_distances = _out_of_fold_distances(detector, train, train).to_classes[0]
    usual_limit = np.quantile(train_distances, USUAL_DISTANCE_QUANTILE)
    return detector.distances(vectors).min(axis=1) > usual_limit + ROUNDING_TOLERANCE


class _Distances(NamedTuple):
    """The squared distances of held-out pictures.

    Attributes:
        to_classes: (2, pictures): to the nearest class, and to the nearest but the true one.
        to_subspace: To the subspace in which the training pictures vary.
    """

    to_classes: np.ndarray
    to_subspace: np.ndarray


def _out_of_fold_distances(
    detector: Novelty, train: LabelledVectors, tested: LabelledVectors
) -> _Distances:
    """Measures each tested picture with a detector that is fitted without its fold.

    `detector` is fitted to all of `train`, and serves for a fold that has no training picture.
    """
    to_classes = np.empty((2, len(tested.labels)))
    to_subspace = np.empty(len(tested.labels))
    for fold in np.unique(tested.folds):
        is_fitted = train.folds != fold
        in_fold = tested.folds == fold
        if is_fitted.all():
            fold_detector = detector
        else:
            fold_detector = Novelty.from_vectors(train.vectors[is_fitted], train.labels[is_fitted])
        distances = fold_detector.distances(tested.vectors[in_fold])
        is_true_class = np.unique(train.labels[is_fitted]) == tested.labels[in_fold, None]
        to_other_classes = np.where(is_true_class, MAX_SQUARED_DISTANCE, distances)
        to_classes[0, in_fold] = distances.min(axis=1)
        to_classes[1, in_fold] = to_other_classes.min(axis=1)
        to_subspace[in_fold] = fold_detector.subspace_distances(tested.vectors[in_fold])
    return _Distances(to_classes, to_subspace)


def _largest_logits(held_out: HeldOut) -> np.ndarray:
    """Returns each picture's largest logit, and the largest but its true class's, (2, pictures)."""
    rivals = held_out.logits.copy()
    rivals[np.arange(len(rivals)), held_out.labels] = rivals.min(axis=1)
    return np.stack([held_out.logits.max(axis=1), rivals.max(axis=1)])


def _choose_logit_weight(
    distances: np.ndarray, logits: np.ndarray, weights: np.ndarray, units: int
) -> float:
    """Returns the multiple of the logit that best tells held-out classes from known ones."""
    scale = distances[0].std() / logits[0].std() if np.ptp(logits[0]) else 0.0
    candidates = LOGIT_WEIGHTS if units >= MIN_UNITS_TO_CHOOSE_WEIGHT else [DEFAULT_LOGIT_WEIGHT]

    def separation(candidate: float) -> float:
        return _auroc(distances - candidate * scale * logits, weights)

    return scale * max(candidates, key=separation)


def _choose_threshold(
    known_scores: np.ndarray, unseen_scores: np.ndarray, weights: np.ndarray, units: int
) -> float:
    """Returns a threshold that passes enough known pictures, and more where that costs little."""
    # One more unit than these could lie beyond them all.
    lowest = _quantile(known_scores, min(MIN_KNOWN_SHARE_KEPT * (1 + 1 / units), 1), weights)
    still_catching = _quantile(unseen_scores, 1 - ENOUGH_SHARE_CAUGHT, weights)
    threshold = float(np.clip(still_catching, lowest, known_scores.max()))
    # Few units place that quantile poorly, and seldom show how much new scenes differ.
    return max(threshold, lowest + _margin(known_scores, units))


def _share_caught(distances: np.ndarray, share_kept: float, weights: np.ndarray) -> float:
    """Estimates how much of a new class is caught by a test that passes `share_kept` of the known.

    It goes by the distance alone. The logits would flatter it, since the head has learnt every
    class.
    """
    known, unseen = distances
    return float(weights @ (unseen > _quantile(known, share_kept, weights)))


def _margin(values: np.ndarray, units: int) -> float:
    """Returns what to add to a high quantile of `values` that rests on so few `units`."""
    return MARGIN_STANDARD_ERRORS * float(values.std()) / units**0.5


def _limit_beyond(distances: np.ndarray) -> float:
    """Returns a limit that lies well beyond all the `distances`."""
    return REACH_FACTOR * float(distances.max()) + ROUNDING_TOLERANCE


def _quantile(values: np.ndarray, share: float, weights: np.ndarray) -> float:
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf"))


def _auroc(scores: np.ndarray, weights: np.ndarray) -> float:
    """Returns the chance that a picture of the second row outscores one of the first."""
    from sklearn.metrics import roc_auc_score  # It takes a second, and answering does not need it.

    is_second = np.repeat([False, True], scores.shape[1])
    return roc_auc_score(is_second, scores.ravel(), sample_weight=np.tile(weights, 2))
