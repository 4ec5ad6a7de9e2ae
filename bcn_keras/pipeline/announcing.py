"""Saying what a job will do."""

import functools
import timeit
from collections import defaultdict

import numpy as np
import tensorflow as tf

from bcn_keras.backbones.spec import BackboneSpec
from bcn_keras.console import caveat, log, some
from bcn_keras.data.dataset import Dataset
from bcn_keras.distribute.strategy import device_names
from bcn_keras.features.store import FeatureStore
from bcn_keras.files import cache_folder
from bcn_keras.options import as_flags
from bcn_keras.pipeline.building import Stores, build_classifier
from bcn_keras.pipeline.racing import SAMPLE
from bcn_keras.recipe.plan import Plan
from bcn_keras.recipe.race import ROUNDS

SHARE_OF_PEAK = 0.6  # What a transformer reaches of the speed of one large product.
SHORTER_NUMBERS = 0.6  # The time that it then takes in half precision or int8.
STEPS = {
    "head": "train the head",
    "adapters": "train adapters",
    "everything": "train everything",
    "classifiers": "retrain the classifier on balanced batches",
    "scales": "train a scale per class on balanced batches",
}


def announce(plan: Plan, dataset: Dataset) -> None:
    situation, choices = plan.situation, plan.choices
    if absent := [dataset.class_names[i] for i in np.flatnonzero(situation.counts == 0)]:
        caveat(f"These classes have no training picture, and cannot be learnt: {some(absent)}.")
    if choices.is_automatic:
        searched = plan.search.candidates[0].flags if plan.search else ()
        raced = [k for name in ROUNDS for entrant, _ in plan.entrants(name) for k in entrant.flags]
        fixed = {
            k: v for k, v in choices.filled.items() if k not in (*plan.idle, *searched, *raced)
        }
        log.info("The recipe sets %s", " ".join(as_flags(fixed)))

    steps = [f"{STEPS[stage.trains]} for {stage.epochs} epochs" for stage in plan.stages]
    if heads := _heads(plan):
        which = heads[0] if len(heads) == 1 else f"the best of {', '.join(heads)}"
        steps.insert(0, f"solve a head on frozen features ({which})")
    if contests := [name for name in ROUNDS if plan.entrants(name)]:
        steps.insert(0, f"race it against others ({', '.join(contests)})")
    if plan.correction.rebalance == "tau_norm":
        steps.append("even out the classes' weights")
    log.info(
        "Plan: %s at %d px on %d %s replica(s): %s.",
        *(plan.model.backbone, plan.pictures.image_size, situation.replicas),
        "GPU" if situation.on_gpu else "CPU",
        ", then ".join(steps),
    )
    log.info("Device: %s.", device_names(situation.on_gpu))


def announce_race(plan: Plan, dataset: Dataset) -> None:
    """What will be downloaded, and how long the race may take."""
    entrants = [each for name in ROUNDS for _, each in plan.entrants(name)]
    for weights in dict.fromkeys(
        spec.weights for each in (plan, *entrants) for spec in each.backbones
    ):
        if (size := weights.megabytes_to_download()) != 0 and not plan.situation.origin:
            log.info("To download: %s%s.", weights.source, f" ({size:,} MB)" if size else "")
    passes = {
        (spec.weights, each.pictures, each.model.mirror): _operations(spec, each)
        for each in entrants
        for spec in each.backbones
    }
    if operations := sum(passes.values()) * min(SAMPLE, dataset.counts().sum()):
        log.info("The race should take %s, less what is cached.", _duration(operations))


def announce_work(plan: Plan, dataset: Dataset, store: FeatureStore) -> None:
    """How much the features will weigh, and how long they and any tuning may take."""
    operations = sum(_operations(spec, plan) for spec in plan.backbones)
    if plan.cache_features and (size := store.bytes_needed(dataset, ["mean", *store.also])) > 1e8:
        log.info(
            "The features will take up to %.1f GB in %s.", size / 1e9, cache_folder("features")
        )
    if operations:
        log.info(
            "A pass over all pictures should take %s, less what is cached.",
            _duration(operations * len(dataset)),
        )
    for stage in plan.stages:
        if operations and stage.trains_backbone:
            passes = stage.epochs * (2.2 if stage.trains == "adapters" else 3)
            passes *= _cost(stage.precision) / _cost(plan.feature_precision)
            log.info(
                "The %s stage should take %s.",
                stage.name,
                _duration(passes * operations * dataset.counts().sum() / plan.situation.replicas),
            )


def _operations(spec: BackboneSpec, plan: Plan) -> float:
    """In float32, or what takes as long."""
    cost = (1 + plan.model.mirror) * _cost(plan.feature_precision)
    return cost * (spec.operations(plan.pictures.image_size) or 0)


def _cost(precision: str) -> float:
    return 1 if precision == "float32" else SHORTER_NUMBERS


def _duration(operations: float) -> str:
    minutes = operations / (SHARE_OF_PEAK * _operations_per_second()) / 60
    if minutes < 1.5:
        return "a minute or less"
    return f"about {minutes:.0f} minutes" if minutes < 120 else f"about {minutes / 60:.0f} hours"


@functools.cache
def _operations_per_second() -> float:
    side = 4096 if tf.config.list_logical_devices("GPU") else 1024
    x = tf.ones((side, side))
    return 2 * side**3 / min(timeit.repeat(lambda: (x @ x)[0, 0].numpy(), number=1, repeat=4))


def warn_of_idle_flags(plan: Plan, given: list[str]) -> None:
    by_need = defaultdict(list)
    for name in given:
        if name in plan.idle:
            by_need[plan.idle[name]].append(f"--{name}")
    for need, names in by_need.items():
        log.warning("No effect without %s: %s.", need, ", ".join(names))


def describe_models(plan: Plan) -> None:
    """Builds every head that the job may end with, on a backbone that needs no download."""
    store = Stores(tf.distribute.get_strategy(), download=False).open(plan)
    log.info(
        "The backbone has %s weights and gives a %s map.",
        f"{store.backbone.count_params():,}",
        " × ".join(map(str, store.backbone.output[plan.model.map_name].shape[1:])),
    )
    # The last candidate of each head is its largest.
    plans = [plan.settled(each.flags) for each in plan.search.candidates] if plan.search else [plan]
    for head, largest in {each.model.head: each for each in plans}.items():
        size = build_classifier(largest, store).head_bytes() / 2**20
        log.info("With --head=%s the head weighs %.1f MB.", head, size)


def _heads(plan: Plan) -> list[str]:
    candidates = plan.search.candidates if plan.search else ()
    return list(dict.fromkeys(candidate.flags["head"] for candidate in candidates))
