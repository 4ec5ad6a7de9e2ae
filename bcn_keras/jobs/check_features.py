"""The vectors by which `check_data` compares pictures: those that `train` will use."""

import numpy as np

from bcn_keras.checks.options import CheckOptions
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.table import Dataset
from bcn_keras.jobs.requests import make_request
from bcn_keras.training.probe.race import run_race
from bcn_keras.training.recipe.building import Backbones
from bcn_keras.training.recipe.options import TrainOptions
from bcn_keras.training.recipe.resolving import resolve_recipe

RECIPE_FLAGS = ("recipe", "backbone", "weights", "image_size")


def vectors_to_check(options: CheckOptions, dataset: Dataset) -> np.ndarray:
    """Returns each picture's vector from the backbone that `train` would choose.

    The pass caches all that `train` will read, which then needs none of its own.
    """
    given = TrainOptions.given({name: getattr(options, name) for name in RECIPE_FLAGS})
    request = make_request(given, Workers()).with_data(dataset)
    recipe = resolve_recipe(request)
    backbones = Backbones()
    if np.count_nonzero(request.counts) >= 2:
        recipe, _ = run_race(recipe, dataset.split("train"), backbones)
    return backbones.open(recipe.baseline).vectors(dataset)
