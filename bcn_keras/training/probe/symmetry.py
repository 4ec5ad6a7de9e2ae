"""Finds which views keep a picture's class: plankton has no up, and text no mirror image."""

import itertools

import numpy as np

from bcn_keras.dataset.directions import unit_vectors
from bcn_keras.dataset.splits import FOLDS, Splits
from bcn_keras.dataset.table import Dataset, picture_weights, random_rows, rows_by_class
from bcn_keras.features.store import FeatureStore
from bcn_keras.images.augmentation import Augmentation
from bcn_keras.images.framing import View
from bcn_keras.models.cross_validation import (
    cross_validate_ridge,
    held_out_accuracy,
    split_into_folds,
)
from bcn_keras.training.probe.examples import class_sample
from bcn_keras.training.recipe.recipe import MAX_ROWS, Recipe

RARE_CLASS_VIEWS: tuple[View, ...] = ("mirrored", "turned", "transposed")
RARE_SHARE = 0.1  # Of the training pictures: those of the smallest classes.
PICTURES_TURNED = 32  # To see whether pictures have an up.
# Where pictures have an up, a quarter turn moves all their vectors the same way. The mean cosine of
# two such moves is 0.1 to 0.4 for shelves, birds and cars, and under 0.04 for land and plankton.
MAX_COSINE_OF_MOVES = 0.075

# The test of augmentations.
MAX_TESTED = 500  # Pictures.
MIN_PER_CLASS = 10
RIDGE_PENALTY = 0.2
KEPT_ACCURACY = 0.85  # A view keeps the class if it keeps this share of the accuracy.


def rows_to_turn(recipe: Recipe, store: FeatureStore, train: Dataset) -> np.ndarray:
    """Returns the rare classes' rows, if their turned views are asked for or are worth a try."""
    rows = rarest_rows(train.labels)
    if recipe.probe and len(rows) and len(train) <= MAX_ROWS:
        if recipe.probe.rare_views:
            return rows
        if recipe.open_choices.rare_views and has_no_up(store, train):
            return rows
    return np.zeros(0, int)


def rarest_rows(labels: np.ndarray) -> np.ndarray:
    """Returns the rows of as many small classes as `RARE_SHARE` holds, from the smallest up."""
    classes = sorted(rows_by_class(labels), key=len)
    sizes = np.array(list(map(len, classes)))
    is_rare = (np.cumsum(sizes) <= RARE_SHARE * len(labels)) & (sizes < sizes.mean())
    return np.sort(np.concatenate([np.zeros(0, int), *itertools.compress(classes, is_rare)]))


def has_no_up(store: FeatureStore, train: Dataset) -> bool:
    """Returns whether turned pictures look as natural as upright ones, as aerial ones do."""
    sample = train.take(random_rows(len(train), PICTURES_TURNED, 0))
    moves = unit_vectors(_directions(store, sample, "turned") - _directions(store, sample, "plain"))
    mean_cosine = (moves @ moves.T)[np.triu_indices(len(moves), 1)].mean()
    return store.workers.on_chief(lambda: bool(mean_cosine < MAX_COSINE_OF_MOVES))


def strongest_augmentation(store: FeatureStore, train: Dataset, seed: int) -> Augmentation:
    """Returns the strongest augmentation under which the pictures keep their classes.

    A head that has seen only plain pictures is tested on other pictures, mirrored and turned.
    """
    sample = train.take(class_sample(train.labels, MAX_TESTED, MIN_PER_CLASS, seed))
    labels = sample.labels
    plain = _directions(store, sample, "plain")
    folds = split_into_folds(labels, Splits.of(sample, plain, FOLDS).folds(FOLDS, seed))
    heads = cross_validate_ridge(plain, labels, folds, labels.max() + 1, [RIDGE_PENALTY])
    weights = picture_weights(labels, balanced=True)

    def accuracy(vectors: np.ndarray) -> float:
        return held_out_accuracy(heads, vectors, labels, folds, weights)

    needed = KEPT_ACCURACY * accuracy(plain)
    if store.workers.anywhere(accuracy(_directions(store, sample, "mirrored")) < needed):
        return "none"
    if store.workers.anywhere(accuracy(_directions(store, sample, "turned")) <= needed):
        return "crop"
    return "turn"


def _directions(store: FeatureStore, pictures: Dataset, view: View) -> np.ndarray:
    """Returns the backbone's unit vector of each picture in one view."""
    return unit_vectors(store.in_view(view).without_extra_maps().vectors(pictures))
