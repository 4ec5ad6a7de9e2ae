"""The race: which framing, backbone and size do best on a sample of the training pictures.

Each round starts from the winner of the one before. Its sample doubles for as long as any entrant
may still beat the leader, since all the work on a loser is lost.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np

from bcn_keras.common.console import showing_progress
from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags
from bcn_keras.dataset.table import Dataset
from bcn_keras.models.backbones.weights import UnavailableError
from bcn_keras.training.probe import search
from bcn_keras.training.probe.examples import find_folds, load_examples
from bcn_keras.training.probe.search import Trial, class_sample, gain, simplest_of_the_best
from bcn_keras.training.recipe.automatic import LARGER_SIZES, Request
from bcn_keras.training.recipe.building import Backbones
from bcn_keras.training.recipe.recipe import Recipe, Ridge

NAMING_BACKBONE = "siglip2_base"
SQUARE_ENOUGH = 0.1  # Where a centre crop cuts off less than this, framings hardly differ.
RACED_ON, PER_CLASS = 500, 4  # Pictures, and the fewest that a class is thinned to.
FEWEST, FIRST_SHARE = 150, 1 / 6  # Of the training pictures, in the first sample.
WORTHWHILE = 0.005  # In the Brier score, which is about a third of a point of accuracy.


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
        samples: Each holds the one before.
        won: The flags that have won.
        results: Each entrant's flags and held-out figures, with each round's winner first.
    """

    def __init__(self, request: Request, backbones: Backbones, train: Dataset) -> None:
        self.request, self.backbones, self.recipe = request, backbones, request.recipe()
        sizes = _sample_sizes(len(train))
        seed = self.recipe.seed
        self.samples = [train.take(class_sample(train.labels, n, PER_CLASS, seed)) for n in sizes]
        self.won: Flags = {}
        self.results: list[Flags] = []
        self._folds: dict[int, np.ndarray] = {}

    def run(self, fits: Callable[[keras.Model], bool] = bool) -> Recipe:
        """The winner. Its backbone must be one that `fits`, if any does."""
        for contest in ROUNDS:
            field, results = entrants(self.request, self.recipe, contest, self.won), {}
            for sample in self.samples:
                ran = [(each, trial) for each in field if (trial := self._trial(each, sample))]
                for each, trial in ran:
                    about = {"round": contest, "flags": each.flags, "pictures": len(sample)}
                    results[repr(each.flags)] = trial.summary() | about
                if len(field := self._still_in(ran, fits) if ran else field) < 2:
                    break
            if results:
                self.results += [results.pop(repr(field[0].flags)), *results.values()]
                self.recipe, self.won = field[0].recipe, self.won | field[0].flags
        return self.recipe

    def _still_in(
        self, ran: list[tuple[Entrant, Trial]], fits: Callable[[keras.Model], bool]
    ) -> list[Entrant]:
        """The leader, then the others that may yet win."""
        ran = [x for x in ran if fits(self.backbones.open(x[0].recipe).backbone)] or ran
        errors = [trial.errors for _, trial in ran]
        costs = [entrant.cost for entrant, _ in ran]
        weights = ran[0][1].held_out.weights
        places = self.backbones.workers.on_chief(lambda: contenders(errors, costs, weights))
        return [ran[place][0] for place in places]

    def _trial(self, entrant: Entrant, sample: Dataset) -> Trial | None:
        """Its best first-order head. `None` with nothing to hold out."""
        try:
            store = self.backbones.open(entrant.recipe)
        except UnavailableError as error:
            # The first backbone has loaded by the time that a rival does.
            is_rival = "backbone" in entrant.flags and self.backbones.built
            raise error.in_the_race() if is_rival else error from None
        if len(sample) not in self._folds:
            self._folds[len(sample)] = find_folds(entrant.recipe, store, sample)
        recipe = entrant.recipe.reading(())
        ridge = tuple(each for each in recipe.candidates if isinstance(each.probe, Ridge))
        recipe = dataclasses.replace(recipe, candidates=ridge or recipe.candidates)
        examples = load_examples(recipe, store, sample, self._folds[len(sample)])
        with showing_progress(False):
            trials = search.cross_validate(recipe, examples)
        return min(trials, key=lambda trial: trial.brier_score, default=None)


def contenders(
    errors: Sequence[np.ndarray], costs: Sequence[float], weights: np.ndarray
) -> list[int]:
    """The place of the leader, then of each rival that more pictures might put ahead of it.

    The arguments are those of `simplest_of_the_best`.
    """
    leader = simplest_of_the_best(errors, costs, weights)

    def may_win(place: int) -> bool:
        mean, standard_error = gain(errors[place], errors[leader], weights)
        if costs[place] < costs[leader]:  # A tie would do.
            return mean + 2 * standard_error > 0
        return mean + standard_error > WORTHWHILE

    return [leader, *(place for place in range(len(errors)) if place != leader and may_win(place))]


def _sample_sizes(pictures: int) -> list[int]:
    most = min(pictures, RACED_ON)
    sizes = [min(max(round(FIRST_SHARE * pictures), FEWEST), most)]
    while sizes[-1] < most:
        sizes.append(2 * sizes[-1] if 2.5 * sizes[-1] <= most else most)
    return sizes
