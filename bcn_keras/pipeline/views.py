"""Tests of a classifier on held-out pictures: which views keep a label, and what tuning gains."""

import dataclasses

import numpy as np

from bcn_keras.console import log
from bcn_keras.data.dataset import Dataset
from bcn_keras.distribute.workers import Workers
from bcn_keras.features.store import FeatureStore
from bcn_keras.metrics.calibration import HeldOut, fit_temperature, picture_weights
from bcn_keras.metrics.ranking import require_finite
from bcn_keras.models.classifier import Classifier

KEPT_ACCURACY = 0.85  # A view keeps the label if it keeps this share of the accuracy.


def held_out(
    classifier: Classifier, store: FeatureStore, pictures: Dataset, is_balanced: bool
) -> HeldOut:
    batches = store.pooled(pictures, classifier.pooling).then(classifier.scorer).batches("Testing")
    logits = require_finite(np.concatenate(list(batches)))
    return HeldOut(logits, pictures.labels, picture_weights(pictures.labels, is_balanced))


def errors(answers: HeldOut) -> np.ndarray:
    return answers.squared_errors(fit_temperature(answers))


def augmentation_for(classifier: Classifier, store: FeatureStore, pictures: Dataset) -> str:
    """The strongest that the data allows: plankton has no up or down, a car has, and text more."""
    plain, mirrored, turned = (
        held_out(classifier, dataclasses.replace(store, view=view), pictures, True).accuracy()
        for view in ("plain", "mirrored", "turned")
    )
    log.info(
        "Held out, the probe scores %.1f%%, mirrored %.1f%%, and turned %.1f%%.",
        *(100 * x for x in (plain, mirrored, turned)),
    )
    if Workers(store.strategy).anywhere(mirrored < KEPT_ACCURACY * plain):
        return "none"
    return "crop" if Workers(store.strategy).anywhere(turned < KEPT_ACCURACY * plain) else "turn"
