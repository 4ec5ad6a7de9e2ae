"""The adapters' trial: adapters are kept only if they clearly beat the frozen backbone."""

import dataclasses

from bcn_keras.common.console import in_silence, log
from bcn_keras.inference.calibration import HeldOut
from bcn_keras.training.fitted import FitInputs, Fitted
from bcn_keras.training.hold_out import with_hold_out
from bcn_keras.training.probe.paired_test import Lead, has_lead
from bcn_keras.training.probe.rounding import solve_servable_head
from bcn_keras.training.probe.solving import solve_head
from bcn_keras.training.probe.symmetry import strongest_augmentation
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.tuning.checkpoints import Checkpointer
from bcn_keras.training.tuning.finishing import correct_for_long_tail, tune_and_correct

# Two standard errors, since the hold-out is small. The margin pays for what adapters cost: such a
# model never learns from the hold-out, and has no folds to calibrate on.
ADAPTERS_LEAD = Lead(standard_errors=2.0, margin=0.01)


def try_adapters(recipe: Recipe, inputs: FitInputs, checkpointer: Checkpointer) -> Fitted | None:
    """Trains the recipe's adapters, and compares the model on the val split with one without them.

    Returns:
        The model with adapters, if it wins or there is no picture to compare on. Otherwise `None`,
        and the backbone has its old weights again.
    """
    inputs = with_hold_out(inputs, recipe, checkpointer)
    solved = solve_servable_head(recipe, inputs, checkpointer)
    val = solved.val_sample()
    if not len(val):
        return tune_and_correct(solved, checkpointer)
    if recipe.open_choices.augmentation:
        solved = _with_strongest_augmentation(solved)

    # Adapters narrow the search, so the model that they must beat gets a search of its own.
    with in_silence():
        same_data = FitInputs(solved.store, inputs.dataset, inputs.pool)
        frozen = solve_head(recipe.baseline, same_data, checkpointer)
    correct_for_long_tail(frozen)
    without_adapters = frozen.test_on(val)

    backbone = solved.classifier.backbone
    frozen_weights = backbone.get_weights()
    adapted = tune_and_correct(solved, checkpointer)
    with_adapters = adapted.test_on(val)

    is_kept = checkpointer.workers.on_chief(lambda: adapters_win(with_adapters, without_adapters))
    log.info(
        "Accuracy on %d held-out pictures: %.1f%% with adapters, %.1f%% without. They are %s.",
        len(val),
        100 * with_adapters.accuracy(),
        100 * without_adapters.accuracy(),
        "kept" if is_kept else "not clearly better, and are dropped",
    )
    if is_kept:
        return adapted
    backbone.set_weights(frozen_weights)
    return None


def adapters_win(with_adapters: HeldOut, without_adapters: HeldOut) -> bool:
    """Returns whether the adapters' predictions beat the others by `ADAPTERS_LEAD`."""
    return has_lead(
        with_adapters.squared_errors(),
        without_adapters.squared_errors(),
        with_adapters.weights,
        ADAPTERS_LEAD,
    )


def _with_strongest_augmentation(solved: Fitted) -> Fitted:
    recipe = solved.recipe
    assert recipe.adapters
    augmentation = strongest_augmentation(solved.store, solved.dataset.split("train"), recipe.seed)
    adapters = recipe.adapters.with_augmentation(augmentation)
    return solved._replace(recipe=dataclasses.replace(recipe, adapters=adapters))
