"""Tells the user what `train` will do, and which of their flags will have no effect."""

from collections import defaultdict
from collections.abc import Iterable

from bcn_keras.common.console import log
from bcn_keras.common.devices import device_names
from bcn_keras.training.probe.race import ROUNDS
from bcn_keras.training.recipe.recipe import Recipe
from bcn_keras.training.recipe.stages import TauNorm


def announce_plan(recipe: Recipe, replicas: int) -> None:
    """Prints the recipe's steps in words, and the devices that will take them."""
    rounds = [name for name, list_entrants in ROUNDS.items() if list_entrants(recipe)]
    if rounds:
        steps = [f"choose the {' and the '.join(rounds)} on a sample"]
    else:
        steps = [f"use {recipe.describe_input()}"]
    if recipe.candidates:
        verb = "choose and fit" if len(recipe.candidates) > 1 else "fit"
        steps.append(f"{verb} a classifier on the backbone's features")
    steps += [f"{stage.WORDS} for {stage.num_epochs} epochs" for stage in recipe.stages]
    if isinstance(recipe.rebalance, TauNorm):
        steps.append("even out the classes' weights")
    as_replicas = f", as {replicas} replicas" if replicas > 1 else ""
    log.info("Plan: %s.\nDevice: %s%s.", ", then ".join(steps), device_names(), as_replicas)
    if recipe.pictures.levels:
        log.info(
            "Above 8 bits, %g is black and %g is white. --value_range changes that.",
            *recipe.pictures.levels,
        )


def warn_of_idle_flags(idle: dict[str, str], given: Iterable[str]) -> None:
    """Warns of each `given` flag that is among the `idle` ones, and says what it would need."""
    by_need = defaultdict(list)
    for name in given:
        if idle.get(name):
            by_need[idle[name]].append(f"--{name}")
    for need, names in by_need.items():
        log.warning("No effect without %s: %s.", need, ", ".join(names))
