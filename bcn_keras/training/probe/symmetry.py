"""Which views keep a picture's class: plankton has no up or down, a car has, and text more."""

import dataclasses
import itertools

import numpy as np

from bcn_keras.dataset.directions import unit_vectors
from bcn_keras.dataset.splits import FOLDS, Splits
from bcn_keras.dataset.table import Dataset, picture_weights, random_rows, rows_by_class
from bcn_keras.features.store import FeatureStore
from bcn_keras.images.framing import Augmentation, View
from bcn_keras.models import solvers
from bcn_keras.training.probe.search import class_sample, fold_pairs
from bcn_keras.training.recipe.recipe import MAX_ROWS, Recipe

TESTED_ON, PER_CLASS = 500, 10  # Pictures, and the fewest that a class is thinned to.
COMPARED: tuple[View, ...] = ("plain", "mirrored", "turned")
PENALTY = 0.2
KEPT_ACCURACY = 0.85  # A view keeps the class if it keeps this share of the accuracy.
OF_RARE: tuple[View, ...] = ("mirrored", "turned", "transposed")
RARE_SHARE = 0.1  # Of the training pictures: those of the smallest classes.
GLANCED_AT = 32  # Pictures.
# Where pictures have an up, a quarter turn moves all their vectors the same way. The mean cosine of
# two such moves is 0.1 to 0.4 for shelves, birds and cars, and under 0.04 for land and plankton.
MOST_DRIFT = 0.075


def rows_to_turn(recipe: Recipe, store: FeatureStore, train: Dataset) -> np.ndarray:
    """The pictures of the rarest classes, where their other views are asked for or worth a try."""
    rows = rarest(train.labels)
    is_open = recipe.recipe != "quick" and {"rare_views", "head"} <= recipe.auto
    if not (recipe.probe and len(rows) and len(train) <= MAX_ROWS):
        return rows[:0]
    is_wanted = recipe.probe.rare_views or (is_open and _has_no_up(store, train))
    return rows if is_wanted else rows[:0]


def rarest(labels: np.ndarray) -> np.ndarray:
    """The rows of as many small classes as `RARE_SHARE` holds, from the smallest up."""
    classes = sorted(rows_by_class(labels), key=len)
    sizes = np.array(list(map(len, classes)))
    is_rare = (np.cumsum(sizes) <= RARE_SHARE * len(labels)) & (sizes < sizes.mean())
    return np.sort(np.concatenate([np.zeros(0, int), *itertools.compress(classes, is_rare)]))


def _has_no_up(store: FeatureStore, train: Dataset) -> bool:
    sample = train.take(random_rows(len(train), GLANCED_AT, 0))
    stores = (dataclasses.replace(store, view=view, also=()) for view in COMPARED[::2])
    plain, turned = (unit_vectors(each.vectors(sample)) for each in stores)
    moves = unit_vectors(turned - plain)
    drift = (moves @ moves.T)[np.triu_indices(len(moves), 1)].mean()
    return store.workers.on_chief(lambda: bool(drift < MOST_DRIFT))


def strongest_augmentation(store: FeatureStore, train: Dataset, seed: int) -> Augmentation:
    """By how a head that has seen only plain pictures answers other pictures' views."""
    sample = train.take(class_sample(train.labels, TESTED_ON, PER_CLASS, seed))
    stores = (dataclasses.replace(store, view=view, also=()) for view in COMPARED)
    views = np.stack([unit_vectors(each.vectors(sample)) for each in stores])
    folds = Splits.of(sample, views[0], FOLDS).folds(FOLDS, seed)
    labels, accuracies = sample.labels, np.zeros(len(COMPARED))
    weights = picture_weights(labels, balanced=True)
    for fitted, tested in fold_pairs(labels, folds):
        [head] = solvers.ridge([views[0, fitted]], labels[fitted], labels.max() + 1, [PENALTY])
        accuracies += (head(views[:, tested]).argmax(axis=2) == labels[tested]) @ weights[tested]
    plain, mirrored, turned = accuracies.tolist()
    if store.workers.anywhere(mirrored < KEPT_ACCURACY * plain):
        return "none"
    return "crop" if store.workers.anywhere(turned <= KEPT_ACCURACY * plain) else "turn"
