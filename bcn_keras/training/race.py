"""The race: which framing, backbone and size do best on a sample of the training pictures.

Each round starts from the winner of the one before, and all are tested on the same folds.
"""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np

from bcn_keras.dataset.table import Dataset
from bcn_keras.errors import UserError
from bcn_keras.models.backbones.weights import UnavailableError
from bcn_keras.options import Flags
from bcn_keras.training import search
from bcn_keras.training.automatic import LARGER_SIZES, Request
from bcn_keras.training.building import Backbones
from bcn_keras.training.probe import find_folds, load_examples
from bcn_keras.training.recipe import Recipe, Ridge
from bcn_keras.training.search import Trial, class_sample, simplest_of_the_best

NAMING_BACKBONE = "siglip2_base"
SQUARE_ENOUGH = 0.1  # Where a centre crop cuts off less than this, framings hardly differ.
RACED_ON, PER_CLASS = 500, 4  # Pictures, and the fewest that a class is thinned to.


class Entrant(NamedTuple):
    """A recipe, and the `flags` that tell it from others. A costlier one must clearly win."""

    flags: Flags
    cost: float
    recipe: Recipe


def _framings(recipe: Recipe, request: Request) -> list[Flags]:
    cut_off = np.mean([1 - min(size) / max(size) for size in request.sizes] or [0])
    is_open = cut_off >= SQUARE_ENOUGH and {"framing", "crop_fraction"} <= recipe.auto
    return [{"framing": framing} for framing in ("crop", "stretch", "pad")] * bool(is_open)


def _backbones(recipe: Recipe, request: Request) -> list[Flags]:
    if recipe.full_stage or not {"backbone", "weights", "second_backbone"} <= recipe.auto:
        return []
    own = {"backbone": recipe.features.backbone}
    return [own, {"backbone": NAMING_BACKBONE}, own | {"second_backbone": NAMING_BACKBONE}]


def _sizes(recipe: Recipe, request: Request) -> list[Flags]:
    """A larger input pays only as far as the photos have the pixels for it."""
    usual, *others = *recipe.backbones[0].sizes, *LARGER_SIZES * (recipe.recipe == "thorough")
    sizes = [usual, *sorted({size for size in others if usual < size <= request.typical_side})]
    return [{"image_size": size} for size in sizes] * ("image_size" in recipe.auto)


def _mirrors(recipe: Recipe, request: Request) -> list[Flags]:
    is_open = recipe.recipe == "thorough" and "mirror" in recipe.auto
    return [{"mirror": False}, {"mirror": True}] * is_open


# Each gives its entrants' flags, the cheapest first.
ROUNDS = {"framing": _framings, "backbone": _backbones, "size": _sizes, "mirror image": _mirrors}


def entrants(request: Request, recipe: Recipe, contest: str, won: Flags) -> list[Entrant]:
    """Those of a round that go with the user's flags, if there is a choice. `recipe` has `won`."""
    races = recipe.recipe in ("auto", "thorough")
    if not (races and recipe.probe and recipe.features.is_pretrained):
        return []
    found = []
    for place, flags in enumerate(ROUNDS[contest](recipe, request)):
        with contextlib.suppress(UserError):
            cost = 0 if contest == "framing" else place
            found.append(Entrant(flags, cost, request.recipe(won | flags)))
    return found if len(found) > 1 else []


class Race:
    """It may be used once.

    Attributes:
        recipe: The winner so far.
        won: The flags that have won.
        results: Each entrant's flags and held-out figures, with each round's winner first.
    """

    def __init__(self, request: Request, backbones: Backbones, train: Dataset) -> None:
        self.request, self.backbones, self.recipe = request, backbones, request.recipe()
        rows = class_sample(train.labels, RACED_ON, PER_CLASS, self.recipe.seed)
        self.pictures = train.take(rows)
        self.won: Flags = {}
        self.results: list[Flags] = []
        self._folds: np.ndarray | None = None

    def run(self, fits: Callable[[keras.Model], bool] = bool) -> Recipe:
        """The winner. Its backbone must be one that `fits`, if any does."""

        def is_fitting(entrant: Entrant) -> bool:
            return fits(self.backbones.open(entrant.recipe).backbone)

        for contest in ROUNDS:
            field = entrants(self.request, self.recipe, contest, self.won)
            if not (ran := [(each, trial) for each in field if (trial := self._trial(each))]):
                continue
            if not is_fitting(ran[place := self._best(ran)][0]):
                ran = [(each, trial) for each, trial in ran if is_fitting(each)] or ran
                place = self._best(ran)
            ran.insert(0, ran.pop(place))
            for each, trial in ran:
                self.results.append(trial.summary() | {"round": contest, "flags": each.flags})
            winner, _ = ran[0]
            self.recipe, self.won = winner.recipe, self.won | winner.flags
        return self.recipe

    def _best(self, ran: list[tuple[Entrant, Trial]]) -> int:
        errors = [trial.errors for _, trial in ran]
        costs = [entrant.cost for entrant, _ in ran]
        weights = ran[0][1].held_out.weights
        return self.backbones.workers.on_chief(lambda: simplest_of_the_best(errors, costs, weights))

    def _trial(self, entrant: Entrant) -> Trial | None:
        """Its best first-order head. `None` with nothing to hold out."""
        try:
            store = self.backbones.open(entrant.recipe)
        except UnavailableError as error:
            # The first backbone has loaded by the time that a rival does.
            is_rival = "backbone" in entrant.flags and self.backbones.built
            raise error.in_the_race() if is_rival else error from None
        if self._folds is None:
            self._folds = find_folds(entrant.recipe, store, self.pictures)
        recipe = entrant.recipe.reading(())
        ridge = tuple(each for each in recipe.candidates if isinstance(each.probe, Ridge))
        recipe = dataclasses.replace(recipe, candidates=ridge or recipe.candidates)
        examples = load_examples(recipe, store, self.pictures, self._folds)
        trials = search.cross_validate(recipe, examples)
        return min(trials, key=lambda trial: trial.brier_score, default=None)
