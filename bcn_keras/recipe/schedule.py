"""The gradient stages that the flags ask for."""

import dataclasses

from bcn_keras.finetune.settings import ObjectiveSettings, OptimizerSpec, StageSpec
from bcn_keras.recipe.choices import Situation
from bcn_keras.recipe.settings import TrainSettings


def stages(settings: TrainSettings, situation: Situation) -> tuple[StageSpec, ...]:
    """The head on a frozen backbone, then adapters or everything, then any rebalancing."""
    schedule, hardware, correction = settings.schedule, settings.hardware, settings.correction
    head_rate = schedule.head_learning_rate
    head = StageSpec(
        name="head",
        number=0,
        trains="head",
        epochs=schedule.head_epochs,
        batch_size=schedule.batch_size,
        sampler=schedule.sampler,
        seed=settings.seed,
        objective=settings.objective,
        optimizer=_optimizer(settings, schedule.learning_rate if head_rate is None else head_rate),
        reweight_after=1.0
        if schedule.epochs or schedule.adapter_rank
        else settings.objective.reweight_after,
        passes=hardware.accumulation_steps,
        checkpoint_minutes=hardware.checkpoint_minutes,
    )
    xla_helps = situation.on_gpu and situation.replicas == 1  # It slows a step on a CPU.
    adapters = dataclasses.replace(
        head,
        name="adapters",
        number=1,
        trains="adapters",
        epochs=schedule.adapter_epochs if schedule.adapter_rank else 0,
        optimizer=_optimizer(settings, schedule.learning_rate),
        reweight_after=settings.objective.reweight_after,
        adapter_rank=schedule.adapter_rank,
        mixup=schedule.mixup,
        precision=hardware.precision,
        xla=xla_helps if hardware.xla is None else hardware.xla,
    )
    full = dataclasses.replace(
        adapters,
        name="full",
        trains="everything",
        epochs=schedule.epochs,
        optimizer=dataclasses.replace(
            adapters.optimizer,
            layer_decay=schedule.layer_decay,
            average_decay=schedule.average_decay,
        ),
        frozen_fraction=schedule.frozen_fraction,
        freeze_batch_norm=schedule.freeze_batch_norm,
        stochastic_depth=schedule.stochastic_depth,
    )
    rebalance = dataclasses.replace(
        head,
        name="rebalance",
        number=2,
        trains="classifiers" if correction.rebalance == "crt" else "scales",
        epochs=correction.rebalance_epochs if correction.rebalance in ("crt", "lws") else 0,
        sampler="class_balanced",
        objective=ObjectiveSettings(),
        reweight_after=1.0,
    )
    return tuple(stage for stage in (head, adapters, full, rebalance) if stage.epochs)


def _optimizer(settings: TrainSettings, rate: float) -> OptimizerSpec:
    s = settings.schedule
    rate = rate * s.batch_size / (s.reference_batch_size or s.batch_size)
    return OptimizerSpec(s.optimizer, rate, s.warmup_epochs, s.momentum, s.weight_decay)
