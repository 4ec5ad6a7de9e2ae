"""The probe: a head that is solved on frozen features, and chosen by cross-validation.

The heads with `shares` are linear in a fixed expansion of the features. The winner's second-order
part is then co-decomposed into `LowRankBilinear`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.checks.likeness import doubted_labels
from bcn_keras.common.console import log
from bcn_keras.common.workers import Workers
from bcn_keras.dataset.places import NO_PLACES, Places, without_places
from bcn_keras.dataset.pool import PseudoLabels
from bcn_keras.dataset.splits import BY_SIZE, NO_FOLD, Splits
from bcn_keras.dataset.table import Dataset
from bcn_keras.features.store import FeatureStore
from bcn_keras.inference.calibration import HeldOut, fit_temperature
from bcn_keras.inference.hierarchy import Hierarchy
from bcn_keras.inference.trade_off import TradeOff
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.heads import HeadSpec
from bcn_keras.models.solvers import Linear
from bcn_keras.training.messages import tell_head, tell_self_training
from bcn_keras.training.probe import search
from bcn_keras.training.probe.examples import (
    find_folds,
    load_examples,
    load_pool,
    load_views,
    reader,
)
from bcn_keras.training.probe.search import Examples, Mix, Trial, choose, is_clearly_better
from bcn_keras.training.probe.self_training import SelfTrained, self_train
from bcn_keras.training.probe.symmetry import rows_to_turn
from bcn_keras.training.recipe.building import build_classifier
from bcn_keras.training.recipe.recipe import Candidate, Recipe, Ridge
from bcn_keras.training.tuning.checkpoints import Checkpointer

UNTESTED_LOGIT_SCALE = 10.0  # For ridge scores, where no picture can be held out to fit one.
SELF_TRAINING_L2 = 0.5  # Under a lower penalty a head clings to its wrong guesses.
SURE_NOISE = 0.02  # The share of the answers by which a threshold moves for one picture or two.


class Folds(NamedTuple):
    """What cross-validation says of a head.

    Attributes:
        numbers: Each training picture's fold.
        held_out: The winner's predictions on the folds.
        estimate: Gives calibrated ones that owe nothing to the choice of the winner.
    """

    numbers: np.ndarray
    held_out: HeldOut
    estimate: Callable[[], HeldOut] | None


class Fitted(NamedTuple):
    """A classifier, and how it came about.

    Attributes:
        recipe: With what has been chosen.
        store: Its backbone's features.
        dataset: Any hold-out stands in it as the val split.
        folds: `None` if there were none, or later steps have outdated them.
        findings: What the race and the folds showed, as fields of the run's record.
        guesses: Those for the unlabelled pictures, if it has learnt from any.
        places: The column that new pictures may differ in.
    """

    classifier: Classifier
    recipe: Recipe
    store: FeatureStore
    dataset: Dataset
    folds: Folds | None = None
    findings: Mapping[str, Any] = MappingProxyType({})
    guesses: PseudoLabels | None = None
    places: Places = NO_PLACES

    def logits(self, pictures: Dataset, doing: str) -> np.ndarray:
        stream = self.store.through(pictures, self.classifier.pooling, self.classifier.scorer)
        return np.stack(list(stream.outputs(doing)))

    def temperature(self) -> float:
        """That of the folds, if there are any."""
        return fit_temperature(self.folds.held_out) if self.folds else 1.0


def solve_head(
    recipe: Recipe,
    store: FeatureStore,
    dataset: Dataset,
    pool: Dataset,
    checkpointer: Checkpointer,
    places: Places = NO_PLACES,
) -> Fitted:
    """Cross-validates the recipe's candidates, and solves the best on all training pictures.

    It also learns from other views, and from the unlabelled `pool`, if the folds show a gain.
    """
    train = dataset.split("train")
    recipe = _within_cache(recipe, store, train)
    classes = len(train.class_names)
    examples = load_examples(recipe, store, train, find_folds(recipe, store, train))
    examples = dataclasses.replace(examples, savepoints=checkpointer.savepoints)
    store = dataclasses.replace(store, also=())
    trials = search.cross_validate(recipe, examples)
    best = _winner(trials, recipe, examples, store.workers) if trials else None

    @functools.cache
    def fits(head: HeadSpec) -> bool:
        other = dataclasses.replace(recipe, head=head)
        return checkpointer.fits(build_classifier(other, store, classes).as_model())

    if best and recipe.stages and checkpointer.has_begun:
        trials = [each for each in trials if fits(each.candidate.head)] or trials
        best = (
            best if fits(best.candidate.head) else _winner(trials, recipe, examples, store.workers)
        )
    plain = examples
    if best:
        best, examples = _with_views(best, recipe, examples, store, train)
    taught = _with_pool(best, trials, recipe, examples, store, dataset, pool) if len(pool) else None
    best = taught.trial if taught else best

    candidate = best.candidate if best else recipe.candidates[0]
    # With nothing to test on, the names get the middle one of their weights.
    untested = float(np.median(candidate.names_weights)) if examples.names else 0.0
    mix = best.mix if best else Mix(UNTESTED_LOGIT_SCALE, untested, recipe.prior_correction)
    has_views = examples.views > 0
    probe = dataclasses.replace(
        candidate.probe, names_weight=mix.names_weight, rare_views=has_views
    )
    solved = recipe.solved_by(candidate._replace(probe=probe))
    solved = dataclasses.replace(solved, prior_correction=mix.correction)
    classifier = build_classifier(solved, store, classes)
    fit = taught.fit if taught else _final_fit(candidate, solved, examples, store, train)
    scaled = Linear(*(mix.logit_scale * x for x in fit))
    examples.design.install(classifier, candidate.shares, scaled)
    if examples.names and mix.names_weight:
        classifier.add_cosines(mix.names_weight * examples.names.classes)
    if not best:
        return Fitted(classifier, solved, store, dataset, places=places)

    tell_head(best, len(trials))
    rivals = sorted((t for t in trials if t.candidate != candidate), key=lambda t: t.brier_score)
    first_trial = next(trial for trial in trials if trial.candidate == candidate)
    findings: dict[str, Any] = {
        "search": [each.summary() for each in (best, *rivals)],
        "labels_checked": len(best.held_out.labels),
        "doubted_labels": doubted_labels(train, best.held_out),
        "errors_after_doubling": search.errors_after_doubling(first_trial, recipe, plain),
        "unlabelled_used": len(taught.guesses.pictures) if taught else 0,
    }
    estimate = functools.partial(search.estimate, best, recipe, examples)
    is_nested = examples.is_whole and not taught
    folds = Folds(plain.folds, best.held_out, estimate if is_nested else None)

    def on_folds_of(pictures: Dataset) -> Folds | None:
        numbers = find_folds(recipe, store, pictures)
        if not (plain.is_whole or places.is_blamed):  # A figure on the side is worth one large fit.
            numbers = np.where(numbers == 0, 0, NO_FOLD)
        held_out = search.retested(first_trial, recipe, dataclasses.replace(plain, folds=numbers))
        return held_out and Folds(numbers, held_out, None)

    folds, findings["place_accuracies"] = _at_new_places(folds, train, places, on_folds_of)
    guesses = taught.guesses if taught else None
    return Fitted(classifier, solved, store, dataset, folds, findings, guesses, places)


def _at_new_places(
    folds: Folds, train: Dataset, places: Places, on_folds_of: Callable[[Dataset], Folds | None]
) -> tuple[Folds, dict[str, float]]:
    """Gives the folds to calibrate on, and the accuracy at new and at familiar places.

    The head has been chosen on the usual `folds`. Those by place may test only a few classes.
    """
    new, familiar = None, None
    if places.is_blamed:
        new, familiar = on_folds_of(places.grouped(train)), folds
    elif places.column:
        mixed = without_places(train, places.column)
        if np.any(mixed.groups != train.groups):
            new, familiar = folds, on_folds_of(mixed)
    if not (new and familiar):
        return folds, {}
    accuracies = {"new": new.held_out, "familiar": familiar.held_out}
    return new, {name: held_out.balanced_accuracy() for name, held_out in accuracies.items()}


def _with_views(
    best: Trial, recipe: Recipe, examples: Examples, store: FeatureStore, train: Dataset
) -> tuple[Trial, Examples]:
    """With the rare classes' turned pictures, if they are asked for, or help."""
    if not len(rows := rows_to_turn(recipe, store, train)):
        return best, examples
    more = load_views(examples, recipe, store, train, rows)
    [trial] = search.cross_validate(dataclasses.replace(recipe, candidates=(best.candidate,)), more)
    is_kept = best.candidate.probe.rare_views or _beats(trial, best, store.workers)
    return (trial, more) if is_kept else (best, examples)


def _with_pool(
    best: Trial | None,
    trials: list[Trial],
    recipe: Recipe,
    examples: Examples,
    store: FeatureStore,
    dataset: Dataset,
    pictures: Dataset,
) -> SelfTrained | None:
    """The best ridge head of the `trials`, self-trained, if it beats the `best`."""
    ridge = [each for each in trials if isinstance(each.candidate.probe, Ridge)]
    if not (best and ridge):
        log.warning("--unlabelled is not used, since no labelled picture could test its gain.")
        return None
    firm = [each for each in ridge if each.candidate.probe.l2 >= SELF_TRAINING_L2]
    start = _winner(firm or ridge, recipe, examples, store.workers)
    solved = recipe.solved_by(start.candidate)
    if not (pool := load_pool(examples, solved, store, dataset, pictures)):
        log.warning("--unlabelled is not used, since none of its pictures is left.")
        return None
    taught = self_train(start, recipe, examples, pool)
    tested = dataset.split("train").take(np.asarray(best.held_out.rows))
    units = Splits.of(tested, store.vectors(tested), BY_SIZE).units
    objection = store.workers.on_chief(
        lambda: objection_to_pool(taught.trial.held_out, best.held_out, units, recipe)
    )
    tell_self_training(len(pool.pictures), taught.trial, best, objection)
    return None if objection else taught


def objection_to_pool(taught: HeldOut, rival: HeldOut, units: np.ndarray, recipe: Recipe) -> str:
    """Says why a self-trained head should not replace its `rival`, or nothing if it should."""
    if not is_clearly_better(taught.squared_errors(), rival.squared_errors(), rival.weights):
        return "bring no clear gain"

    def sure_share(held_out: HeldOut) -> float:
        no_parents = Hierarchy([()] * held_out.logits.shape[1])
        answers = TradeOff.of(held_out, units, fit_temperature(held_out), no_parents)
        return answers.coverage(recipe.target_precision)

    return "would cost sure answers" if sure_share(taught) < sure_share(rival) - SURE_NOISE else ""


def _beats(trial: Trial, rival: Trial, workers: Workers) -> bool:
    """Any lead will do, since the rival has had the luck of being the best of many."""
    return workers.on_chief(lambda: trial.brier_score < rival.brier_score)


def _final_fit(
    candidate: Candidate, solved: Recipe, examples: Examples, store: FeatureStore, train: Dataset
) -> Linear:
    """Through the winner's pooling, which may read and cache far less than the search did."""
    design = examples.design.over(reader(solved, store, train))
    is_mirrored = candidate.probe.fit_mirrored and not examples.views
    others = [dataclasses.replace(store, view="mirrored")] * is_mirrored
    views = [design.over(reader(solved, other, train)) for other in others]
    return search.solve(candidate, dataclasses.replace(examples, design=design), views)


def _winner(trials: list[Trial], recipe: Recipe, examples: Examples, workers: Workers) -> Trial:
    def chosen(among: list[Trial]) -> Trial:
        """By the chief, since rounding on other processors must not lead to another choice."""
        place, mix = workers.on_chief(lambda: (i := choose(among), among[i].mix))
        return among[place]._replace(mix=Mix(*mix))

    best = chosen(trials)
    if examples.is_whole:
        return best
    # A sample holds few of a large set's classes, so its finalists meet again on all of them.
    simple = [each for each in trials if not each.candidate.head.maps()]
    is_open = simple and best.candidate.head.maps()
    finalists = [best, chosen(simple)] if is_open else [best]
    return chosen([search.confirm(each.candidate, recipe, examples) for each in finalists])


def _within_cache(recipe: Recipe, store: FeatureStore, pictures: Dataset) -> Recipe:
    """Without the candidates whose feature maps the cache's disk has no room for."""
    every = list(store.backbone.output)
    vectors = [name for name in every if not name.endswith("map")]
    fitting = (names for names in (every, [*vectors, "map"]) if store.has_room(pictures, names))
    smaller = recipe.reading(next(fitting, vectors))
    if len(smaller.candidates) < len(recipe.candidates):
        log.warning(
            "The cache has no room for all the feature maps, so fewer heads are tried. Set "
            "BCN_KERAS_CACHE to a folder on a larger disk, or raise BCN_KERAS_CACHE_GB."
        )
    return smaller
