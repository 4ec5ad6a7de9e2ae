"""The probe, from a plan and a store of features to a classifier."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.console import log, table
from bcn_keras.data.holdout import assign_folds, find_units
from bcn_keras.data.index import Index
from bcn_keras.distribute.workers import Workers
from bcn_keras.features.store import FeatureStore
from bcn_keras.metrics.calibration import HeldOut
from bcn_keras.models.classifier import Classifier
from bcn_keras.options import as_flags
from bcn_keras.pipeline.building import build_classifier
from bcn_keras.probe import search
from bcn_keras.probe.design import Design, Reader
from bcn_keras.probe.search import FOLDS, Examples, Trial
from bcn_keras.probe.solvers import Linear
from bcn_keras.recipe.plan import Plan

UNTESTED_LOGIT_SCALE = 10.0  # For ridge scores, where no picture can be held out to fit one.


class Probed(NamedTuple):
    """`plan` holds what the search chose, and `held_out` its predictions on the folds."""

    classifier: Classifier
    plan: Plan
    held_out: HeldOut | None = None
    trials: tuple[dict[str, Any], ...] = ()


def probe(plan: Plan, store: FeatureStore, train: Index) -> Probed:
    """Cross-validates the plan's candidates, and solves the best on all training pictures."""
    plan = within_cache(plan, store, train)
    spec = plan.search
    assert spec
    examples = load_examples(plan, store, train)
    if trials := search.cross_validate(spec, examples):
        trials = _in_the_chiefs_order(trials, Workers(store.strategy))
        _print_trials(trials, plan.is_balanced)
    candidate = trials[0].candidate if trials else spec.candidates[0]
    plan = plan.settled(trials[0].flags if trials else candidate.flags)
    classifier = build_classifier(plan, store)

    def seen_in(store: FeatureStore) -> Design:
        """Through the winner's pooling, which may read and cache far less than the search did."""
        return examples.design.over(_reader(store, train, classifier))

    store = dataclasses.replace(store, also=())
    examples = dataclasses.replace(examples, design=seen_in(store))
    best = search.confirm(trials[0], spec, examples) if trials else None
    views = [seen_in(dataclasses.replace(store, mirrored=True))] if spec.fit_mirrored else []
    weights, bias = search.solve(candidate, examples, views)
    scale = best.logit_scale if best else UNTESTED_LOGIT_SCALE
    examples.design.install(classifier, candidate.shares, Linear(scale * weights, scale * bias))
    return Probed(classifier, plan, best.held_out if best else None, tuple(map(_summary, trials)))


def load_examples(plan: Plan, store: FeatureStore, train: Index) -> Examples:
    read = _reader(store, train, build_classifier(plan, store, num_classes=2))
    units = find_units(train, store.vectors(train), FOLDS)
    folds = assign_folds(train.labels, units, FOLDS, plan.seed)
    design = Design.fit(read, len(train), plan.model.reduced_dim, plan.seed)
    return Examples.load(design, train.labels, folds, train.counts(), plan.seed)


def within_cache(plan: Plan, store: FeatureStore, pictures: Index) -> Plan:
    """Without the candidates whose feature maps the cache's disk has no room for."""
    every = list(store.backbone.output)
    vectors = [name for name in every if not name.endswith("map")]
    fitting = (names for names in (every, [*vectors, "map"]) if store.has_room(pictures, names))
    smaller = plan.reading(next(fitting, vectors))
    if smaller.model != plan.model:
        log.warning(
            "The cache's disk has no room for all the feature maps, so fewer heads are tried. "
            "BCN_KERAS_CACHE can name a folder on a larger one."
        )
    return smaller


def _reader(store: FeatureStore, pictures: Index, classifier: Classifier) -> Reader:
    return functools.partial(store.pooled(pictures, classifier.pooling).batches, None)


def _in_the_chiefs_order(trials: list[Trial], workers: Workers) -> list[Trial]:
    """Best first. Rounding on other processors must not lead a worker to another choice."""
    scores = workers.on_chief(lambda: [trial.brier_score for trial in trials])
    return [trials[i] for i in np.argsort(scores, kind="stable")]


def _summary(trial: Trial) -> dict[str, Any]:
    return {"flags": trial.flags, "accuracy": trial.accuracy, "brier_score": trial.brier_score}


def _print_trials(trials: list[Trial], is_balanced: bool) -> None:
    rows = [
        (f"{t.accuracy:.1%}", f"{t.brier_score:.3f}", " ".join(as_flags(t.flags))) for t in trials
    ]
    header = ("Balanced accuracy" if is_balanced else "Accuracy", "Brier score", "Candidate")
    log.info("Cross-validation on the training split:\n%s", table([header, *rows]))
    log.info("Chosen: %s", rows[0][-1])
