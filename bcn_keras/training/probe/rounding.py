"""Checks that a head solved on bfloat16 or int8 features gives the answers that float32 would."""

import dataclasses

import numpy as np

from bcn_keras.common.console import log
from bcn_keras.dataset.table import random_rows
from bcn_keras.training.fitted import FitInputs, Fitted
from bcn_keras.training.probe.solving import solve_head
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.tuning.checkpoints import Checkpointer

PICTURES_COMPARED = 16
# Of a calibrated logit. A score then moves by a quarter of that at most, and either way alike.
MAX_DEVIATION = 0.25


def solve_servable_head(recipe: Recipe, inputs: FitInputs, checkpointer: Checkpointer) -> Fitted:
    """Solves the head, and solves it again in float32 if a faster dtype has changed its answers."""
    fitted = solve_head(recipe, inputs, checkpointer)
    if inputs.store.dtype == "float32" or _answers_alike_in_float32(fitted):
        return fitted
    log.warning(
        "%s changes the answers here, so the work is redone in float32.", inputs.store.dtype
    )
    features = dataclasses.replace(recipe.features, feature_precision="float32")
    exact = inputs._replace(store=dataclasses.replace(inputs.store, dtype="float32"))
    return solve_head(dataclasses.replace(recipe, features=features), exact, checkpointer)


def rounding_is_harmless(rounded: np.ndarray, exact: np.ndarray, temperature: float) -> bool:
    """Returns whether `rounded` logits give nearly the calibrated scores of the `exact` ones."""
    # A shift of all of a picture's logits changes no score, so only their spread counts.
    return bool(np.std(rounded - exact, axis=1).mean() / temperature <= MAX_DEVIATION)


def _answers_alike_in_float32(fitted: Fitted) -> bool:
    """Returns whether a few training pictures get nearly the same logits in float32."""
    train = fitted.dataset.split("train")
    sample = train.take(random_rows(len(train), PICTURES_COMPARED, 0))
    in_float32 = fitted._replace(store=dataclasses.replace(fitted.store, dtype="float32"))
    rounded, exact = fitted.test_on(sample).logits, in_float32.test_on(sample).logits
    return rounding_is_harmless(rounded, exact, fitted.temperature())
