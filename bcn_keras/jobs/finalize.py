"""From a fitted classifier to a run: its calibration, its test of novelty, and its figures."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from bcn_keras.common.batches import stacked
from bcn_keras.common.console import caveat, caveats, log, some
from bcn_keras.dataset.directions import near_duplicate_radius
from bcn_keras.dataset.near_duplicates import NearDuplicateIndex, sketched
from bcn_keras.dataset.pictures import contrasts
from bcn_keras.dataset.places import classes_of_one_place, places_of
from bcn_keras.dataset.splits import BURST_SIZE, BY_SIZE, FOLDS, Splits
from bcn_keras.dataset.table import Dataset, picture_weights, rows_by_class
from bcn_keras.inference import novelty
from bcn_keras.inference.calibration import HeldOut, fit_temperature, require_finite
from bcn_keras.inference.decision import Evidence
from bcn_keras.inference.hierarchy import Hierarchy
from bcn_keras.inference.novelty import LabelledVectors, Tested
from bcn_keras.inference.trade_off import Thresholds, TradeOff
from bcn_keras.models.classifier import vector_model
from bcn_keras.reports.evaluation import score
from bcn_keras.reports.places import scored_places
from bcn_keras.reports.scores import TOP_K, Scored
from bcn_keras.runs.record import RunRecord
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.fitting import val_sample
from bcn_keras.training.probe.solving import Fitted
from bcn_keras.training.recipe.recipe import Recipe

# A val split of this size is truer than the folds, since it tests the final model.
ENOUGH_TO_CALIBRATE = 200
FOR_MEANS, FOR_CONTRAST = 30_000, 300  # Training pictures.
FEWEST_PER_CLASS = 2
FEWEST_FAIR = 20  # Pictures, to give a headline.


class _Unseen(NamedTuple):
    """The pictures to calibrate on: where from, `val` or `folds`, and their logits and vectors."""

    source: str
    held_out: HeldOut
    vectors: LabelledVectors
    units: np.ndarray

    @classmethod
    def of(
        cls, source: str, pictures: Dataset, held_out: HeldOut, vectors: LabelledVectors
    ) -> Self:
        return cls(source, held_out, vectors, Splits.of(pictures, vectors.vectors, BY_SIZE).units)


def finalize(
    fitted: Fitted, record: RunRecord, table: Dataset, folder: Path, origin: StoredRun | None
) -> tuple[StoredRun, Dataset, Scored]:
    """The calibrated run, its table, and its answers for the most independent pictures."""
    fitted = fitted._replace(dataset=fitted.places.grouped(fitted.dataset))
    classifier, recipe, store, dataset, folds, findings, *_ = fitted
    train = dataset.split("train")
    rows = _each_class(train.labels, FOR_MEANS, recipe.seed)
    vectors, sketches = _vectors(fitted, train, rows)
    numbers = folds.numbers[rows] if folds else np.arange(len(rows)) % FOLDS
    known = LabelledVectors(vectors, train.labels[rows], numbers)
    twins = NearDuplicateIndex.of(train, sketches, origin.twins if origin else None)
    unseen = _held_out(fitted, train, twins)
    temperature, trade_off, thresholds = _calibration(recipe, train, unseen)
    detector, is_novel, caught = _detector(fitted, train, known, unseen)
    record = dataclasses.replace(
        record,
        class_norms=np.round(classifier.class_norms(), 6).tolist(),
        class_lineages=list(map(list, table.lineages)) if any(table.lineages) else [],
        precision=store.precision,
        temperature=temperature,
        calibrated_on=unseen.source if unseen else None,
        knows_novel=True,
        novel_caught=caught,
        near_duplicate_radius=near_duplicate_radius(detector.centred(vectors), known.labels),
        **thresholds._asdict(),
        **findings,
        **_of_places(train, fitted.places.column),
    )
    decision = record.decision(detector, trade_off)
    run = StoredRun(folder, record, decision, classifier.as_model(), twins)
    table = _marked_as_seen(table, train, "backbone" if recipe.tunes_backbone else "head")
    return run, table, _scored(run, fitted, table, is_novel)


def _of_places(train: Dataset, column: str | None) -> dict[str, Any]:
    """Gives the record's fields about places, and warns of classes that have only one."""
    if not column:
        return {}
    places = places_of(train, column)
    confined = classes_of_one_place(train, places)
    if len({*places} - {""}) == 1:
        caveat(f"All the pictures have one {column!r}, so nothing shows how it does at another.")
    elif confined:
        caveat(
            f"The pictures of these classes each come from one {column!r}, so the model may have "
            f"learnt that and not the class: {some(confined, 20)}."
        )
    is_held_out = bool(np.any((train.groups == places) & (places != "")))
    return {"place_column": column, "holds_out_places": is_held_out, "one_place_classes": confined}


def _calibration(
    recipe: Recipe, train: Dataset, unseen: _Unseen | None
) -> tuple[float, TradeOff | None, Thresholds]:
    """The temperature, the held-out answers under it, and the thresholds that those give."""
    if not unseen:
        caveat(
            "The scores are not calibrated, and no answer is sure: the model has learnt from all "
            "but the test pictures. Others in a val split would calibrate them."
        )
        return 1.0, None, Thresholds()
    temperature = fit_temperature(unseen.held_out)
    trade_off = TradeOff.of(unseen.held_out, unseen.units, temperature, Hierarchy(train.lineages))
    return temperature, trade_off, trade_off.thresholds(recipe.target_precision)


def _detector(
    fitted: Fitted, train: Dataset, known: LabelledVectors, unseen: _Unseen | None
) -> Tested:
    recipe = fitted.recipe
    if unseen:
        units = len({*unseen.units})
        if fitted.places.column:  # A place has many scenes. As one unit, nothing would be novel.
            units = max(units, len(unseen.units) // BURST_SIZE)
        tested = novelty.fit(known, unseen.vectors, unseen.held_out, units)
    else:
        tested = Tested(novelty.fit_untested(known), np.zeros(0, bool), None)
    sample = train.take(_each_class(train.labels, FOR_CONTRAST, recipe.seed))
    return tested._replace(novelty=tested.novelty.sparing(contrasts(sample, recipe.pictures)))


def _marked_as_seen(table: Dataset, train: Dataset, part: str) -> Dataset:
    trained = {*train.keys}
    is_trained = np.array([key in trained for key in table.keys], bool)
    is_deeper = is_trained & (table.seen_by != "backbone")
    return dataclasses.replace(table, seen_by=np.where(is_deeper, part, table.seen_by))


def _each_class(labels: np.ndarray, limit: int, seed: int) -> np.ndarray:
    """Rows of every class, and no more than `limit` unless the classes are very many."""
    classes, rng = rows_by_class(labels), np.random.default_rng(seed)
    cap = max(limit // len(classes), FEWEST_PER_CLASS)
    return np.sort(np.concatenate([rng.permutation(rows)[:cap] for rows in classes]))


def _vectors(fitted: Fitted, part: Dataset, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The vectors of `rows`, and sketches of all, in one pass that keeps no more than those."""
    stream = fitted.store.through(part, vector_model(fitted.classifier.backbone))
    kept, sketches = dict.fromkeys(rows.tolist()), []
    for row, vector in enumerate(stream.outputs("Learning what is novel")):
        sketches.append(sketched(vector[None])[0])
        if row in kept:
            kept[row] = vector.copy()
    return np.array(list(kept.values())), np.stack(sketches)


def _held_out(fitted: Fitted, train: Dataset, twins: NearDuplicateIndex) -> _Unseen | None:
    val, folds = val_sample(fitted), fitted.folds
    if folds and fitted.places.is_blamed:  # The folds are of new places, and so must it be.
        val = val.take(~np.isin(val.groups, train.groups[train.groups != ""]))
    # With no test split, val is what gets reported, so the folds are used where there are any.
    is_free = len(val) and (folds is None or "test" in fitted.dataset.splits)
    is_enough = folds is None or len(val) >= min(len(folds.held_out.labels), ENOUGH_TO_CALIBRATE)
    if is_free and is_enough:
        outputs = stacked(list(fitted.store.answers(val, fitted.classifier)))
        if (is_new := ~twins.among(val, sketched(outputs["vector"]))).any():
            labels, logits = val.labels[is_new], require_finite(outputs["logits"][is_new])
            # In a fold of their own, so that each is compared with all the training pictures.
            tested = LabelledVectors(outputs["vector"][is_new], labels, np.full(len(labels), FOLDS))
            weights = picture_weights(labels, fitted.recipe.is_balanced)
            return _Unseen.of("val", val.take(is_new), HeldOut(logits, labels, weights), tested)
    if folds is None:
        return None
    rows = np.asarray(folds.held_out.rows)
    vectors, _ = _vectors(fitted, train.take(rows), np.arange(len(rows)))
    tested = LabelledVectors(vectors, train.labels[rows], folds.numbers[rows])
    return _Unseen.of("folds", train.take(rows), folds.held_out, tested)


def _scored(run: StoredRun, fitted: Fitted, table: Dataset, novel_in_folds: np.ndarray) -> Scored:
    """On the test split; failing that val, then the folds, then the training pictures."""
    train = fitted.dataset.split("train")
    outputs_of = functools.partial(fitted.store.answers, classifier=fitted.classifier)
    for split in ("test", "val"):
        if scored := score(run, split, table.split(split), table, outputs_of):
            return scored
    if fitted.recipe.val_fraction and len(held := fitted.dataset.split("val")):
        is_fair = _fair_sample(held)
        if scored := score(run, "val", held.take(is_fair), table, outputs_of):
            left_out = {**scored.left_out, "picked": int(np.sum(~is_fair))}
            return dataclasses.replace(scored, left_out=left_out)
    if fitted.folds and (detector := run.decision.novelty):
        _, held_out, estimate = fitted.folds
        logits = estimate().logits * run.record.temperature if estimate else held_out.logits
        tested = train.take(np.asarray(held_out.rows))
        is_fair = _fair_sample(tested)
        tested, logits, is_novel = tested.take(is_fair), logits[is_fair], novel_in_folds[is_fair]
        is_blank = detector.is_blank(np.fromiter(contrasts(tested, run.pictures), float))
        answers = run.decision.answers(Evidence(logits, is_novel | is_blank, is_blank), TOP_K)
        units = Splits.of(tested, fitted.store.vectors(tested), BY_SIZE).units
        places = scored_places(run.record, tested, None)
        return Scored(
            *("folds", tested, answers, run.record, run.decision),
            left_out={"picked": int(np.sum(~is_fair))},
            caveats=caveats(),
            units=units,
            places=places,
        )
    log.warning("No picture could be held out: the figures are those of the training pictures.")
    scored = score(run, "train", train, table, outputs_of)
    assert scored
    return scored


def _fair_sample(pictures: Dataset) -> np.ndarray:
    """Masks the pictures that no review has picked, or all of them if too few are such."""
    is_fair = ~pictures.is_picked.astype(bool)
    if is_fair.sum() >= FEWEST_FAIR and len({*pictures.labels[is_fair]}) > 1:
        return is_fair
    if not is_fair.all():
        caveat(
            "The figures rest on pictures that the review has picked, which can be far harder "
            "or easier than the rest. `review --audit=100` draws a fair sample."
        )
    return np.ones(len(pictures), bool)
