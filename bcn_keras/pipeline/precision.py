"""The check that a head, fitted on features in bfloat16 or int8, can be served in float32 too."""

import dataclasses

import numpy as np

from bcn_keras.console import log
from bcn_keras.data.dataset import Dataset
from bcn_keras.features.store import FeatureStore
from bcn_keras.metrics.calibration import fit_temperature
from bcn_keras.pipeline import views
from bcn_keras.pipeline.probing import Probed

PICTURES = 16
# Of a calibrated logit. A score then moves by a quarter of that at most, and either way alike.
MAX_DEVIATION = 0.25


def is_harmless(probed: Probed, store: FeatureStore, train: Dataset) -> bool:
    """It compares logits, since the scores of training pictures are near 1 whatever happens."""
    if store.precision == "float32":
        return True
    sample = train.take(np.sort(np.random.default_rng(0).permutation(len(train))[:PICTURES]))
    half, full = (
        views.held_out(probed.classifier, each, sample, is_balanced=False).logits
        for each in (store, dataclasses.replace(store, precision="float32", also=()))
    )
    temperature = fit_temperature(probed.held_out) if probed.held_out else 1.0
    deviation = float(np.std(half - full, axis=1).mean()) / temperature
    if deviation <= MAX_DEVIATION:
        log.info("The features are in %s, which moves a logit by %.2f.", store.precision, deviation)
        return True
    log.warning(
        "%s moves a logit by %.2f, so the work is redone in float32.", store.precision, deviation
    )
    return False
