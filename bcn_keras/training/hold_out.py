"""Holds out training pictures as a val split, for a model that gradient steps will train."""

import dataclasses

import numpy as np

from bcn_keras.common.console import log
from bcn_keras.dataset.splits import Splits
from bcn_keras.runs.migrate import has_begun_in_older_format, hold_out_of_format_3
from bcn_keras.training.fitted import FitInputs
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.tuning.checkpoints import Checkpointer


def with_hold_out(inputs: FitInputs, recipe: Recipe, checkpointer: Checkpointer) -> FitInputs:
    """Moves the recipe's `val_fraction` of the training pictures to the val split.

    Pictures that belong together, such as those of one burst or one place, move together.
    """
    fraction = recipe.val_fraction
    if not fraction:
        return inputs
    dataset, places = inputs.dataset, inputs.places
    rows = np.flatnonzero(dataset.splits == "train")
    train = dataset.take(rows)
    vectors = inputs.store.vectors(train) if recipe.features.is_pretrained else None

    if checkpointer.workers.on_chief(lambda: has_begun_in_older_format(checkpointer.folder)):
        is_held = hold_out_of_format_3(train, vectors, fraction, recipe.seed)
    else:
        units = Splits.for_hold_out(places.grouped(train), vectors)
        is_held = units.hold_out(fraction, recipe.seed, vectors)
        if places.column and not is_held.any():  # Each place is a larger share of its classes.
            is_held = units.smallest_unit()

    log.info("Holding out %d of the %d training pictures.", is_held.sum(), len(rows))
    splits = dataset.splits.copy()
    splits[rows[is_held]] = "val"
    return inputs._replace(dataset=dataclasses.replace(dataset, splits=splits))
