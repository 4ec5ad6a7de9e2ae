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
from bcn_keras.runs.answering import vector_model
from bcn_keras.runs.record import RunRecord
from bcn_keras.runs.trust import Trust

# A val split of this size is truer than the folds, since it tests the final model.
ENOUGH_TO_CALIBRATE = 200
FOR_MEANS, FOR_CONTRAST = 30_000, 300  # Training pictures.


class Calibrated(NamedTuple):
    """`novel` is that of each held-out picture."""

    record: RunRecord
    trust: Trust = Trust()
    novel: np.ndarray | None = None


def calibrate(fitted: Fitted, record: RunRecord) -> Calibrated:
    plan, val, folds = fitted.plan, fitted.val_sample(), fitted.start.held_out
    precision, train = plan.correction.target_precision, fitted.index.split("train")
    # With no test split, val is what gets reported, so the folds are used where there are any.
    is_free = len(val) and (folds is None or "test" in fitted.index.splits)
    if is_free and (folds is None or len(val) >= min(len(folds.labels), ENOUGH_TO_CALIBRATE)):
        name, (held_out, tested) = "val", _on_val(fitted, val)
    elif folds:
        name, held_out, rows = "folds", folds, np.asarray(folds.rows)
        tested = _pictures(fitted, train.take(rows), fitted.start.folds[rows])
    else:
        log.info("No pictures were held out, so scores are not calibrated and nothing is novel.")
        return Calibrated(dataclasses.replace(record, parent_from=precision))

    temperature = fit_temperature(held_out)
    trade_off = TradeOff.of(held_out, temperature, Hierarchy(train.lineages))
    rows = novelty.sample(train.labels, FOR_MEANS, plan.seed)
    known = _pictures(fitted, train.take(rows), fitted.start.folds[rows] if name == "folds" else 0)
    detector, novel = novelty.fit(known, tested, held_out)
    detector = detector.sparing(_contrasts(fitted, train))
    record = dataclasses.replace(
        record,
        temperature=temperature,
        calibrated_on=name,
        knows_novel=True,
        near_duplicate_radius=near_duplicate_radius(detector.centred(known.vectors), known.labels),
        **trade_off.thresholds(precision)._asdict(),
    )
    return Calibrated(record, Trust(detector, trade_off), novel)


def _on_val(fitted: Fitted, val: Index) -> tuple[HeldOut, novelty.Pictures]:
    outputs = list(fitted.outputs(val))
    logits, vectors = (np.stack([each[name] for each in outputs]) for name in ("logits", "vector"))
    weights = picture_weights(val.labels, fitted.plan.is_balanced)
    tested = novelty.Pictures(vectors, val.labels, np.full(len(val), -1))
    return HeldOut(require_finite(logits), val.labels, weights), tested


def _pictures(fitted: Fitted, part: Index, folds: np.ndarray | int) -> novelty.Pictures:
    model = vector_model(fitted.classifier.backbone)
    batches = fitted.store.read(part, model.input).then(model).batches("Learning what is novel")
    return novelty.Pictures(
        np.concatenate(list(batches)), part.labels, np.broadcast_to(folds, len(part))
    )


def _contrasts(fitted: Fitted, train: Index) -> Iterator[float]:
    def contrast(file: str) -> float:
        try:
            return float(novelty.contrast(read_pixels(file, fitted.plan.pictures)[None])[0])
        except UnreadableError:  # It has gone since it was checked.
            return np.inf

    return in_parallel(
        contrast, train.files[novelty.sample(train.labels, FOR_CONTRAST, fitted.plan.seed)]
    )
