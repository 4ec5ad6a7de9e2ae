"""A classifier as it stands before any gradient step."""

import dataclasses
from typing import Any, NamedTuple

import keras
import numpy as np

from bcn_keras.analysis.calibration import HeldOut
from bcn_keras.console import log, table
from bcn_keras.data.holdout import assign_folds, find_units
from bcn_keras.data.index import Index
from bcn_keras.layers import FullyConnectedPooling
from bcn_keras.models.backbones.hub import vgg_dense_weights
from bcn_keras.models.classifier import Classifier
from bcn_keras.options import as_flags
from bcn_keras.training.direct import grid
from bcn_keras.training.direct.candidates import shares_of
from bcn_keras.training.direct.design import Design
from bcn_keras.training.direct.search import FOLDS, Search, Trial
from bcn_keras.training.plan import Plan
from bcn_keras.training.settings import TrainSettings
from bcn_keras.training.sources import FrozenBackbone
from bcn_keras.training.team import Team
from bcn_keras.training.warm_start import carry_over

ADAPTED_ON = 512  # Pictures for a projection or a mixture.
UNTESTED_SHARPNESS = 10.0  # For ridge scores, where no picture can be held out to fit one.


class Start(NamedTuple):
    """`settings` holds what a search chose, and `held_out` its predictions on the folds."""

    classifier: Classifier
    settings: TrainSettings
    held_out: HeldOut | None = None
    trials: tuple[dict[str, Any], ...] = ()


def build_classifier(
    frozen: FrozenBackbone, settings: TrainSettings, num_classes: int
) -> Classifier:
    loss = settings.objective.loss
    penalty = settings.objective.hinge_penalty if loss == "hinge" else 0.0
    with frozen.strategy.scope():
        return Classifier.build(frozen.model, settings.model, num_classes, loss == "ldam", penalty)


def start_from_data(frozen: FrozenBackbone, settings: TrainSettings, train: Index) -> Start:
    """Fits LRBP's projection or the Fisher vector's mixture, behind the gate if there is one."""
    classifier = build_classifier(frozen, settings, len(train.class_names))
    if frozen.origin and carry_over(frozen.origin, classifier, train.class_names):
        return Start(classifier, settings)
    pooling, pool = classifier.pooling, classifier.layer("pool")
    if isinstance(pool, FullyConnectedPooling):
        weights = vgg_dense_weights(settings.model)
        if [w.shape for w in weights] == [tuple(w.shape) for w in pool.weights]:
            pool.set_weights(weights)
        else:
            log.info("No pretrained dense layers fit the fc head, so it starts at random.")
    adapted = [(x, pooling.output[name]) for name, x in classifier.low_rank_layers().items()]
    if pool and hasattr(pool, "adapt"):
        adapted.append((pool, pool.input))
    rows = np.sort(np.random.default_rng(settings.seed).permutation(len(train))[:ADAPTED_ON])
    for layer, inputs in adapted:
        front = keras.Model(pooling.input, inputs)
        batches = frozen.features(train.take(rows), pooling.input).batches("Starting")
        # As in training, since a new gate's BatchNorm has no averages yet.
        layer.adapt(front({k: batch[k] for k in front.input}, training=True) for batch in batches)
    return Start(classifier, settings)


def prepare_search(
    frozen: FrozenBackbone, plan: Plan, index: Index
) -> tuple[Search, list[TrainSettings]]:
    """The folds and the design of the training split, and the candidates to try on them."""
    train, counts = index.split("train"), index.counts()
    candidates = grid.candidates(plan, counts, _affordable_features(frozen, plan, index))
    pooling, seed = _pooling_for(frozen, candidates), plan.settings.seed
    descriptors = frozen.pooled(train, pooling)
    folds = assign_folds(train.labels, find_units(train, frozen.vectors(train), FOLDS), FOLDS, seed)
    design = Design(descriptors, plan.settings.model.reduced_dim, seed)
    return Search(design, train.labels, folds, counts, seed), candidates


def start_directly(frozen: FrozenBackbone, plan: Plan, index: Index) -> Start:
    """Cross-validates the plan's candidates, and solves the best on all training pictures."""
    search, candidates = prepare_search(frozen, plan, index)
    if trials := search.run(candidates, grid.corrections(plan)):
        trials = _in_the_chiefs_order(trials, Team(frozen.strategy))
        _print_trials(trials)
    settings = trials[0].settings if trials else candidates[0]
    classifier = build_classifier(frozen, settings, len(index.class_names))

    def seen_by(backbone: FrozenBackbone) -> Design:
        """Through the winner's pooling, which may read and cache far less than the search did."""
        return search.design.over(backbone.pooled(index.split("train"), classifier.pooling))

    search.design = seen_by(frozen)
    best = search.confirm(trials[0]) if trials else None
    mirrored = dataclasses.replace(frozen, mirrored=True)
    views = [seen_by(mirrored)] if settings.direct.fit_mirrored else []
    weights, bias = search.fit(settings, views)
    sharpness = best.sharpness if best else UNTESTED_SHARPNESS
    search.design.install(classifier, shares_of(settings), sharpness * weights, sharpness * bias)
    return Start(classifier, settings, best.held_out if best else None, tuple(map(summary, trials)))


def _affordable_features(frozen: FrozenBackbone, plan: Plan, index: Index) -> list[str]:
    every = list(frozen.model.output)
    for names in (every, [name for name in every if name != "earlier_map"]):
        if not frozen.use_cache or frozen.cache.has_room(index, names):
            return names
    if "head" not in plan.given:
        log.warning("The feature maps would not fit in the cache, so only pooled ones are tried.")
    return [name for name in every if not name.endswith("map")]


def _pooling_for(frozen: FrozenBackbone, candidates: list[TrainSettings]) -> keras.Model:
    """One that gives what each of the candidates needs."""
    widest = candidates[0]
    if len({candidate.model.head for candidate in candidates}) > 1:
        widest = widest.updated(head="fused")
    if len({candidate.model.map_stage for candidate in candidates}) > 1:
        widest = widest.updated(map_stage="both")
    return build_classifier(frozen, widest, 2).pooling


def _in_the_chiefs_order(trials: list[Trial], team: Team) -> list[Trial]:
    """Best first. Rounding on other processors must not lead a worker to another choice."""
    scores = team.on_chief(lambda: [trial.brier_score for trial in trials])
    return [trials[i] for i in np.argsort(scores, kind="stable")]


def summary(trial: Trial) -> dict[str, Any]:
    """The flags that tell this trial from the others, and its held-out figures."""
    values = trial.settings.values()
    names = ["head", *["token_share"] * (values["head"] == "fused")]
    names += [*["map_stage"] * (values["map_stage"] != "last"), "start"]
    if values["start"] == "lbfgs":
        names += ["loss", *["regularizer", "bcn_strength"] * (values["regularizer"] == "bcn")]
    flags = {name: values[name] for name in (*names, "l2", "prior_correction")}
    return {"flags": flags, "accuracy": trial.accuracy, "brier_score": trial.brier_score}


def describe(trial: Trial) -> str:
    return " ".join(as_flags(summary(trial)["flags"]))


def _print_trials(trials: list[Trial]) -> None:
    rows = [(f"{t.accuracy:.1%}", f"{t.brier_score:.3f}", describe(t)) for t in trials]
    header = (f"{trials[0].settings.goal.capitalize()} accuracy", "Brier score", "Candidate")
    log.info("Cross-validation on the training split:\n%s", table([header, *rows]))
    log.info("Chosen: %s", rows[0][-1])
