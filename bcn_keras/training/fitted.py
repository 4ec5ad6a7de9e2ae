"""The types that the steps of training share: their `FitInputs`, and the `Fitted` classifier."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.dataset.places import NO_PLACES, Places
from bcn_keras.dataset.pool import NO_PICTURES, PseudoLabels
from bcn_keras.dataset.table import Dataset, picture_weights, random_rows
from bcn_keras.features.store import FeatureStore
from bcn_keras.inference.calibration import HeldOut, fit_temperature, require_finite
from bcn_keras.models.classifier import Classifier
from bcn_keras.training.recipe.recipe import Recipe

MAX_VALIDATION_LOGITS = 2**25  # Pictures times classes, so that they fit in memory.


class FitInputs(NamedTuple):
    """The data that a classifier is fitted to.

    Attributes:
        store: The backbone's features.
        dataset: The labelled pictures. Any hold-out stands in it as the val split.
        pool: The unlabelled pictures.
        places: The column, such as a site, in which new pictures may differ.
    """

    store: FeatureStore
    dataset: Dataset
    pool: Dataset = NO_PICTURES
    places: Places = NO_PLACES


class CrossValidation(NamedTuple):
    """The cross-validation of a solved head.

    Attributes:
        numbers: Each training picture's fold.
        held_out: The head's predictions for the folds that it was not fitted on.
        nested: Computes calibrated predictions that owe nothing to the head's having been chosen
            as the best of many. `None` where that cannot be done.
    """

    numbers: np.ndarray
    held_out: HeldOut
    nested: Callable[[], HeldOut] | None = None


class Fitted(NamedTuple):
    """A classifier, and how it came about.

    Attributes:
        recipe: The recipe, with all that has been chosen.
        store: The features of the classifier's backbone.
        dataset: The labelled pictures. Any hold-out stands in it as the val split.
        folds: The head's cross-validation. `None` if there was none, or later steps outdated it.
        findings: What the race and the folds showed, as fields of the run's record.
        pseudo_labels: Those of the unlabelled pictures, if the classifier has learnt from any.
        places: The column, such as a site, in which new pictures may differ.
    """

    classifier: Classifier
    recipe: Recipe
    store: FeatureStore
    dataset: Dataset
    folds: CrossValidation | None = None
    findings: Mapping[str, Any] = MappingProxyType({})
    pseudo_labels: PseudoLabels | None = None
    places: Places = NO_PLACES

    def logits(self, pictures: Dataset, title: str) -> np.ndarray:
        """Returns the uncalibrated logits of the pictures. `title` is the progress bar's."""
        pipeline = self.store.through(pictures, self.classifier.pooling, self.classifier.scorer)
        return np.stack(list(pipeline.outputs(title)))

    def test_on(self, pictures: Dataset) -> HeldOut:
        """Returns the logits of labelled pictures, weighted as the recipe's goal asks."""
        logits = require_finite(self.logits(pictures, "Testing"))
        weights = picture_weights(pictures.labels, self.recipe.is_balanced)
        return HeldOut(logits, pictures.labels, weights)

    def temperature(self) -> float:
        """Returns the temperature that calibrates the folds' logits, or 1 if there are none."""
        return fit_temperature(self.folds.held_out) if self.folds else 1.0

    def val_sample(self) -> Dataset:
        """Returns the val split, or a random part of it if its logits would not fit in memory."""
        val = self.dataset.split("val")
        limit = MAX_VALIDATION_LOGITS // len(val.class_names)
        return val.take(random_rows(len(val), limit, self.recipe.seed))
