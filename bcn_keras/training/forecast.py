"""Tells the user what a job will download, and what its frozen features will cost."""

import functools
import timeit

import tensorflow as tf

from bcn_keras.common.cache import cache_folder
from bcn_keras.common.console import log
from bcn_keras.common.forecast import announce_time
from bcn_keras.common.runtime import has_gpu
from bcn_keras.dataset.splits import FOLDS
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.store import FeatureStore
from bcn_keras.training.probe.symmetry import RARE_CLASS_VIEWS, rows_to_turn
from bcn_keras.training.recipe.recipe import MAX_ROWS, Recipe

MIN_BYTES_ANNOUNCED = 1e8
SEARCH_OPERATIONS = 5e4  # For one candidate and one pair of pictures.
SECONDS_TO_FINALIZE = 20  # For the calibration, the report and the files.


def announce_downloads(recipe: Recipe) -> None:
    """Names the weights that the recipe or its rivals need, and this machine does not have yet."""
    recipes = recipe, *recipe.open_choices.other_backbones
    needed = [backbone.weights for contender in recipes for backbone in contender.backbones]
    for weights in dict.fromkeys(needed):
        megabytes = weights.megabytes_to_download()
        if megabytes is None:
            log.info("To download: %s.", weights.source)
        elif megabytes:
            log.info("To download: %s (%s MB).", weights.source, f"{megabytes:,}")


def announce_work(recipe: Recipe, store: FeatureStore, dataset: Dataset, pool: Dataset) -> None:
    """Says how much disk the cached features will take, and how long they and the search will."""
    if not store.use_cache:
        return
    features = ["mean", *store.extra_maps]
    size = store.bytes_needed(dataset, features)
    if size > MIN_BYTES_ANNOUNCED:
        log.info(
            "The features will take up to %.1f GB in %s.", size / 1e9, cache_folder("features")
        )
    if store.workers.is_alone and store.has_room(dataset, features):
        seconds = _seconds_for_features(recipe, store, dataset, pool)
        seconds += _seconds_to_search(recipe, dataset) + SECONDS_TO_FINALIZE
        work = "The features and the head's start" if recipe.stages else "The rest of the job"
        announce_time(work, seconds)


def _seconds_for_features(
    recipe: Recipe, store: FeatureStore, dataset: Dataset, pool: Dataset
) -> float:
    """Times the first pictures of each pass that the backbone will make, and adds up the rest."""
    train = dataset.split("train")
    seconds = store.seconds_needed(train) + store.without_extra_maps().seconds_needed(pool)
    rare = train.take(rows_to_turn(recipe, store, train))
    seconds += sum(store.in_view(view).seconds_needed(rare) for view in RARE_CLASS_VIEWS)
    if not recipe.changes_backbone:
        scored = dataset.take(dataset.splits != "train")
        seconds += store.as_served().without_extra_maps().seconds_needed(scored)
    return seconds


def _seconds_to_search(recipe: Recipe, dataset: Dataset) -> float:
    """Reckons the search's time from its size and from this machine's speed."""
    rows = min(len(dataset.split("train")), MAX_ROWS)
    operations = len(recipe.candidates) * SEARCH_OPERATIONS * rows**2
    if (dataset.splits == "train").all():  # The estimate repeats the search without each fold.
        operations *= 1 + FOLDS * (1 - 1 / FOLDS) ** 2
    return operations / _operations_per_second()


@functools.cache
def _operations_per_second() -> float:
    side = 4096 if has_gpu() else 1024
    matrix = tf.ones((side, side))
    times = timeit.repeat(lambda: (matrix @ matrix)[0, 0].numpy(), number=1, repeat=4)
    return 2 * side**3 / min(times)
