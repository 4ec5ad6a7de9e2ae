"""Which views keep a picture's class: plankton has no up or down, a car has, and text more."""

import dataclasses

import numpy as np

from bcn_keras.dataset.directions import unit_vectors
from bcn_keras.dataset.splits import FOLDS, Splits
from bcn_keras.dataset.table import Dataset, picture_weights
from bcn_keras.features.store import FeatureStore
from bcn_keras.images.framing import VIEWS, Augmentation
from bcn_keras.models import solvers
from bcn_keras.training.search import class_sample, fold_pairs

TESTED_ON, PER_CLASS = 500, 10  # Pictures, and the fewest that a class is thinned to.
PENALTY = 0.2
KEPT_ACCURACY = 0.85  # A view keeps the class if it keeps this share of the accuracy.


def strongest_augmentation(store: FeatureStore, train: Dataset, seed: int) -> Augmentation:
    """By how a head that has seen only plain pictures answers other pictures' views."""
    sample = train.take(class_sample(train.labels, TESTED_ON, PER_CLASS, seed))
    stores = (dataclasses.replace(store, view=view, also=()) for view in VIEWS)
    views = np.stack([unit_vectors(each.vectors(sample)) for each in stores])
    folds = Splits.of(sample, views[0], FOLDS).folds(FOLDS, seed)
    labels, accuracies = sample.labels, np.zeros(len(VIEWS))
    weights = picture_weights(labels, balanced=True)
    for fitted, tested in fold_pairs(labels, folds):
        [head] = solvers.ridge([views[0, fitted]], labels[fitted], labels.max() + 1, [PENALTY])
        accuracies += (head(views[:, tested]).argmax(axis=2) == labels[tested]) @ weights[tested]
    plain, mirrored, turned = accuracies.tolist()
    if store.workers.anywhere(mirrored < KEPT_ACCURACY * plain):
        return "none"
    return "crop" if store.workers.anywhere(turned <= KEPT_ACCURACY * plain) else "turn"
