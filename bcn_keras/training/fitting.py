"""From a plan and checked pictures to a trained, corrected and calibrated classifier."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.analysis.calibration import (
    HeldOut,
    fit_temperature,
    fit_unsure_threshold,
    picture_weights,
)
from bcn_keras.console import log
from bcn_keras.data.holdout import find_units, hold_out
from bcn_keras.data.index import Index
from bcn_keras.models.classifier import Classifier
from bcn_keras.ops.class_weights import log_prior
from bcn_keras.serving.ranking import require_finite
from bcn_keras.training.journal import Journal
from bcn_keras.training.plan import Plan
from bcn_keras.training.settings import CorrectionSettings, TrainSettings
from bcn_keras.training.sources import FrozenBackbone, Source
from bcn_keras.training.stages import Stages
from bcn_keras.training.starts import start_directly, start_from_data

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
    """`index` shows any hold-out as its val split, and `settings` hold what a search chose."""

    classifier: Classifier
    frozen: FrozenBackbone
    index: Index
    counts: np.ndarray
    settings: TrainSettings
    folds: HeldOut | None = None
    trials: tuple[dict[str, Any], ...] = ()
    calibration: Calibration = dataclasses.field(default_factory=Calibration)

    def logits(self, part: Index) -> Source:
        return self.frozen.pooled(part, self.classifier.pooling).then(self.classifier.scorer)


def fit(plan: Plan, index: Index, frozen: FrozenBackbone, journal: Journal) -> Fitted:
    """Reads no test picture."""
    counts, index = index.counts(), _with_hold_out(index, plan.settings, frozen)
    if plan.settings.direct.start == "data":
        start = start_from_data(frozen, plan.settings, index.split("train"))
    else:
        start = start_directly(frozen, plan, index)
    classifier, settings, folds, trials = start
    if settings.takes_gradient_steps:
        stages = Stages(classifier, frozen, index, settings, journal)
        stages.run()
        frozen, folds = stages.frozen, None  # The folds spoke of the model before these steps.
    _correct(classifier, settings.correction, index.counts())
    journal.team.share(classifier.pooling.weights + classifier.scorer.weights)
    fitted = Fitted(classifier, frozen, index, counts, settings, folds, trials)
    return dataclasses.replace(fitted, calibration=_calibrate(fitted))


def _with_hold_out(index: Index, settings: TrainSettings, frozen: FrozenBackbone) -> Index:
    if not settings.val_fraction or "val" in index.splits:
        return index
    rows = np.flatnonzero(index.splits == "train")
    train = index.take(rows)
    vectors = frozen.vectors(train) if settings.model.is_pretrained else None
    units = find_units(train, vectors, HOLD_OUT_CLUSTERS)
    splits = index.splits.copy()
    splits[rows[hold_out(train.labels, units, settings.val_fraction, settings.seed)]] = "val"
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


def _calibrate(fitted: Fitted) -> Calibration:
    settings, val = fitted.settings, fitted.index.split("val")
    held_out, name = fitted.folds, "folds"
    # With no test split, val is what gets reported, so the folds are used where there are any.
    if len(val) and (held_out is None or "test" in fitted.index.splits):
        limit = MAX_CALIBRATION_LOGITS // len(val.class_names)
        val = val.take(np.sort(np.random.default_rng(settings.seed).permutation(len(val))[:limit]))
        if held_out is None or len(val) >= min(len(held_out.labels), ENOUGH_TO_CALIBRATE):
            logits = require_finite(np.concatenate(list(fitted.logits(val).batches("Calibrating"))))
            weights = picture_weights(val.labels, balanced=settings.goal == "balanced")
            held_out, name = HeldOut(logits, val.labels, weights), "val"
    if held_out is None:
        log.info("No pictures were held out, so the scores are not calibrated.")
        return Calibration()
    temperature = fit_temperature(held_out)
    precision = settings.correction.target_precision
    return Calibration(temperature, fit_unsure_threshold(held_out, temperature, precision), name)
