"""Trains a classifier by its recipe. Nothing here is chosen by a test picture.

There are two ways. A recipe with no probe, such as a paper's, goes straight to its gradient steps.
A recipe with a probe solves the head on frozen features, and may then fine-tune.
"""

from bcn_keras.dataset.places import NO_PLACES, Places, site_column
from bcn_keras.dataset.pool import NO_PICTURES
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.store import FeatureStore
from bcn_keras.runs.migrate import has_begun_in_older_format
from bcn_keras.training.adapters_budget import with_affordable_adapters
from bcn_keras.training.adapters_trial import try_adapters
from bcn_keras.training.fitted import FitInputs, Fitted
from bcn_keras.training.forecast import announce_downloads, announce_work
from bcn_keras.training.hold_out import with_hold_out
from bcn_keras.training.probe.place_test import find_place_column
from bcn_keras.training.probe.race import run_race
from bcn_keras.training.probe.rounding import solve_servable_head
from bcn_keras.training.recipe.building import Backbones
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.finishing import tune_and_correct
from bcn_keras.training.tuning.head_start import start_head


def fit_classifier(
    recipe: Recipe,
    dataset: Dataset,
    backbones: Backbones,
    checkpointer: Checkpointer,
    pool: Dataset = NO_PICTURES,
) -> Fitted:
    """Trains the recipe's classifier, or goes on from the checkpointer's last checkpoint.

    Args:
        recipe: How to train.
        dataset: The labelled pictures, which have been checked.
        backbones: Loads the backbones. Jobs that do not change a backbone's weights can share it.
        checkpointer: Stores the job's progress.
        pool: Unlabelled pictures, which only a probe learns from.
    """
    if not backbones.origin:
        announce_downloads(recipe)
    if recipe.probe:
        fitted = _fit_with_probe(recipe, dataset, pool, backbones, checkpointer)
    else:
        fitted = _fit_by_gradient_steps(recipe, dataset, backbones, checkpointer)
    head_weights = fitted.classifier.pooling.weights + fitted.classifier.scorer.weights
    checkpointer.workers.share(head_weights)
    return fitted


def _fit_by_gradient_steps(
    recipe: Recipe, dataset: Dataset, backbones: Backbones, checkpointer: Checkpointer
) -> Fitted:
    """Holds out a val split, starts a head, and runs the recipe's stages."""
    inputs = _prepare(recipe, dataset, NO_PICTURES, backbones)
    inputs = with_hold_out(inputs, recipe, checkpointer)
    classifier = start_head(recipe, inputs.store, inputs.dataset.split("train"), backbones.origin)
    store = inputs.store.without_extra_maps()
    started = Fitted(classifier, recipe, store, inputs.dataset, places=inputs.places)
    return tune_and_correct(started, checkpointer)


def _fit_with_probe(
    recipe: Recipe,
    dataset: Dataset,
    pool: Dataset,
    backbones: Backbones,
    checkpointer: Checkpointer,
) -> Fitted:
    """Races the open choices, solves the best head, and runs any stages that follow."""
    train = dataset.split("train")
    recipe, race = run_race(recipe, train, backbones, checkpointer.fits)
    # The checkpoints of an older format count on all the epochs.
    if not checkpointer.workers.on_chief(lambda: has_begun_in_older_format(checkpointer.folder)):
        recipe = with_affordable_adapters(recipe, len(train) + len(pool))
    inputs = _prepare(recipe, dataset, pool, backbones)

    fitted = try_adapters(recipe, inputs, checkpointer) if recipe.adapters else None
    if fitted is None:  # There are no adapters, or they were dropped.
        inputs = with_hold_out(inputs, recipe.baseline, checkpointer)
        solved = solve_servable_head(recipe.baseline, inputs, checkpointer)
        fitted = tune_and_correct(solved, checkpointer)
    return fitted._replace(findings={**fitted.findings, "race": race})


def _prepare(recipe: Recipe, dataset: Dataset, pool: Dataset, backbones: Backbones) -> FitInputs:
    """Loads the backbone, says how long its features will take, and finds the pictures' places."""
    store = backbones.open(recipe.baseline)
    backbones.keep_only(store)
    announce_work(recipe, store, dataset, pool)
    return FitInputs(store, dataset, pool, _find_places(recipe, store, dataset.split("train")))


def _find_places(recipe: Recipe, store: FeatureStore, train: Dataset) -> Places:
    """Finds the column that matters for new pictures, by the evidence or else by its name."""
    if not recipe.finds_places:
        return NO_PLACES
    if recipe.features.is_pretrained:
        column = find_place_column(train, store, recipe.seed)
        if column:
            return Places(column, holds_out_column=True)
    return Places(site_column(train))
