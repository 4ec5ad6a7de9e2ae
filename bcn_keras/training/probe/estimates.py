"""Estimates how a chosen head will do: on new pictures, at new places, and with more pictures."""

import dataclasses

import numpy as np

from bcn_keras.common.console import progress, showing_progress
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.places import Places, without_places
from bcn_keras.dataset.splits import FOLDS, NO_FOLD
from bcn_keras.dataset.table import Dataset, picture_weights, random_rows, rows_by_class
from bcn_keras.features.store import FeatureStore
from bcn_keras.inference.calibration import HeldOut, fit_temperature
from bcn_keras.models.cross_validation import Fold, split_into_folds
from bcn_keras.training.fitted import CrossValidation
from bcn_keras.training.probe.examples import Examples
from bcn_keras.training.probe.fits import fit_all_rows, fit_some_rows, score_as_stored
from bcn_keras.training.probe.loading import find_folds
from bcn_keras.training.probe.search import cross_validate, index_of_best, search_heads
from bcn_keras.training.probe.trials import Trial
from bcn_keras.training.recipe.recipe import MAX_ROWS, Recipe


def nested_cross_validation(winner: Trial, recipe: Recipe, examples: Examples) -> HeldOut:
    """Returns calibrated logits for the winner's held-out rows that owe nothing to its luck.

    The whole search runs again without each fold, and its choice, cut to the stored rank, answers
    that fold. All the examples must be loaded. The race is not run again, so the luck of the
    backbone and the framing still plays a small part.
    """
    folds = examples.folds(recipe)
    logits = []
    for train, test in progress("Estimating the accuracy", len(folds), "folds", iterable=folds):
        rest = examples.take(train)
        with showing_progress(False):
            trials = search_heads(recipe, rest, Workers()) or [winner]
        chosen = trials[index_of_best(trials)]
        fit = fit_all_rows(chosen.candidate, rest)
        scores = score_as_stored(fit, chosen.candidate, examples, test)
        mixed = chosen.mix.logits(scores, examples.cosines(test), examples.counts)
        logits.append(mixed / fit_temperature(chosen.held_out))
    return winner.held_out._replace(logits=np.concatenate(logits))


def compare_places(
    usual: CrossValidation,
    trial: Trial,
    recipe: Recipe,
    examples: Examples,
    store: FeatureStore,
    train: Dataset,
    places: Places,
) -> tuple[CrossValidation, dict[str, float]]:
    """Cross-validates a chosen head both at new places and at familiar ones.

    One of the two is the `usual` cross-validation, on which the head was chosen, since folds by
    place may test only a few classes.

    Returns:
        The cross-validation to calibrate on, which is that at new places if there is one, and the
        balanced accuracies by the keys `new` and `familiar`, or no keys if there is no comparison.
    """

    def retest(pictures: Dataset) -> CrossValidation | None:
        numbers = find_folds(recipe, store, pictures)
        if not (examples.is_all_loaded or places.holds_out_column):
            numbers = np.where(numbers == 0, 0, NO_FOLD)  # A side figure is worth one large fit.
        return _retest(trial, recipe, dataclasses.replace(examples, fold_numbers=numbers))

    new: CrossValidation | None = None
    familiar: CrossValidation | None = None
    if places.holds_out_column:  # The usual folds have mixed its places.
        new, familiar = retest(places.grouped(train)), usual
    elif places.column:
        mixed = without_places(train, places.column)
        if np.any(mixed.groups != train.groups):  # The usual folds have kept them apart.
            new, familiar = usual, retest(mixed)
    if not (new and familiar):
        return usual, {}
    return new, {
        "new": new.held_out.balanced_accuracy(),
        "familiar": familiar.held_out.balanced_accuracy(),
    }


def errors_after_doubling(trial: Trial, recipe: Recipe, examples: Examples) -> float:
    """Estimates the share of a head's errors that twice as many pictures would leave.

    It assumes that the next doubling gains as much as the last one did.
    """
    labels = examples.labels[examples.searched_rows]
    numbers = examples.fold_numbers[examples.searched_rows]
    halved = [halve_training_rows(fold, labels, numbers) for fold in examples.folds(recipe)]
    with showing_progress(False):
        [on_half] = cross_validate(recipe.with_candidates(trial.candidate), examples, halved)
    # The Brier score falls by about as much as the share of errors does, and far less noisily.
    errors = max(1 - trial.held_out.accuracy(), trial.brier_score / 2, 1e-6)
    last_gain = max(on_half.brier_score - trial.brier_score, 0)
    return errors / (errors + last_gain)


def halve_training_rows(fold: Fold, labels: np.ndarray, fold_numbers: np.ndarray) -> Fold:
    """Keeps half of each class's training rows, from as few folds as hold that many.

    Whole folds keep near-duplicates together, so half the rows are also half the subjects.
    """
    distances = (fold_numbers[fold.train] - fold_numbers[fold.test[0]]) % FOLDS
    train = fold.train[np.argsort(distances, kind="stable")]
    halves = [rows[: (len(rows) + 1) // 2] for rows in rows_by_class(labels[train])]
    return Fold(train[np.concatenate(halves)], fold.test)


def _retest(trial: Trial, recipe: Recipe, examples: Examples) -> CrossValidation | None:
    """Cross-validates a trial's head on other folds, those of `examples`, and chooses nothing."""
    logits, tested = [], []
    folds = split_into_folds(examples.labels, examples.fold_numbers, recipe.relies_on_names)
    for train, test in folds:
        if not examples.is_all_loaded:
            test = test[random_rows(len(test), MAX_ROWS // FOLDS, recipe.seed)]
        fit = fit_some_rows(trial.candidate, examples, train)
        scores = score_as_stored(fit, trial.candidate, examples, test)
        logits.append(trial.mix.logits(scores, examples.cosines(test), examples.counts))
        tested.append(test)
    if not tested:
        return None
    rows = np.concatenate(tested)
    labels = examples.labels[rows]
    weights = picture_weights(labels, recipe.is_balanced)
    held_out = HeldOut(np.concatenate(logits), labels, weights, rows)
    return CrossValidation(examples.fold_numbers, held_out)
