"""From a plan and checked pictures to a trained, corrected and calibrated classifier."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.console import log
from bcn_keras.data.holdout import find_units, hold_out
from bcn_keras.data.index import Index
from bcn_keras.features.store import FeatureStore
from bcn_keras.finetune.journal import Journal
from bcn_keras.finetune.stages import run_stages
from bcn_keras.finetune.starts import carry_over, start_from_data
from bcn_keras.metrics.calibration import (
    HeldOut,
    fit_temperature,
    fit_unsure_threshold,
    picture_weights,
)
from bcn_keras.metrics.ranking import require_finite
from bcn_keras.models.classifier import Classifier
from bcn_keras.ops.class_weights import log_prior
from bcn_keras.pipeline.building import build_classifier
from bcn_keras.pipeline.probing import Probed, probe
from bcn_keras.recipe.plan import Plan
from bcn_keras.recipe.settings import CorrectionSettings

HOLD_OUT_CLUSTERS = 10
MAX_CALIBRATION_LOGITS = 2**25
# A val split of this size is truer than the folds, since it tests the final model.
ENOUGH_TO_CALIBRATE = 200


class Calibration(NamedTuple):
    temperature: float = 1.0
    unsure_below: float = 0.5
    calibrated_on: str | None = None


@dataclasses.dataclass(frozen=True)
class Fitted:
    """`index` shows any hold-out as its val split, and `plan` holds what a search chose."""

    classifier: Classifier
    store: FeatureStore
    index: Index
    plan: Plan
    folds: HeldOut | None
    trials: tuple[dict[str, Any], ...]

    def logits(self, part: Index, doing: str = "Scoring") -> Iterator[np.ndarray]:
        pooled = self.store.pooled(part, self.classifier.pooling)
        return pooled.then(self.classifier.scorer).batches(doing)


def fit(plan: Plan, index: Index, store: FeatureStore, journal: Journal) -> Fitted:
    """Reads no test picture."""
    index = _with_hold_out(index, plan, store)
    start = probe if plan.search else _unsolved
    classifier, plan, folds, trials = start(plan, store, index.split("train"))
    store = dataclasses.replace(store, also=())
    if plan.stages:
        store = run_stages(plan.stages, plan.objective, classifier, store, index, journal)
    if plan.stages or plan.correction.rebalance != "none":
        folds = None  # They spoke of the model before these steps.
    _correct(classifier, plan.correction, index.counts())
    journal.workers.share(classifier.pooling.weights + classifier.scorer.weights)
    return Fitted(classifier, store, index, plan, folds, trials)


def _unsolved(plan: Plan, store: FeatureStore, train: Index) -> Probed:
    classifier, origin = build_classifier(plan, store), plan.situation.origin
    if not (origin and carry_over(origin, classifier, train.class_names)):
        start_from_data(classifier, plan.backbone, store, train, plan.seed)
    return Probed(classifier, plan)


def _with_hold_out(index: Index, plan: Plan, store: FeatureStore) -> Index:
    if not plan.val_fraction:
        return index
    rows = np.flatnonzero(index.splits == "train")
    train = index.take(rows)
    units = find_units(
        train, store.vectors(train) if plan.is_pretrained else None, HOLD_OUT_CLUSTERS
    )
    splits = index.splits.copy()
    splits[rows[hold_out(train.labels, units, plan.val_fraction, plan.seed)]] = "val"
    log.info("Holding out %d of the %d training pictures.", np.sum(splits == "val"), len(rows))
    return dataclasses.replace(index, splits=splits)


def _correct(classifier: Classifier, settings: CorrectionSettings, counts: np.ndarray) -> None:
    affine = classifier.scorer.get_layer("affine")
    if settings.rebalance == "tau_norm":
        norms = classifier.class_norms()
        # Relative to the mean norm, which keeps the logits at the size that they had.
        affine.scale.assign((norms.mean() / np.maximum(norms, 1e-12)) ** settings.norm_tau)
        for bias in (w for w in classifier.scorer.weights if w.name == "bias"):
            bias.assign(np.zeros(bias.shape))
    affine.shift.assign(-settings.prior_correction * log_prior(counts))


def calibrate(fitted: Fitted) -> Calibration:
    plan, val = fitted.plan, fitted.index.split("val")
    held_out, name = fitted.folds, "folds"
    # With no test split, val is what gets reported, so the folds are used where there are any.
    if len(val) and (held_out is None or "test" in fitted.index.splits):
        limit = MAX_CALIBRATION_LOGITS // len(val.class_names)
        val = val.take(np.sort(np.random.default_rng(plan.seed).permutation(len(val))[:limit]))
        if held_out is None or len(val) >= min(len(held_out.labels), ENOUGH_TO_CALIBRATE):
            logits = require_finite(np.concatenate(list(fitted.logits(val, "Calibrating"))))
            weights = picture_weights(val.labels, plan.is_balanced)
            held_out, name = HeldOut(logits, val.labels, weights), "val"
    if held_out is None:
        log.info("No pictures were held out, so the scores are not calibrated.")
        return Calibration()
    temperature = fit_temperature(held_out)
    precision = plan.correction.target_precision
    return Calibration(temperature, fit_unsure_threshold(held_out, temperature, precision), name)
