"""Flags that cannot work together are refused before training, with the reason."""

import numpy as np

from bcn_keras.backbones.spec import BackboneSpec
from bcn_keras.errors import UserError
from bcn_keras.ops.class_weights import adaptive_weights
from bcn_keras.probe.examples import MAX_ROWS
from bcn_keras.recipe.settings import TrainSettings


def check(
    settings: TrainSettings, backbone: BackboneSpec, counts: np.ndarray, replicas: int
) -> None:
    objective, schedule, model = settings.objective, settings.schedule, settings.model
    parts = replicas * settings.hardware.accumulation_steps
    per_pass, remainder = divmod(schedule.batch_size, parts)
    probes, classes = settings.probe.start != "data", np.count_nonzero(counts)
    refusals = (
        (
            not (probes or schedule.head_epochs or schedule.epochs or schedule.adapter_rank),
            "--head_epochs=0 and --epochs=0 leave nothing to train. Raise one of them.",
        ),
        (
            schedule.adapter_rank and schedule.epochs,
            "--epochs trains every weight, and --adapter_rank only a few new ones. Give one.",
        ),
        (
            (schedule.adapter_rank or schedule.stochastic_depth) and not backbone.blocks,
            "--adapter_rank and --stochastic_depth need DINOv2, SigLIP 2, ViT or DeiT, and "
            f"{model.backbone} is none of them.",
        ),
        (
            objective.loss == "ldam" and model.second_backbone,
            "--loss=ldam sets margins on one cosine, and --second_backbone adds another score.",
        ),
        (
            objective.loss == "ldam" and model.is_low_rank,
            f"--loss=ldam sets margins between cosines, and --head={model.head} has quadratic "
            "scores. Use --loss=logit_adjusted, or --head=bilinear.",
        ),
        (
            objective.loss == "ldam" and settings.correction.rebalance == "tau_norm",
            "--rebalance=tau_norm does nothing after --loss=ldam, whose classes have equal norms.",
        ),
        (
            objective.loss == "cb_focal" and objective.reweight_after < 1,
            "--reweight_after would weight the classes twice: --loss=cb_focal already does.",
        ),
        (
            settings.takes_gradient_steps and remainder > 0,
            f"--batch_size={schedule.batch_size} must be a multiple of {parts}: the "
            f"{replicas} replica(s) times --accumulation_steps.",
        ),
        (
            objective.regularizer == "pc" and per_pass < 2,
            "--regularizer=pc needs two pictures in each pass of a replica. Raise --batch_size.",
        ),
        (
            schedule.sampler == "distinct" and schedule.batch_size > classes,
            f"--sampler=distinct cannot fill a batch of {schedule.batch_size} from {classes} "
            "classes. Lower --batch_size.",
        ),
    )
    for applies, reason in refusals:
        if applies:
            raise UserError(reason)
    if probes and (obstacle := probe_obstacle(settings, counts)):
        raise UserError(f"--start={settings.probe.start} cannot {obstacle}. Use --start=data.")
    if objective.regularizer == "bcn" and objective.bcn_weighting == "log":
        try:
            adaptive_weights(counts, objective.bcn_tau)
        except UserError as error:
            raise UserError(f"--bcn_tau is too large: {error}") from None


def probe_obstacle(settings: TrainSettings, counts: np.ndarray) -> str | None:
    """What `settings.probe.start` would have to do and cannot."""
    objective, model = settings.objective, settings.model
    if model.head not in ("average", "token", "lrbp", "fused"):
        return f"solve --head={model.head}"
    if model.gaspp:
        return "train --gaspp"
    if objective.loss == "ldam":
        return "solve the cosine classifier of --loss=ldam"
    if settings.probe.start == "ridge":
        ignored = objective.loss != "cross_entropy" or objective.regularizer != "none"
        if ignored and not settings.takes_gradient_steps:
            return "use a --loss or a --regularizer"
        return None
    if objective.loss not in ("cross_entropy", "logit_adjusted") or objective.reweight_after < 1:
        return "minimise any loss but unweighted cross_entropy and logit_adjusted"
    if objective.regularizer == "pc" or objective.bcn_norm == "nuclear":
        return "minimise a regulariser that couples the pictures of a batch"
    if model.is_low_rank and counts.sum() > MAX_ROWS:
        return f"solve --head={model.head} for more than {MAX_ROWS:,} pictures"
    return None
