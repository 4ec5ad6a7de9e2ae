"""What the held-out pictures say of a trained classifier: its scores, its limits, what is novel."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bcn_keras.console import log
from bcn_keras.data.holdout import near_duplicate_radius
from bcn_keras.data.in_memory import read_pixels
from bcn_keras.data.index import Index
from bcn_keras.data.pixels import UnreadableError
from bcn_keras.hardware import in_parallel
from bcn_keras.metrics import novelty
from bcn_keras.metrics.calibration import HeldOut, fit_temperature, picture_weights
from bcn_keras.metrics.hierarchy import Hierarchy
from bcn_keras.metrics.ranking import require_finite
from bcn_keras.metrics.trade_off import TradeOff
from bcn_keras.pipeline.fitting import Fitted
from bcn_keras.probe.examples import FOLDS
from bcn_keras.runs.answering import vector_model
from bcn_keras.runs.record import RunRecord
from bcn_keras.runs.trust import Trust

# A val split of this size is truer than the folds, since it tests the final model.
ENOUGH_TO_CALIBRATE = 200
FOR_MEANS, FOR_CONTRAST = 30_000, 300  # Training pictures.


class Calibrated(NamedTuple):
    """`novel` is that of each held-out picture."""

    record: RunRecord
    trust: Trust
    novel: np.ndarray


def calibrate(fitted: Fitted, record: RunRecord) -> Calibrated:
    train, precision = fitted.index.split("train"), fitted.plan.correction.target_precision
    rows = novelty.sample(train.labels, FOR_MEANS, fitted.plan.seed)
    folds = fitted.start.folds[rows] if fitted.start.held_out else np.arange(len(rows)) % FOLDS
    known = _pictures(fitted, train.take(rows), folds)
    if found := _held_out(fitted, train):
        name, held_out, tested = found
        temperature = fit_temperature(held_out)
        trade_off = TradeOff.of(held_out, temperature, Hierarchy(train.lineages))
        thresholds = trade_off.thresholds(precision)._asdict()
        record = dataclasses.replace(
            record, temperature=temperature, calibrated_on=name, **thresholds
        )
        detector, novel = novelty.fit(known, tested, held_out)
    else:
        log.info("No pictures were held out, so the scores are not calibrated.")
        record = dataclasses.replace(record, parent_from=precision, novel_parent_from=precision)
        detector, novel, trade_off = novelty.fit_untested(known), np.zeros(0, bool), None
    radius = near_duplicate_radius(detector.centred(known.vectors), known.labels)
    record = dataclasses.replace(record, knows_novel=True, near_duplicate_radius=radius)
    return Calibrated(record, Trust(detector.sparing(_contrasts(fitted, train)), trade_off), novel)


def _held_out(fitted: Fitted, train: Index) -> tuple[str, HeldOut, novelty.Pictures] | None:
    val, folds = fitted.val_sample(), fitted.start.held_out
    # With no test split, val is what gets reported, so the folds are used where there are any.
    is_free = len(val) and (folds is None or "test" in fitted.index.splits)
    if is_free and (folds is None or len(val) >= min(len(folds.labels), ENOUGH_TO_CALIBRATE)):
        return "val", *_on_val(fitted, val)
    if folds is None:
        return None
    rows = np.asarray(folds.rows)
    return "folds", folds, _pictures(fitted, train.take(rows), fitted.start.folds[rows])


def _on_val(fitted: Fitted, val: Index) -> tuple[HeldOut, novelty.Pictures]:
    outputs = list(fitted.outputs(val))
    logits, vectors = (np.stack([each[name] for each in outputs]) for name in ("logits", "vector"))
    weights = picture_weights(val.labels, fitted.plan.is_balanced)
    tested = novelty.Pictures(vectors, val.labels, np.full(len(val), -1))
    return HeldOut(require_finite(logits), val.labels, weights), tested


def _pictures(fitted: Fitted, part: Index, folds: np.ndarray) -> novelty.Pictures:
    model = vector_model(fitted.classifier.backbone)
    batches = fitted.store.read(part, model.input).then(model).batches("Learning what is novel")
    return novelty.Pictures(np.concatenate(list(batches)), part.labels, folds)


def _contrasts(fitted: Fitted, train: Index) -> Iterator[float]:
    def contrast(file: str) -> float:
        try:
            return float(novelty.contrast(read_pixels(file, fitted.plan.pictures)[None])[0])
        except UnreadableError:  # It has gone since it was checked.
            return np.inf

    return in_parallel(
        contrast, train.files[novelty.sample(train.labels, FOR_CONTRAST, fitted.plan.seed)]
    )
