"""The race: picks the framing, filter, backbone, input size and mirroring on a sample.

Each round starts from the winner of the round before. Its sample doubles for as long as any
entrant may still beat the leader, since all the work on a loser is lost.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import keras
import numpy as np

from bcn_keras.common.console import log, showing_progress
from bcn_keras.common.options import Flags
from bcn_keras.dataset.table import Dataset
from bcn_keras.models.backbones.weights import UnavailableError
from bcn_keras.training.probe.examples import class_sample
from bcn_keras.training.probe.loading import find_folds, load_examples
from bcn_keras.training.probe.paired_test import Lead, has_lead, simplest_of_the_best
from bcn_keras.training.probe.search import cross_validate
from bcn_keras.training.probe.trials import Trial
from bcn_keras.training.recipe.building import Backbones
from bcn_keras.training.recipe.recipe import Recipe, Ridge

MIN_SAMPLE = 150  # Pictures.
USUAL_SAMPLE = 500
MAX_SAMPLE = 2000
# Of the training pictures. The first sample is at most the usual one, and the last at least.
SAMPLE_SHARE = 1 / 6
MIN_PER_CLASS = 4  # A class is thinned no further.
# A cheaper entrant stays in while it may yet tie with the leader. Any other stays in while it may
# yet win by a margin that is worth about a third of a point of accuracy.
MAY_TIE = Lead(standard_errors=-2.0)
MAY_WIN = Lead(standard_errors=-1.0, margin=0.005)


class Entrant(NamedTuple):
    """One choice in a round of the race.

    Attributes:
        flags: The flags that tell it from the others.
        cost: Its rank by the time that it takes. A costlier entrant must win clearly.
        recipe: The whole recipe under this choice.
    """

    flags: Flags
    cost: int
    recipe: Recipe


def _framings(recipe: Recipe) -> list[Entrant]:
    return [
        Entrant({"framing": framing}, 0, recipe.with_pictures(framing=framing))
        for framing in recipe.open_choices.framings
    ]


def _filters(recipe: Recipe) -> list[Entrant]:
    if not recipe.open_choices.tries_lanczos:
        return []
    return [
        Entrant({"resampling": resampling}, 0, recipe.with_pictures(resampling=resampling))
        for resampling in (recipe.pictures.resampling, "lanczos")
    ]


def _backbones(recipe: Recipe) -> list[Entrant]:
    if not recipe.open_choices.other_backbones:
        return []
    entrants = []
    for cost, contender in enumerate([recipe, *recipe.open_choices.other_backbones]):
        flags: Flags = {"backbone": contender.features.backbone}
        if contender.features.second_backbone:
            flags["second_backbone"] = contender.features.second_backbone
        framed = contender.with_pictures(framing=recipe.pictures.framing)
        if recipe.pictures.resampling == "lanczos":  # Otherwise each keeps its own filter.
            framed = framed.with_pictures(resampling="lanczos")
        entrants.append(Entrant(flags, cost, framed))
    return entrants


def _sizes(recipe: Recipe) -> list[Entrant]:
    return [
        Entrant({"image_size": size}, cost, recipe.with_pictures(image_size=size))
        for cost, size in enumerate(recipe.open_choices.image_sizes)
    ]


def _mirrors(recipe: Recipe) -> list[Entrant]:
    mirrored = recipe.open_choices.mirrored
    if not mirrored:
        return []
    mirrored = mirrored.with_pictures(**recipe.pictures.values())
    return [Entrant({"mirror": False}, 0, recipe), Entrant({"mirror": True}, 1, mirrored)]


# Each round lists its entrants, from the winner so far. It has none if there is no choice.
ROUNDS = {
    "framing": _framings,
    "filter": _filters,
    "backbone": _backbones,
    "size": _sizes,
    "mirror image": _mirrors,
}


def run_race(
    recipe: Recipe,
    train: Dataset,
    backbones: Backbones,
    is_allowed: Callable[[keras.Model], bool] = lambda _: True,
) -> tuple[Recipe, list[Flags]]:
    """Settles the recipe's open framing, filter, backbone, size and mirroring by cross-validation.

    Args:
        recipe: The recipe with its open choices.
        train: The training pictures.
        backbones: Loads the entrants' backbones.
        is_allowed: Says whether a backbone may win, as only a resumed job's own may. It is ignored
            where it allows none.

    Returns:
        The winning recipe, and each entrant's flags and figures with each round's winner first.
    """
    track = _Track(train, backbones, is_allowed, recipe.seed)
    results = []
    for name, list_entrants in ROUNDS.items():
        recipe, round_results = track.run_round(name, recipe, list_entrants(recipe))
        results += round_results
    if results:
        log.info("Chosen: %s.", recipe.describe_input())
    return recipe, results


def contenders(
    errors: Sequence[np.ndarray], costs: Sequence[float], weights: np.ndarray
) -> list[int]:
    """Returns the index of the leader, then of each rival that more pictures might put ahead.

    The arguments are those of `simplest_of_the_best`.
    """
    leader = simplest_of_the_best(errors, costs, weights)
    still_in = [leader]
    for rival in range(len(errors)):
        lead = MAY_TIE if costs[rival] < costs[leader] else MAY_WIN
        if rival != leader and has_lead(errors[rival], errors[leader], weights, lead):
            still_in.append(rival)
    return still_in


class _Track:
    """The samples and folds on which all the entrants of a race are tried."""

    def __init__(
        self,
        train: Dataset,
        backbones: Backbones,
        is_allowed: Callable[[keras.Model], bool],
        seed: int,
    ) -> None:
        self._train = train
        self._backbones = backbones
        self._is_allowed = is_allowed
        self._seed = seed
        self._folds_by_size: dict[int, np.ndarray] = {}

    def run_round(
        self, name: str, recipe: Recipe, entrants: list[Entrant]
    ) -> tuple[Recipe, list[Flags]]:
        """Tries the entrants on ever larger samples, until one is left or the samples run out.

        Returns:
            The winner's recipe, and each entrant's last result with the winner's first. If none
            could be tested, that is the given `recipe`, and no result.
        """
        results = {}
        for size in _sample_sizes(len(self._train)):
            if len(entrants) < 2:
                break
            sample = self._train.take(
                class_sample(self._train.labels, size, MIN_PER_CLASS, self._seed)
            )
            tried = []
            for entrant in entrants:
                trial = self._try(entrant, sample)
                if trial:
                    tried.append((entrant, trial))
                    about = {"round": name, "flags": entrant.flags, "pictures": len(sample)}
                    results[repr(entrant.flags)] = trial.summary() | about
            if tried:
                entrants = self._still_in(tried)
        if not results:
            return recipe, []
        winner = entrants[0]
        return winner.recipe, [results.pop(repr(winner.flags)), *results.values()]

    def _try(self, entrant: Entrant, sample: Dataset) -> Trial | None:
        """Returns the trial of the entrant's best simple head, or `None` if none can be tested."""
        # Adapters narrow the search, so they have no say in the model that they are to beat.
        recipe = entrant.recipe.baseline
        try:
            store = self._backbones.open(recipe)
        except UnavailableError as error:
            # The first backbone has loaded by the time that a rival does.
            is_rival = "backbone" in entrant.flags and self._backbones.built
            raise error.for_automatic_choice() if is_rival else error from None
        if len(sample) not in self._folds_by_size:
            self._folds_by_size[len(sample)] = find_folds(recipe, store, sample)

        recipe = recipe.limited_to_maps(())
        ridge = [candidate for candidate in recipe.candidates if isinstance(candidate.probe, Ridge)]
        if ridge:
            recipe = recipe.with_candidates(*ridge)
        examples = load_examples(recipe, store, sample, self._folds_by_size[len(sample)])
        with showing_progress(False):
            trials = cross_validate(recipe, examples)
        return min(trials, key=lambda trial: trial.brier_score, default=None)

    def _still_in(self, tried: list[tuple[Entrant, Trial]]) -> list[Entrant]:
        """Returns the leader, then the other entrants that may yet win."""
        allowed = [
            (entrant, trial)
            for entrant, trial in tried
            if self._is_allowed(self._backbones.open(entrant.recipe).backbone)
        ]
        entrants, trials = zip(*(allowed or tried), strict=True)
        errors = [trial.errors for trial in trials]
        costs = [entrant.cost for entrant in entrants]
        weights = trials[0].held_out.weights
        indices = self._backbones.workers.on_chief(lambda: contenders(errors, costs, weights))
        return [entrants[index] for index in indices]


def _sample_sizes(num_pictures: int) -> list[int]:
    """Lists the sizes of a round's samples, which double until the largest is near."""
    share = round(SAMPLE_SHARE * num_pictures)
    largest = min(max(share, USUAL_SAMPLE), MAX_SAMPLE, num_pictures)
    sizes = [min(max(share, MIN_SAMPLE), USUAL_SAMPLE, num_pictures)]
    while sizes[-1] < largest:
        sizes.append(2 * sizes[-1] if 2.5 * sizes[-1] <= largest else largest)
    return sizes
