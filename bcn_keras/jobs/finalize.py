"""Turns a fitted classifier into a run: calibrates it, fits its novelty detector, and scores it."""

import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.special

from bcn_keras.common.batches import stacked
from bcn_keras.common.console import caveat, caveats, log, some
from bcn_keras.dataset.directions import near_duplicate_radius
from bcn_keras.dataset.identity import vanished
from bcn_keras.dataset.near_duplicates import NearDuplicateIndex, sketched
from bcn_keras.dataset.pictures import contrasts
from bcn_keras.dataset.places import classes_of_one_place, places_of
from bcn_keras.dataset.splits import BURST_SIZE, BY_SIZE, FOLDS, Splits
from bcn_keras.dataset.table import Dataset, picture_weights, rows_by_class
from bcn_keras.inference import novelty
from bcn_keras.inference.calibration import HeldOut, fit_temperature, require_finite
from bcn_keras.inference.decision import Evidence
from bcn_keras.inference.hierarchy import Hierarchy
from bcn_keras.inference.novelty import FittedNovelty, LabelledVectors
from bcn_keras.inference.recall import ClassScores, RecallLimit, wanted_recalls
from bcn_keras.inference.trade_off import Thresholds, TradeOff
from bcn_keras.models.classifier import vector_model
from bcn_keras.reports.evaluation import score
from bcn_keras.reports.places import scored_places
from bcn_keras.reports.scores import TOP_K, Scored
from bcn_keras.runs.record import RunRecord
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.fitted import CrossValidation, Fitted
from bcn_keras.training.recipe.recipe import Recipe

# A val split of this size is truer than the folds, since it tests the final model.
MIN_VAL_TO_CALIBRATE = 200
MAX_PICTURES_FOR_NOVELTY = 30_000
MAX_PICTURES_FOR_CONTRAST = 300
MIN_PER_CLASS = 2  # In those two samples.
VANISHED = "gone or changed while the job ran"
MIN_FAIR_PICTURES = 20  # To give a headline from the pictures that no review has picked.


class NewRun(NamedTuple):
    """A run that is ready to be stored.

    Attributes:
        table: Its pictures, marked with what the model has learnt from.
        recipe: How it was trained.
        scored: Its answers for labelled pictures. `None` if it has none.
    """

    run: StoredRun
    table: Dataset
    recipe: Recipe
    scored: Scored | None


class _CalibrationSet(NamedTuple):
    """The pictures to calibrate on, which the model that answered them had not learnt from.

    Attributes:
        source: `val` or `folds`.
        held_out: Their logits.
        vectors: Their vectors.
    """

    source: str
    pictures: Dataset
    held_out: HeldOut
    vectors: LabelledVectors


def finalize(
    fitted: Fitted, record: RunRecord, table: Dataset, folder: Path, origin: StoredRun | None = None
) -> NewRun:
    """Calibrates a classifier, fits its novelty detector, and scores it. It writes nothing.

    Args:
        fitted: The classifier.
        record: The run's record so far.
        table: All the job's pictures.
        folder: Where the run will be stored.
        origin: Any run that it started from, whose thumbnails need not be made again.
    """
    fitted = fitted._replace(dataset=fitted.places.grouped(fitted.dataset))
    recipe = fitted.recipe
    learnt_part = "backbone" if recipe.changes_backbone else "head"
    table = _mark_as_seen(table, fitted.dataset.split("train"), learnt_part)
    if recipe.stages:
        fitted, table = _without_vanished(fitted, table)
    train = fitted.dataset.split("train")
    known, sketches = _training_vectors(fitted, train)
    earlier = origin.near_duplicates if origin else None
    near_duplicates = NearDuplicateIndex.of(train, sketches, earlier)

    unseen = _calibration_set(fitted, train, near_duplicates)
    if unseen:
        units = Splits.of(unseen.pictures, unseen.vectors.vectors, BY_SIZE).units
        temperature = fit_temperature(unseen.held_out)
        trade_off = TradeOff.of(unseen.held_out, units, temperature, Hierarchy(train.lineages))
        thresholds = trade_off.thresholds(recipe.target_precision)
        logits, labels, weights, _ = unseen.held_out
        scores = scipy.special.softmax(logits / temperature, axis=1)
        class_scores = ClassScores.of(scores, labels, weights, units)
        tested = novelty.fit(known, unseen.vectors, unseen.held_out, _count_scenes(fitted, units))
    else:
        caveat(
            "The scores are not calibrated, and no answer is sure: the model has learnt from all "
            "but the test pictures. Others in a val split would calibrate them."
        )
        temperature, trade_off, class_scores, thresholds = 1.0, None, None, Thresholds()
        tested = FittedNovelty(novelty.fit_without_held_out(known), np.zeros(0, bool), None)
    detector, is_novel_in_folds, share_caught = tested
    sample = train.take(_sample_each_class(train.labels, MAX_PICTURES_FOR_CONTRAST, recipe.seed))
    detector = detector.with_blank_threshold(contrasts(sample, recipe.pictures))

    record = dataclasses.replace(
        record,
        class_norms=np.round(fitted.classifier.class_norms(), 6).tolist(),
        class_lineages=list(map(list, table.lineages)) if any(table.lineages) else [],
        precision=fitted.store.dtype,
        temperature=temperature,
        calibrated_on=unseen.source if unseen else None,
        recall_limits=[limit._asdict() for limit in _recall_limits(recipe, record, class_scores)],
        trained_on_boxes=2 * sum(map(bool, train.boxes)) > len(train),
        knows_novel=True,
        novel_caught=share_caught,
        near_duplicate_radius=near_duplicate_radius(detector.centred(known.vectors), known.labels),
        **thresholds._asdict(),
        **fitted.findings,
        **_place_fields(train, fitted.places.column),
    )
    decision = record.decision(detector, trade_off, class_scores)
    run = StoredRun(folder, record, decision, fitted.classifier.as_model(), near_duplicates)
    return NewRun(run, table, recipe, _score(run, fitted, table, is_novel_in_folds))


def _recall_limits(
    recipe: Recipe, record: RunRecord, class_scores: ClassScores | None
) -> list[RecallLimit]:
    """Fits the thresholds of `--min_recall`, and warns where they prove less than is wanted."""
    wanted = wanted_recalls(recipe.min_recall, record.vocabulary())
    if not class_scores:
        if wanted:
            caveat("--min_recall does nothing, since no picture was held out. Give a val split.")
        return []
    limits = class_scores.limits(wanted, record.class_names)
    unproven = [limit.name for limit in limits if limit.proven < limit.wanted]
    if unproven:
        caveat(f"The recall that --min_recall asks for is not proven for {some(unproven)}.")
    return limits


def _without_vanished(fitted: Fitted, table: Dataset) -> tuple[Fitted, Dataset]:
    """Leaves out the pictures that have gone during the gradient stages, which may take days."""
    has_vanished = fitted.store.workers.anywhere(vanished(fitted.dataset))
    if not has_vanished.any():
        return fitted, table
    paths = fitted.dataset.paths[has_vanished].tolist()
    caveat(f"{len(paths):,} pictures have gone or changed while the job ran: {some(paths)}.")
    lost_paths = set(paths)
    is_lost = np.array([path in lost_paths for path in table.paths])
    table = dataclasses.replace(table, problems=np.where(is_lost, VANISHED, table.problems))
    return fitted._replace(dataset=fitted.dataset.take(~has_vanished)), table


def _training_vectors(fitted: Fitted, train: Dataset) -> tuple[LabelledVectors, np.ndarray]:
    """Passes the training pictures through the backbone once, and keeps little of each.

    Returns:
        A sample's vectors, for the novelty detector, and every picture's shortened vector, its
        sketch, for the index of near-duplicates.
    """
    rows = _sample_each_class(train.labels, MAX_PICTURES_FOR_NOVELTY, fitted.recipe.seed)
    is_sampled = np.isin(np.arange(len(train)), rows)
    vectors, sketches = [], []
    pipeline = fitted.store.through(train, vector_model(fitted.classifier.backbone))
    for row, vector in enumerate(pipeline.outputs("Learning what is novel")):
        sketches.append(sketched(vector[None])[0])
        if is_sampled[row]:
            vectors.append(vector.copy())  # Or it would keep its whole batch in memory.
    folds = fitted.folds.numbers[rows] if fitted.folds else np.arange(len(rows)) % FOLDS
    return LabelledVectors(np.array(vectors), train.labels[rows], folds), np.stack(sketches)


def _sample_each_class(labels: np.ndarray, total: int, seed: int) -> np.ndarray:
    """Draws rows of every class, and no more than `total` unless the classes are very many."""
    classes = rows_by_class(labels)
    cap = max(total // len(classes), MIN_PER_CLASS)
    rng = np.random.default_rng(seed)
    return np.sort(np.concatenate([rng.permutation(rows)[:cap] for rows in classes]))


def _calibration_set(
    fitted: Fitted, train: Dataset, near_duplicates: NearDuplicateIndex
) -> _CalibrationSet | None:
    """Chooses between the val split and the folds, and returns `None` if there is neither."""
    val, folds = fitted.val_sample(), fitted.folds
    if not folds:
        return _from_val(fitted, val, near_duplicates)
    if fitted.places.holds_out_column:
        # The folds are of new places, and so must the val pictures be.
        val = val.take(~np.isin(val.groups, train.groups[train.groups != ""]))
    is_val_reported = "test" not in fitted.dataset.splits
    is_val_enough = len(val) >= min(len(folds.held_out.labels), MIN_VAL_TO_CALIBRATE)
    from_val = None
    if is_val_enough and not is_val_reported:
        from_val = _from_val(fitted, val, near_duplicates)
    return from_val or _from_folds(fitted, folds, train)


def _from_val(
    fitted: Fitted, val: Dataset, near_duplicates: NearDuplicateIndex
) -> _CalibrationSet | None:
    """Answers the val pictures that are no near-duplicates of training pictures, if any."""
    if not len(val):
        return None
    outputs = stacked(list(fitted.store.answers(val, fitted.classifier)))
    is_new = ~near_duplicates.has_near_duplicate(val, sketched(outputs["vector"]))
    if not is_new.any():
        return None
    labels = val.labels[is_new]
    weights = picture_weights(labels, fitted.recipe.is_balanced)
    held_out = HeldOut(require_finite(outputs["logits"][is_new]), labels, weights)
    # In a fold of their own, so that each is compared with all the training pictures.
    vectors = LabelledVectors(outputs["vector"][is_new], labels, np.full(len(labels), FOLDS))
    return _CalibrationSet("val", val.take(is_new), held_out, vectors)


def _from_folds(fitted: Fitted, folds: CrossValidation, train: Dataset) -> _CalibrationSet:
    rows = np.asarray(folds.held_out.rows)
    pictures = train.take(rows)
    vectors = LabelledVectors(
        fitted.store.joined_vectors(pictures), pictures.labels, folds.numbers[rows]
    )
    return _CalibrationSet("folds", pictures, folds.held_out, vectors)


def _count_scenes(fitted: Fitted, units: np.ndarray) -> int:
    """Counts the independent scenes among the calibration pictures, for the novelty threshold."""
    num_units = len({*units})
    if fitted.places.column:  # A place has many scenes. As one unit, nothing would be novel.
        return max(num_units, len(units) // BURST_SIZE)
    return num_units


def _place_fields(train: Dataset, column: str | None) -> dict[str, Any]:
    """Returns the record's fields about places, and warns of classes that have only one."""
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


def _mark_as_seen(table: Dataset, train: Dataset, part: str) -> Dataset:
    """Notes in the table that the model's `part` has learnt from the training pictures.

    What an earlier run's backbone has learnt from stays marked so.
    """
    trained = {*train.keys}
    is_trained = np.array([key in trained for key in table.keys], bool)
    is_marked = is_trained & (table.seen_by != "backbone")
    return dataclasses.replace(table, seen_by=np.where(is_marked, part, table.seen_by))


def _score(run: StoredRun, fitted: Fitted, table: Dataset, is_novel_in_folds: np.ndarray) -> Scored:
    """Scores the run on the most independent pictures that there are.

    Those are the test split, the val split, the hold-out, the folds or the training pictures.
    """
    outputs_of = functools.partial(fitted.store.answers, classifier=fitted.classifier)
    for split in ("test", "val"):
        scored = score(run, split, table.split(split), table, outputs_of)
        if scored:
            return scored
    hold_out = fitted.dataset.split("val")
    if fitted.recipe.val_fraction and len(hold_out):
        is_fair = _fair_sample(hold_out)
        scored = score(run, "val", hold_out.take(is_fair), table, outputs_of)
        if scored:
            left_out = {**scored.left_out, "picked": int(np.sum(~is_fair))}
            return dataclasses.replace(scored, left_out=left_out)
    if fitted.folds:
        return _score_on_folds(run, fitted, fitted.folds, is_novel_in_folds)
    log.warning("No picture could be held out: the figures are those of the training pictures.")
    scored = score(run, "train", fitted.dataset.split("train"), table, outputs_of)
    assert scored
    return scored


def _score_on_folds(
    run: StoredRun, fitted: Fitted, folds: CrossValidation, is_novel: np.ndarray
) -> Scored:
    """Scores the training pictures by cross-validation, nested where that is possible."""
    # The nested logits are calibrated, and the run's decision will divide by its temperature.
    logits = (
        folds.nested().logits * run.record.temperature if folds.nested else folds.held_out.logits
    )
    tested = fitted.dataset.split("train").take(np.asarray(folds.held_out.rows))
    is_fair = _fair_sample(tested)
    tested = tested.take(is_fair)

    assert run.decision.novelty
    is_blank = run.decision.novelty.is_blank(np.fromiter(contrasts(tested, run.pictures), float))
    evidence = Evidence(logits[is_fair], is_novel[is_fair] | is_blank, is_blank)
    return Scored(
        "folds",
        tested,
        run.decision.answers(evidence, TOP_K),
        run.record,
        run.decision,
        left_out={"picked": int(np.sum(~is_fair))},
        caveats=caveats(),
        units=Splits.of(tested, fitted.store.vectors(tested), BY_SIZE).units,
        places=scored_places(run.record, tested, None),
    )


def _fair_sample(pictures: Dataset) -> np.ndarray:
    """Returns a mask of the pictures that no review has picked, or of all if those are too few."""
    is_fair = ~pictures.is_picked.astype(bool)
    if is_fair.sum() >= MIN_FAIR_PICTURES and len({*pictures.labels[is_fair]}) > 1:
        return is_fair
    if not is_fair.all():
        caveat(
            "The figures rest on pictures that the review has picked, which can be far harder "
            "or easier than the rest. `review --audit=100` draws a fair sample."
        )
    return np.ones(len(pictures), bool)
