"""What the held-out pictures say of a trained classifier: its scores, its limits, what is novel."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bcn_keras.console import caveat
from bcn_keras.data.dataset import Dataset
from bcn_keras.data.directions import near_duplicate_radius
from bcn_keras.data.in_memory import read_pixels
from bcn_keras.data.pixels import UnreadableError
from bcn_keras.data.twins import Twins, sketched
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
    twins: Twins
    novel: np.ndarray


def calibrate(fitted: Fitted, record: RunRecord) -> Calibrated:
    train, precision = fitted.dataset.split("train"), fitted.plan.correction.target_precision
    rows = novelty.sample(train.labels, FOR_MEANS, fitted.plan.seed)
    folds = fitted.start.folds[rows] if fitted.start.held_out else np.arange(len(rows)) % FOLDS
    known, twins = _known(fitted, train, rows, folds)
    if found := _held_out(fitted, train, twins):
        name, held_out, tested = found
        temperature = fit_temperature(held_out)
        trade_off = TradeOff.of(held_out, temperature, Hierarchy(train.lineages))
        thresholds = trade_off.thresholds(precision)._asdict()
        record = dataclasses.replace(
            record, temperature=temperature, calibrated_on=name, **thresholds
        )
        detector, novel = novelty.fit(known, tested, held_out)
    else:
        caveat(
            "The scores are not calibrated: the model has learnt from all but the test pictures."
        )
        record = dataclasses.replace(record, parent_from=precision, novel_parent_from=precision)
        detector, novel, trade_off = novelty.fit_untested(known), np.zeros(0, bool), None
    radius = near_duplicate_radius(detector.centred(known.vectors), known.labels)
    record = dataclasses.replace(record, knows_novel=True, near_duplicate_radius=radius)
    trust = Trust(detector.sparing(_contrasts(fitted, train)), trade_off)
    return Calibrated(record, trust, twins, novel)


def _known(
    fitted: Fitted, train: Dataset, rows: np.ndarray, folds: np.ndarray
) -> tuple[novelty.Pictures, Twins]:
    """The vectors of `rows`, and sketches of all, in one pass that keeps no more than those."""
    is_kept, vectors, sketches, start = np.isin(np.arange(len(train)), rows), [], [], 0
    for batch in _vectors(fitted, train):
        vectors.append(batch[is_kept[start : start + len(batch)]])
        sketches.append(sketched(batch))
        start += len(batch)
    in_order = np.concatenate(vectors)[np.searchsorted(np.flatnonzero(is_kept), rows)]
    origin = fitted.plan.situation.origin
    twins = Twins.of(train, np.concatenate(sketches), origin.twins if origin else None)
    return novelty.Pictures(in_order, train.labels[rows], folds), twins


def _held_out(
    fitted: Fitted, train: Dataset, twins: Twins
) -> tuple[str, HeldOut, novelty.Pictures] | None:
    val, folds = fitted.val_sample(), fitted.start.held_out
    # With no test split, val is what gets reported, so the folds are used where there are any.
    is_free = len(val) and (folds is None or "test" in fitted.dataset.splits)
    is_enough = folds is None or len(val) >= min(len(folds.labels), ENOUGH_TO_CALIBRATE)
    if is_free and is_enough and (on_val := _on_val(fitted, val, twins)):
        return "val", *on_val
    if folds is None:
        return None
    rows = np.asarray(folds.rows)
    vectors = np.concatenate(list(_vectors(fitted, train.take(rows))))
    return "folds", folds, novelty.Pictures(vectors, train.labels[rows], fitted.start.folds[rows])


def _on_val(fitted: Fitted, val: Dataset, twins: Twins) -> tuple[HeldOut, novelty.Pictures] | None:
    outputs = list(fitted.outputs(val))
    logits, vectors = (np.stack([each[name] for each in outputs]) for name in ("logits", "vector"))
    if not (is_new := ~twins.among(val, sketched(vectors))).any():
        return None
    labels = val.labels[is_new]
    weights = picture_weights(labels, fitted.plan.is_balanced)
    # In a fold of their own, so that each is compared with all the training pictures.
    tested = novelty.Pictures(vectors[is_new], labels, np.full(len(labels), FOLDS))
    return HeldOut(require_finite(logits[is_new]), labels, weights), tested


def _vectors(fitted: Fitted, part: Dataset) -> Iterator[np.ndarray]:
    model = vector_model(fitted.classifier.backbone)
    return fitted.store.read(part, model.input).then(model).batches("Learning what is novel")


def _contrasts(fitted: Fitted, train: Dataset) -> Iterator[float]:
    def contrast(file: str) -> float:
        try:
            return float(novelty.contrast(read_pixels(file, fitted.plan.pictures)[None])[0])
        except UnreadableError:  # It has gone since it was checked.
            return np.inf

    return in_parallel(
        contrast, train.files[novelty.sample(train.labels, FOR_CONTRAST, fitted.plan.seed)]
    )
