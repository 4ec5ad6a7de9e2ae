"""Saying what a job will do."""

from collections import defaultdict

import numpy as np
import tensorflow as tf

from bcn_keras.console import log, some
from bcn_keras.data.index import Index
from bcn_keras.options import as_flags
from bcn_keras.pipeline.building import build_classifier, open_store
from bcn_keras.recipe.plan import Plan

STEPS = {
    "head": "train the head",
    "everything": "train everything",
    "classifiers": "retrain the classifier on balanced batches",
    "scales": "train a scale per class on balanced batches",
}


def announce(plan: Plan, index: Index) -> None:
    situation, choices = plan.situation, plan.choices
    log.info("%s", index.describe())
    if absent := [index.class_names[i] for i in np.flatnonzero(situation.counts == 0)]:
        log.warning(
            "These classes have no training picture, and cannot be learnt: %s.", some(absent)
        )
    if choices.is_automatic:
        searched = plan.search.candidates[0].flags if plan.search else ()
        fixed = {k: v for k, v in choices.filled.items() if k not in (*plan.idle, *searched)}
        log.info("The recipe sets %s", " ".join(as_flags(fixed)))

    steps = [f"{STEPS[stage.trains]} for {stage.epochs} epochs" for stage in plan.stages]
    if heads := _heads(plan):
        which = heads[0] if len(heads) == 1 else f"the best of {', '.join(heads)}"
        steps.insert(0, f"solve a head on frozen features ({which})")
    if plan.correction.rebalance == "tau_norm":
        steps.append("even out the classes' weights")
    log.info(
        "Plan: %s at %d px on %d %s replica(s): %s.",
        *(plan.model.backbone, plan.pictures.image_size, situation.replicas),
        "GPU" if situation.on_gpu else "CPU",
        ", then ".join(steps),
    )


def warn_of_idle_flags(plan: Plan, given: list[str]) -> None:
    by_need = defaultdict(list)
    for name in given:
        if name in plan.idle:
            by_need[plan.idle[name]].append(f"--{name}")
    for need, names in by_need.items():
        log.warning("No effect without %s: %s.", need, ", ".join(names))


def describe_models(plan: Plan) -> None:
    """Builds every head that the job may end with, on a backbone that needs no download."""
    store = open_store(plan, tf.distribute.get_strategy(), download=False)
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
