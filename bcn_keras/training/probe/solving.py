"""The probe: a head that is solved on frozen features, and chosen by cross-validation.

The heads with `shares` are linear in a fixed expansion of the features. The winner's second-order
part is then co-decomposed into `LowRankBilinear`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.checks.likeness import doubted_labels
from bcn_keras.common.console import log
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.store import FeatureStore
from bcn_keras.models.heads import HeadSpec
from bcn_keras.models.solvers import Linear
from bcn_keras.training.fitted import CrossValidation, FitInputs, Fitted
from bcn_keras.training.probe import estimates
from bcn_keras.training.probe.examples import Examples
from bcn_keras.training.probe.fits import fit_all_rows
from bcn_keras.training.probe.loading import (
    descriptor_reader,
    find_folds,
    load_examples,
    load_views,
)
from bcn_keras.training.probe.paired_test import ANY_LEAD, has_lead
from bcn_keras.training.probe.search import choose_winner, cross_validate, search_heads
from bcn_keras.training.probe.self_training import SelfTrained
from bcn_keras.training.probe.symmetry import rows_to_turn
from bcn_keras.training.probe.trials import LogitMix, Trial
from bcn_keras.training.probe.unlabelled import try_self_training
from bcn_keras.training.recipe.building import build_classifier
from bcn_keras.training.recipe.recipe import Candidate, Recipe
from bcn_keras.training.tuning.checkpoints import Checkpointer

UNTESTED_LOGIT_SCALE = 10.0  # For ridge scores, where no picture can be held out to fit one.


class _Choice(NamedTuple):
    """The head that the search has settled on.

    Attributes:
        trial: Its cross-validation.
        examples: The rows that it learns from, with any turned views.
        self_trained: Its fit and pseudo-labels, if it has also learnt from unlabelled pictures.
    """

    trial: Trial
    examples: Examples
    self_trained: SelfTrained | None = None


def solve_head(recipe: Recipe, inputs: FitInputs, checkpointer: Checkpointer) -> Fitted:
    """Cross-validates the recipe's candidates, and solves the best on all the training pictures.

    The head also learns from turned pictures of the rare classes, and from the unlabelled pool,
    where the folds show a gain.
    """
    train = inputs.dataset.split("train")
    recipe = _limit_to_cache(recipe, inputs.store, train)
    examples = load_examples(recipe, inputs.store, train, find_folds(recipe, inputs.store, train))
    examples = dataclasses.replace(examples, savepoints=checkpointer.savepoints)
    inputs = inputs._replace(store=inputs.store.without_extra_maps())  # They are cached by now.

    trials = search_heads(recipe, examples, inputs.store.workers)
    if not trials:
        return _solve_untested(recipe, examples, inputs)
    winner = choose_winner(trials, recipe, examples, inputs.store.workers)
    if recipe.stages and checkpointer.has_begun:
        winner, trials = _match_checkpoint(winner, trials, recipe, examples, inputs, checkpointer)

    choice = _try_turned_views(winner, recipe, examples, inputs)
    if len(inputs.pool):
        self_trained = try_self_training(choice.trial, trials, recipe, choice.examples, inputs)
        if self_trained:
            choice = _Choice(self_trained.trial, choice.examples, self_trained)

    best = choice.trial
    fitted = _solve(best.candidate, best.mix, recipe, choice.examples, inputs, choice.self_trained)
    _announce_head(best, len(trials))
    return _with_estimates(fitted, choice, trials, recipe, examples)


def _limit_to_cache(recipe: Recipe, store: FeatureStore, train: Dataset) -> Recipe:
    """Drops the candidates whose feature maps the cache's disk has no room for."""
    features = list(store.backbone.output)
    vectors = [name for name in features if not name.endswith("map")]
    if not store.has_room(train, features):
        features = [*vectors, "map"] if store.has_room(train, [*vectors, "map"]) else vectors
    limited = recipe.limited_to_maps(features)
    if len(limited.candidates) < len(recipe.candidates):
        log.warning(
            "The cache has no room for all the feature maps, so fewer heads are tried. Set "
            "BCN_KERAS_CACHE to a folder on a larger disk, or raise BCN_KERAS_CACHE_GB."
        )
    return limited


def _solve_untested(recipe: Recipe, examples: Examples, inputs: FitInputs) -> Fitted:
    """Solves the first candidate, where no picture can be held out to choose by."""
    if len(inputs.pool):
        log.warning("--unlabelled is not used, since no labelled picture could test its gain.")
    candidate = recipe.candidates[0]
    names_weight = float(np.median(candidate.names_weights)) if examples.names else 0.0
    mix = LogitMix(UNTESTED_LOGIT_SCALE, names_weight, recipe.prior_correction)
    return _solve(candidate, mix, recipe, examples, inputs)


def _match_checkpoint(
    winner: Trial,
    trials: list[Trial],
    recipe: Recipe,
    examples: Examples,
    inputs: FitInputs,
    checkpointer: Checkpointer,
) -> tuple[Trial, list[Trial]]:
    """Keeps a resumed job to the heads that its checkpoint fits, if any does.

    Another machine's rounding may have chosen another head before the job stopped.

    Returns:
        The winner among those heads, and their trials.
    """

    @functools.cache
    def fits_checkpoint(head: HeadSpec) -> bool:
        with_head = dataclasses.replace(recipe, head=head)
        classifier = build_classifier(with_head, inputs.store, len(inputs.dataset.class_names))
        return checkpointer.fits(classifier.as_model())

    trials = [trial for trial in trials if fits_checkpoint(trial.candidate.head)] or trials
    if not fits_checkpoint(winner.candidate.head):
        winner = choose_winner(trials, recipe, examples, inputs.store.workers)
    return winner, trials


def _try_turned_views(
    winner: Trial, recipe: Recipe, examples: Examples, inputs: FitInputs
) -> _Choice:
    """Adds turned and mirrored pictures of the rare classes, if they are asked for or they help."""
    store, train = inputs.store, inputs.dataset.split("train")
    rows = rows_to_turn(recipe, store, train)
    if not len(rows):
        return _Choice(winner, examples)
    with_views = load_views(examples, recipe, store, train, rows)
    [trial] = cross_validate(recipe.with_candidates(winner.candidate), with_views)

    def views_help() -> bool:
        # Any lead will do, since the winner has had the luck of being the best of many.
        return has_lead(trial.errors, winner.errors, winner.held_out.weights, ANY_LEAD)

    if winner.candidate.probe.rare_views or store.workers.on_chief(views_help):
        return _Choice(trial, with_views)
    return _Choice(winner, examples)


def _solve(
    candidate: Candidate,
    mix: LogitMix,
    recipe: Recipe,
    examples: Examples,
    inputs: FitInputs,
    self_trained: SelfTrained | None = None,
) -> Fitted:
    """Fits the candidate on all the examples, and builds the Keras classifier with its weights.

    A head that is `self_trained` brings its fit along.
    """
    store, dataset = inputs.store, inputs.dataset
    probe = dataclasses.replace(
        candidate.probe, names_weight=mix.names_weight, rare_views=examples.num_views > 0
    )
    solved = recipe.solved_by(candidate._replace(probe=probe))
    solved = dataclasses.replace(solved, prior_correction=mix.prior_correction)
    classifier = build_classifier(solved, store, len(dataset.class_names))

    if self_trained:
        fit, pseudo_labels = self_trained.fit, self_trained.pseudo_labels
    else:
        fit, pseudo_labels = _final_fit(candidate, solved, examples, inputs), None
    scaled = Linear(mix.logit_scale * fit.weights, mix.logit_scale * fit.bias)
    examples.design.install(classifier, candidate.shares, scaled)
    if examples.names and mix.names_weight:
        classifier.add_cosines(mix.names_weight * examples.names.classes)
    return Fitted(
        classifier, solved, store, dataset, pseudo_labels=pseudo_labels, places=inputs.places
    )


def _final_fit(
    candidate: Candidate, solved: Recipe, examples: Examples, inputs: FitInputs
) -> Linear:
    """Fits through the winner's own pooling, which may read and cache far less than the search."""
    store, train = inputs.store, inputs.dataset.split("train")
    design = examples.design.reading(descriptor_reader(solved, store, train))
    other_views = []
    if candidate.probe.fit_mirrored and not examples.num_views:
        mirrored = descriptor_reader(solved, store.in_view("mirrored"), train)
        other_views.append(design.reading(mirrored))
    return fit_all_rows(candidate, dataclasses.replace(examples, design=design), other_views)


def _announce_head(best: Trial, num_tried: int) -> None:
    title = f"Best of {num_tried} classifiers" if num_tried > 1 else "Classifier"
    names = ", helped by the classes' names" if best.mix.names_weight else ""
    log.info("%s: %s%s.", title, best.candidate.head.WORDS, names)


def _with_estimates(
    fitted: Fitted, choice: _Choice, trials: list[Trial], recipe: Recipe, examples: Examples
) -> Fitted:
    """Adds the folds to calibrate on, and what the search has shown, to a solved classifier.

    Args:
        fitted: The solved classifier.
        choice: Its head.
        trials: Those of the search, on the labelled pictures alone.
        recipe: The recipe with all its candidates.
        examples: The rows that the search saw, with no turned views.
    """
    best, train = choice.trial, fitted.dataset.split("train")
    nested = None  # A search on a sample, or one with self-training, is too slow to repeat.
    if choice.examples.is_all_loaded and not choice.self_trained:
        nested = functools.partial(estimates.nested_cross_validation, best, recipe, choice.examples)
    usual = CrossValidation(examples.fold_numbers, best.held_out, nested)

    as_searched = next(trial for trial in trials if trial.candidate == best.candidate)
    rivals = [trial for trial in trials if trial.candidate != best.candidate]
    rivals.sort(key=lambda trial: trial.brier_score)
    findings: dict[str, Any] = {
        "search": [trial.summary() for trial in (best, *rivals)],
        "labels_checked": len(best.held_out.labels),
        "doubted_labels": doubted_labels(train, best.held_out),
        "errors_after_doubling": estimates.errors_after_doubling(as_searched, recipe, examples),
        "unlabelled_used": len(fitted.pseudo_labels.pictures) if fitted.pseudo_labels else 0,
    }
    folds, findings["place_accuracies"] = estimates.compare_places(
        usual, as_searched, recipe, examples, fitted.store, train, fitted.places
    )
    return fitted._replace(folds=folds, findings=findings)
