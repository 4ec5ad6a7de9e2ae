"""The search: cross-validates a recipe's candidate heads, and chooses the best.

Each fit is a convex problem on frozen features, cheap enough to try many ways.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from bcn_keras.common.console import progress
from bcn_keras.common.workers import Workers
from bcn_keras.models.cross_validation import (
    Fold,
    cross_validate_ridge,
    for_each_fold,
    split_into_folds,
)
from bcn_keras.training.probe.design import LoadedDesign
from bcn_keras.training.probe.examples import Examples
from bcn_keras.training.probe.fits import fit_some_rows, run_solver, score_as_stored
from bcn_keras.training.probe.paired_test import simplest_of_the_best
from bcn_keras.training.probe.trials import LogitMix, Trial, balanced_scores, best_mix
from bcn_keras.training.recipe.recipe import MAX_ROWS, Blend, Candidate, Recipe, Ridge


def search_heads(recipe: Recipe, examples: Examples, workers: Workers) -> list[Trial]:
    """Returns the trials of the recipe's candidates, or none if no picture can be held out.

    A blend is slow to fit, so only those on one design matrix are tried: that of the best other
    candidate which has any.
    """
    blends = [candidate for candidate in recipe.candidates if isinstance(candidate.probe, Blend)]
    others = [candidate for candidate in recipe.candidates if candidate not in blends]
    trials = cross_validate(recipe.with_candidates(*others), examples)
    designs = [blend.shares for blend in blends]
    rivals = [trial for trial in trials if trial.candidate.shares in designs]
    if rivals:
        best_shares = _chiefs_choice(rivals, workers).candidate.shares
        blends = [blend for blend in blends if blend.shares == best_shares]
    return trials + cross_validate(recipe.with_candidates(*blends), examples)


def cross_validate(
    recipe: Recipe, examples: Examples, folds: list[Fold] | None = None
) -> list[Trial]:
    """Returns a trial for each of the recipe's candidates, or none if no picture can be held out.

    Args:
        recipe: Has the candidates.
        examples: The rows to fit and to test.
        folds: The rounds of cross-validation, if they are not the examples' own.
    """
    if folds is None:
        folds = examples.folds(recipe)
    if not (folds and recipe.candidates):
        return []
    labels = examples.labels[examples.searched_rows]
    classes = np.arange(len(examples.counts))
    if not examples.is_all_loaded:  # The classes that the sample leaves out need no columns.
        classes, labels = np.unique(labels, return_inverse=True)
    tested = np.concatenate([fold.test for fold in folds])
    cosines = examples.cosines(examples.searched_rows[tested], classes)

    trials = []
    by_design_and_solver = itertools.groupby(
        recipe.candidates, lambda candidate: (candidate.shares, type(candidate.probe))
    )
    with progress("Trying heads", len(recipe.candidates), "heads") as bar:
        for _, group in by_design_and_solver:
            candidates = list(group)
            all_scores = _held_out_scores(candidates, examples.loaded, labels, folds, len(classes))
            for candidate, scores in zip(candidates, all_scores, strict=True):
                held_out = balanced_scores(scores, labels, tested)
                trials.append(
                    best_mix(recipe, candidate, held_out, cosines, examples.counts[classes])
                )
            bar.update(len(candidates))
    return trials


def index_of_best(trials: Sequence[Trial]) -> int:
    """Returns the index of the best trial, or of one that ties with it and reads fewer maps."""
    errors = [trial.errors for trial in trials]
    costs = [len(trial.candidate.head.maps()) for trial in trials]
    return simplest_of_the_best(errors, costs, trials[0].held_out.weights)


def choose_winner(
    trials: list[Trial], recipe: Recipe, examples: Examples, workers: Workers
) -> Trial:
    """Returns the trial of the candidate to keep.

    A sample of a large set holds few of its classes. So there the best candidate, and the best of
    those that read no feature map, meet again on all the classes.
    """
    best = _chiefs_choice(trials, workers)
    if examples.is_all_loaded:
        return best
    finalists = [best]
    without_maps = [trial for trial in trials if not trial.candidate.head.maps()]
    if without_maps and best.candidate.head.maps():
        finalists.append(_chiefs_choice(without_maps, workers))
    retried = [_try_on_all_classes(trial.candidate, recipe, examples) for trial in finalists]
    return _chiefs_choice(retried, workers)


def _held_out_scores(
    candidates: Sequence[Candidate],
    loaded: LoadedDesign,
    labels: np.ndarray,
    folds: list[Fold],
    num_classes: int,
) -> list[np.ndarray]:
    """Cross-validates candidates that share a design matrix and a solver.

    Returns:
        For each candidate, its scores for the folds' tested rows, in the order of the folds.
    """
    shares = candidates[0].shares
    probes = [candidate.probe for candidate in candidates]
    is_ridge = isinstance(probes[0], Ridge)
    is_kernel = is_ridge and loaded.is_wide(shares)
    design = loaded.kernel(shares) if is_kernel else loaded.coordinates(shares)

    if is_ridge:
        penalties = [probe.l2 for probe in probes]
        fits = cross_validate_ridge(design, labels, folds, num_classes, penalties, is_kernel)
    else:
        fits = for_each_fold(
            lambda fold: run_solver(probes, [design[fold.train]], labels[fold.train], num_classes),
            folds,
        )

    by_fold = []
    for (train, test), fits_of_fold in zip(folds, fits, strict=True):
        tested = design[np.ix_(test, train)].astype(np.float32) if is_kernel else design[test]
        by_fold.append([fit(tested) for fit in fits_of_fold])
    return [np.concatenate(scores) for scores in zip(*by_fold, strict=True)]


def _chiefs_choice(trials: list[Trial], workers: Workers) -> Trial:
    """Lets the chief choose, since rounding on other processors must not lead to another choice."""

    def choose() -> tuple[int, LogitMix]:
        index = index_of_best(trials)
        return index, trials[index].mix

    index, mix = workers.on_chief(choose)
    return trials[index]._replace(mix=LogitMix(*mix))


def _try_on_all_classes(candidate: Candidate, recipe: Recipe, examples: Examples) -> Trial:
    """Tests a candidate on one fold of a large set, after fitting it on all the other pictures."""
    train, test = split_into_folds(examples.labels, examples.fold_numbers)[0]
    test = np.sort(np.random.default_rng(recipe.seed).permutation(test)[:MAX_ROWS])
    fit = fit_some_rows(candidate, examples, train)
    held_out = balanced_scores(
        score_as_stored(fit, candidate, examples, test), examples.labels, test
    )
    return best_mix(recipe, candidate, held_out, examples.cosines(test), examples.counts)
