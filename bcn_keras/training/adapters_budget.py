"""Limits the work that `--recipe=thorough` spends on adapters when there is no GPU."""

import dataclasses

from bcn_keras.common.console import log
from bcn_keras.training.recipe.recipe import Recipe

# Two recent cores take about two hours. It is no time limit, so every CPU trains the same model.
MAX_OPERATIONS = 2e15
MIN_EPOCHS = 2


def with_affordable_adapters(recipe: Recipe, num_pictures: int) -> Recipe:
    """Returns the recipe with as many of its adapters' epochs as the budget allows.

    If that is under `MIN_EPOCHS`, the result has no adapters. A recipe whose epochs are no open
    choice comes back as it is.
    """
    adapters = recipe.adapters
    if not (adapters and recipe.open_choices.adapter_epochs):
        return recipe
    tuned, *frozen = recipe.backbone_operations()
    # The way back costs only one more pass, since the backbone's own weights need no gradient.
    per_epoch = num_pictures * (2 * tuned + sum(frozen))
    epochs = int(MAX_OPERATIONS // per_epoch)
    if epochs >= adapters.adapter_epochs:
        return recipe
    if epochs < MIN_EPOCHS:
        log.info("Adapters would take too long on a CPU. --adapter_epochs tries them all the same.")
        return recipe.baseline
    log.info(
        "To save time on a CPU, the adapters get %d epochs. --adapter_epochs sets more.", epochs
    )
    return dataclasses.replace(
        recipe, adapters=dataclasses.replace(adapters, adapter_epochs=epochs)
    )
