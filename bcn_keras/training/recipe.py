"""Recipes: what to do about each flag that the user did not set."""

import math
from typing import Any

import numpy as np

from bcn_keras.data.index import Index
from bcn_keras.data.sizes import typical_side
from bcn_keras.models.backbones import hub
from bcn_keras.training.compatibility import direct_obstacle
from bcn_keras.training.direct.search import MAX_ROWS
from bcn_keras.training.plan import Plan

MAX_FACTORS = 2**25  # In `LowRankBilinear`: the rank falls as the classes grow.
STEPS = 1000  # What a gradient stage gets, within the limits on its epochs.
SIZES = (224, 280, 336, 448)  # Each is a whole number of DINOv2's patches.


def make_plan(given: dict[str, Any], index: Index, on_gpu: bool, replicas: int) -> Plan:
    plan, counts = Plan(given), index.counts()
    if not plan.is_automatic:
        return plan
    parts = replicas * plan.settings.hardware.accumulation_steps
    plan = plan.fill(batch_size=math.ceil(32 / parts) * parts)
    if not plan.settings.model.is_pretrained:
        return _from_scratch(plan, counts, on_gpu)
    if "weights" in given and hub.is_preset(given["weights"]):
        plan = plan.fill(backbone=given["weights"])
    plan = plan.fill(backbone="dinov2_base" if on_gpu else "dinov2_small")
    plan = plan.fill(cache_features=given.get("augmentation", "none") == "none")
    plan = _with_views(plan, typical_side(index))
    plan = _direct(plan, counts) if _can_solve_directly(plan, counts) else plan.fill(start="data")
    return _gradient_stages(plan.fill(epochs=0), counts)


def _is_dinov2(plan: Plan) -> bool:
    return "dinov2" in plan.settings.model.backbone


def _with_views(plan: Plan, side: float) -> Plan:
    """A larger input pays only as far as the photos have the pixels for it."""
    is_thorough = plan.settings.recipe == "thorough"
    sizes = SIZES if is_thorough else SIZES[:2] if _is_dinov2(plan) else SIZES[:1]
    size = max(size for size in sizes if size <= max(side, SIZES[0]))
    return plan.fill(image_size=size, mirror=is_thorough)


def _can_solve_directly(plan: Plan, counts: np.ndarray) -> bool:
    if "start" in plan.given:
        return plan.given["start"] != "data"
    if plan.given.get("head_epochs") or plan.given.get("bcn_learnable"):
        return False
    settings = plan.settings
    if settings.schedule.sampler != "instance" or settings.correction.rebalance != "none":
        return False
    solver = "lbfgs" if _names_an_objective(plan) else "ridge"
    return direct_obstacle(settings.updated(start=solver), counts) is None


def _names_an_objective(plan: Plan) -> bool:
    """Whether the user asked for a loss or a regulariser, which ridge regression would ignore."""
    objective = plan.settings.objective
    return "loss" in plan.given or objective.regularizer != "none" or objective.reweight_after < 1


def _direct(plan: Plan, counts: np.ndarray) -> Plan:
    reduced_dim = 192 if counts.sum() <= MAX_ROWS else 112  # Streamed, the cost grows as m⁴.
    rank = int(np.clip(MAX_FACTORS // (len(counts) * reduced_dim) // 2 * 2, 8, 64))
    return plan.fill(
        start="lbfgs" if _names_an_objective(plan) else "ridge",
        head_epochs=0,
        # It gains a ResNet a point or two. DINOv2 sees a mirror image as almost the same picture.
        fit_mirrored=not (_is_dinov2(plan) or plan.settings.model.mirror),
        unit_features=True,
        reduced_dim=reduced_dim,
        rank=rank,
    )


def _from_scratch(plan: Plan, counts: np.ndarray, on_gpu: bool) -> Plan:
    plan = plan.fill(backbone="resnet50" if on_gpu else "resnet18", warmup_epochs=1.0)
    plan = plan.fill(epochs=_epochs(plan, counts, 30, 100))
    return _with_adamw(_with_balanced_loss(plan), learning_rate=1e-3)


def _gradient_stages(plan: Plan, counts: np.ndarray) -> Plan:
    plan = plan.fill(head_epochs=_epochs(plan, counts, 5, 50))
    if not plan.settings.takes_gradient_steps:
        return plan
    if plan.settings.direct.start == "data":
        plan = plan.fill(head="token" if _is_dinov2(plan) else "average")
    rate = 1e-5 if _is_dinov2(plan) else 1e-4
    return _with_adamw(_with_balanced_loss(plan), learning_rate=rate, head_learning_rate=3e-3)


def _epochs(plan: Plan, counts: np.ndarray, fewest: int, most: int) -> int:
    steps_per_epoch = max(counts.sum(), 1) / plan.settings.schedule.batch_size
    return int(np.clip(math.ceil(STEPS / steps_per_epoch), fewest, most))


def _with_adamw(plan: Plan, **rates: float) -> Plan:
    """A rate and its optimiser go together, so a user who sets one gets neither filled in."""
    if plan.given.keys() & {"optimizer", "learning_rate", "momentum"}:
        return plan
    return plan.fill(optimizer="adamw", **rates)


def _with_balanced_loss(plan: Plan) -> Plan:
    """Logit adjustment, unless something else corrects for the tail: twice is far too much."""
    settings = plan.settings
    corrected = (
        settings.objective.regularizer == "bcn"
        or settings.objective.reweight_after < 1
        or settings.schedule.sampler in ("class_balanced", "sqrt")
        or settings.correction.rebalance != "none"
        or settings.correction.prior_correction
    )
    return plan if corrected or settings.goal == "plain" else plan.fill(loss="logit_adjusted")
