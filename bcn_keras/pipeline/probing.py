"""The probe, from a plan and a store of features to a classifier."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.audit.likeness import doubted_labels
from bcn_keras.backbones.joining import SECOND_TOKEN
from bcn_keras.backbones.weights import UnavailableError
from bcn_keras.console import caveat, log, table
from bcn_keras.data.dataset import Dataset
from bcn_keras.data.splits import Splits
from bcn_keras.distribute.workers import Workers
from bcn_keras.features.names import class_vectors
from bcn_keras.features.store import FeatureStore
from bcn_keras.metrics.calibration import HeldOut
from bcn_keras.models.classifier import Classifier
from bcn_keras.options import as_flags
from bcn_keras.pipeline.building import build_classifier
from bcn_keras.probe import search
from bcn_keras.probe.design import Design, Reader
from bcn_keras.probe.examples import FOLDS, Examples, Names
from bcn_keras.probe.search import SearchSpec
from bcn_keras.probe.solvers import Linear
from bcn_keras.probe.trials import Mix, Trial, choose
from bcn_keras.recipe.plan import Plan

UNTESTED_LOGIT_SCALE = 10.0  # For ridge scores, where no picture can be held out to fit one.
RIVALS_SHOWN = 3


class Probed(NamedTuple):
    """A head before any gradient step.

    Attributes:
        plan: With what the search chose.
        held_out: The winner's predictions on the folds.
        estimate: Gives calibrated ones that owe nothing to the choice of the winner.
        trials: The winner, and then the others from the best down.
        folds: Each training picture's.
        lessons: What the folds say of the data, as fields of the run's record.
    """

    classifier: Classifier
    plan: Plan
    held_out: HeldOut | None = None
    estimate: Callable[[], HeldOut] | None = None
    trials: tuple[dict[str, Any], ...] = ()
    folds: np.ndarray = np.zeros(0, int)
    lessons: Mapping[str, Any] = MappingProxyType({})


def probe(plan: Plan, store: FeatureStore, train: Dataset, savepoints: Path | None) -> Probed:
    """Cross-validates the plan's candidates, and solves the best on all training pictures."""
    plan = _within_cache(plan, store, train)
    spec, workers = plan.search, Workers(store.strategy)
    assert spec
    examples = load_examples(plan, store, train, find_folds(plan, store, train))
    examples = dataclasses.replace(examples, savepoints=savepoints)
    trials = search.cross_validate(spec, examples)
    best = _winner(trials, spec, examples, workers) if trials else None
    candidate = best.candidate if best else spec.candidates[0]
    # With nothing to test on, the names get the middle one of their weights.
    untested = float(np.median(candidate.names_weights)) if examples.names else 0.0
    mix = best.mix if best else Mix(UNTESTED_LOGIT_SCALE, untested)
    plan = plan.settled(
        best.flags if best else candidate.flags | {"names_weight": mix.names_weight}
    )
    classifier, store = build_classifier(plan, store), dataclasses.replace(store, also=())

    # Through the winner's pooling, which may read and cache far less than the search did.
    design = examples.design.over(_reader(store, train, classifier))
    others = [dataclasses.replace(store, view="mirrored")] * spec.fit_mirrored
    views = [design.over(_reader(other, train, classifier)) for other in others]
    fit = search.solve(candidate, dataclasses.replace(examples, design=design), views)
    design.install(classifier, candidate.shares, Linear(*(mix.logit_scale * x for x in fit)))
    if examples.names and mix.names_weight:
        classifier.add_cosines(mix.names_weight * examples.names.classes)
    if not best:
        return Probed(classifier, plan)
    rivals = sorted((t for t in trials if t.candidate != candidate), key=lambda t: t.brier_score)
    _print_choice(best, rivals if examples.is_whole else [], plan.is_balanced)
    estimate = (
        functools.partial(search.estimate, best, spec, examples) if examples.is_whole else None
    )
    first_trial = next(trial for trial in trials if trial.candidate == candidate)
    lessons = {
        "labels_checked": len(best.held_out.labels),
        "doubted_labels": doubted_labels(train, best.held_out),
        "errors_after_doubling": search.errors_after_doubling(first_trial, spec, examples),
    }
    summaries = tuple(map(summary, [best, *rivals]))
    return Probed(classifier, plan, best.held_out, estimate, summaries, examples.folds, lessons)


def find_folds(plan: Plan, store: FeatureStore, train: Dataset) -> np.ndarray:
    splits = Splits.of(train, store.vectors(train), FOLDS, bool(plan.situation.format_1))
    return splits.folds(FOLDS, plan.seed)


def load_examples(plan: Plan, store: FeatureStore, train: Dataset, folds: np.ndarray) -> Examples:
    read = _reader(store, train, build_classifier(plan, store, num_classes=2))
    design = Design.fit(read, len(train), plan.model.reduced_dim, plan.seed)
    names = _names(plan, store, train)
    return Examples.load(design, train.labels, folds, train.counts(), names, plan.seed)


def summary(trial: Trial) -> dict[str, Any]:
    accuracy = trial.held_out.accuracy()
    return {"flags": trial.flags, "accuracy": accuracy, "brier_score": trial.brier_score}


def _names(plan: Plan, store: FeatureStore, train: Dataset) -> Names | None:
    weights = {
        w for each in (plan.search.candidates if plan.search else ()) for w in each.names_weights
    }
    if not any(weights):
        return None
    try:
        classes = class_vectors(plan.backbones[-1], train.class_names, train.descriptions)
    except UnavailableError as error:
        if 0 not in weights:
            raise
        if not plan.choices.given.keys() & {"backbone", "second_backbone", "add_to", "init_from"}:
            raise error.in_the_race() from None
        caveat(f"The class names are not used. {error.problem}")
        return None
    tokens = store.vectors(train, SECOND_TOKEN if len(plan.backbones) > 1 else "token")
    return Names(tokens / np.linalg.norm(tokens, axis=1, keepdims=True), classes)


def _winner(trials: list[Trial], spec: SearchSpec, examples: Examples, workers: Workers) -> Trial:
    def chosen(among: list[Trial]) -> Trial:
        """By the chief, since rounding on other processors must not lead to another choice."""
        place, mix = workers.on_chief(
            lambda: (i := choose(among, spec.prefers_simple), among[i].mix)
        )
        return among[place]._replace(mix=Mix(*mix))

    best = chosen(trials)
    if examples.is_whole:
        return best
    # A sample holds few of a large set's classes, so its finalists meet again on all of them.
    simple = [each for each in trials if not each.candidate.second_order_parts]
    is_open = simple and best.candidate.second_order_parts and spec.prefers_simple
    finalists = [best, chosen(simple)] if is_open else [best]
    return chosen([search.confirm(each.candidate, spec, examples) for each in finalists])


def _within_cache(plan: Plan, store: FeatureStore, pictures: Dataset) -> Plan:
    """Without the candidates whose feature maps the cache's disk has no room for."""
    every = list(store.backbone.output)
    vectors = [name for name in every if not name.endswith("map")]
    fitting = (names for names in (every, [*vectors, "map"]) if store.has_room(pictures, names))
    smaller = plan.reading(next(fitting, vectors))
    if smaller.model != plan.model:
        log.warning(
            "The cache has no room for all the feature maps, so fewer heads are tried. Set "
            "BCN_KERAS_CACHE to a folder on a larger disk, or raise BCN_KERAS_CACHE_GB."
        )
    return smaller


def _reader(store: FeatureStore, pictures: Dataset, classifier: Classifier) -> Reader:
    return functools.partial(store.pooled(pictures, classifier.pooling).batches, None)


def print_trials(title: str, rows: list[tuple[Trial, dict[str, Any]]], is_balanced: bool) -> None:
    header = ("Balanced accuracy" if is_balanced else "Accuracy", "Brier score", "Flags")
    cells = [
        (f"{trial.held_out.accuracy():.1%}", f"{trial.brier_score:.3f}", " ".join(as_flags(flags)))
        for trial, flags in rows
    ]
    log.info("%s The first is chosen.\n%s", title, table([header, *cells]))


def _print_choice(best: Trial, rivals: list[Trial], is_balanced: bool) -> None:
    rows = [(trial, trial.flags) for trial in (best, *rivals[:RIVALS_SHOWN])]
    print_trials("The best heads, on held-out training pictures.", rows, is_balanced)
