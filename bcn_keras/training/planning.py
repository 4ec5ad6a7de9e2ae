"""Checks a job's data and flags against each other, and says what the job will do."""

from typing import Any

import numpy as np
import tensorflow as tf

from bcn_keras.console import log, some
from bcn_keras.data.index import Index, Record
from bcn_keras.data.sources import NotDownloadedError, read_index
from bcn_keras.errors import UserError
from bcn_keras.models.backbones import build_backbone, find_loader
from bcn_keras.models.classifier import Classifier
from bcn_keras.models.settings import RANDOM_WEIGHTS
from bcn_keras.options import as_flags
from bcn_keras.runs.loading import load_model
from bcn_keras.training import compatibility
from bcn_keras.training.plan import Plan
from bcn_keras.training.recipe import make_plan
from bcn_keras.training.settings import TrainSettings
from bcn_keras.training.sources import FrozenBackbone
from bcn_keras.training.starts import build_classifier
from bcn_keras.training.strategy import uses_gpu

VAL_FRACTION = 0.1


def plan_for(given: dict[str, Any], index: Index, strategy: tf.distribute.Strategy) -> Plan:
    settings, counts = TrainSettings.from_values(given), index.counts()
    trained = [name for name, count in zip(index.class_names, counts, strict=True) if count]
    if len(trained) < 2:
        found = f"only one class, {trained[0]}," if trained else "no pictures"
        raise UserError(
            f"--data={settings.source.data} has {found} to train on. It needs two classes or more."
        )
    replicas = strategy.num_replicas_in_sync
    plan = make_plan(given, index, uses_gpu(settings.hardware), replicas)
    if not settings.init_from:
        find_loader(plan.settings.model.backbone)
    compatibility.check(plan.settings, counts, replicas)

    # A direct start has its folds. Gradient steps need other pictures to calibrate or report on.
    wanted = plan.is_automatic or "test" not in index.splits
    needed = wanted and plan.settings.takes_gradient_steps and "val" not in index.splits
    return plan.fill(val_fraction=VAL_FRACTION if needed else 0.0)


def announce(plan: Plan, index: Index, strategy: tf.distribute.Strategy) -> None:
    settings, counts = plan.settings, index.counts()
    log.info("%s", index.describe())
    if absent := [index.class_names[i] for i in np.flatnonzero(counts == 0)]:
        log.warning(
            "These classes have no training picture, and cannot be learnt: %s.", some(absent)
        )
    if plan.is_automatic:
        chosen = {name: value for name, value in plan.filled.items() if name != "start"}
        filled = " ".join(as_flags(chosen))
        log.info("The recipe sets %s", filled)

    schedule, rebalance = settings.schedule, settings.correction.rebalance
    steps = {
        "solve the head on frozen features": settings.direct.start != "data",
        f"train the head for {schedule.head_epochs} epochs": schedule.head_epochs,
        f"train everything for {schedule.epochs} epochs": schedule.epochs,
        f"rebalance by {rebalance}": rebalance != "none",
    }
    log.info(
        "Plan: %s at %d px on %d %s replica(s): %s.",
        *(settings.model.backbone, settings.pictures.image_size, strategy.num_replicas_in_sync),
        "GPU" if uses_gpu(settings.hardware) else "CPU",
        ", then ".join(step for step, taken in steps.items() if taken),
    )


def dry_run(given: dict[str, Any], strategy: tf.distribute.Strategy) -> None:
    """Opens no picture, downloads no weights and writes nothing."""
    try:
        index = read_index(TrainSettings.from_values(given).source)
    except NotDownloadedError as missing:
        log.warning("%s This dry run makes up one picture for each of its classes.", missing)
        index = Index.from_records(Record("", str(i)) for i in range(missing.archive.num_classes))
    plan = plan_for(given, index, strategy)
    announce(plan, index, strategy)

    settings = plan.settings
    weights = settings.model.weights
    if not weights or "://" in weights:
        settings = settings.updated(weights=RANDOM_WEIGHTS)
    if settings.init_from:
        backbone = Classifier.from_model(load_model(settings.init_from)).backbone
    else:
        backbone = build_backbone(settings.model, settings.pictures.image_size)
    frozen = FrozenBackbone(backbone, settings.pictures, tf.distribute.get_strategy(), False)
    classifier = build_classifier(frozen, settings, len(index.class_names))
    log.info(
        "The backbone has %s weights and gives a %s map. With --head=%s the head weighs %.1f MB.",
        f"{backbone.count_params():,}",
        " × ".join(map(str, backbone.output[settings.model.map_name].shape[1:])),
        settings.model.head,
        classifier.head_bytes() / 2**20,
    )
    log.info("Dry run: nothing was downloaded, trained or written.")
