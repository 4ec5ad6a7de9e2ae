"""Recipes: what to do about each flag that the user did not set."""

import dataclasses
import math
from typing import Any

import numpy as np

from bcn_keras.data.index import Index
from bcn_keras.data.sizes import typical_side
from bcn_keras.models.backbones import hub
from bcn_keras.training.compatibility import direct_obstacle
from bcn_keras.training.direct.search import MAX_ROWS
from bcn_keras.training.settings import TrainSettings

RIDGE_PENALTIES = (0.02, 0.1, 0.5, 2.5)
SOFTMAX_PENALTIES = (0.01, 0.1)
TOKEN_SHARES = (0.5, 0.85)
BCN_STRENGTHS = (1.0, 2.0)
PRIOR_CORRECTIONS = {"balanced": (0.0, 0.25, 0.5, 1.0), "plain": (-1.0, -0.5, 0.0)}
MAX_FACTORS = 2**25  # In `LowRankBilinear`: the rank falls as the classes grow.
STEPS = 1000  # What a gradient stage gets, within the limits on its epochs.
SIZES = (224, 280, 336, 448)  # Each is a whole number of DINOv2's patches.


@dataclasses.dataclass(frozen=True)
class Plan:
    """The flags that the user gave, and those that the recipe has filled in so far."""

    given: dict[str, Any]
    filled: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def settings(self) -> TrainSettings:
        return TrainSettings.from_values(self.filled | self.given)

    def fill(self, **values: Any) -> "Plan":
        """What is set already stays."""
        new = {name: value for name, value in values.items() if name not in self.given}
        return Plan(
            self.given, self.filled | {k: v for k, v in new.items() if k not in self.filled}
        )

    @property
    def is_automatic(self) -> bool:
        return self.settings.recipe != "none"

    def corrections(self) -> tuple[float, ...]:
        """The prior corrections to choose from."""
        settings = self.settings
        if (
            "prior_correction" in self.given
            or not self.is_automatic
            or settings.takes_gradient_steps
        ):
            return (settings.correction.prior_correction,)
        return PRIOR_CORRECTIONS[settings.goal]


def make_plan(given: dict[str, Any], index: Index, on_gpu: bool, replicas: int) -> Plan:
    plan, counts = Plan(given), index.counts()
    if not plan.is_automatic:
        return plan
    plan = plan.fill(batch_size=math.ceil(32 / replicas) * replicas)
    if not plan.settings.model.is_pretrained:
        return _from_scratch(plan, counts, on_gpu)
    if "weights" in given and hub.is_preset(given["weights"]):
        plan = plan.fill(backbone=given["weights"])
    plan = plan.fill(backbone="dinov2_base" if on_gpu else "dinov2_small", cache_features=True)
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
    reduced_dim = 192 if counts.sum() <= MAX_ROWS else 128  # Streamed, the cost grows as m⁴.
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
    steps_per_epoch = counts.sum() / plan.settings.schedule.batch_size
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


def candidates(
    plan: Plan, counts: np.ndarray, vector_head: str, with_maps: bool
) -> list[TrainSettings]:
    """What a direct start tries: every option that contradicts no flag of the user's."""
    if not plan.is_automatic:
        return [plan.settings]
    given = plan.given
    heads: list[dict[str, Any]] = [{"head": vector_head}]
    if "head" in given:
        heads = [{"head": given["head"]}]
    elif with_maps:
        heads += [{"head": "fused"}, {"head": "lrbp"}]
    heads = [
        head | share
        for head in heads
        for share in (
            [{"token_share": s} for s in TOKEN_SHARES] if head["head"] == "fused" else [{}]
        )
    ]

    ridge = [{"start": "ridge", "l2": l2} for l2 in RIDGE_PENALTIES]
    bcn = [
        {"loss": "cross_entropy", "regularizer": "bcn", "bcn_strength": s} for s in BCN_STRENGTHS
    ]
    adjusted = [{"loss": "logit_adjusted", "regularizer": "none"}]
    objectives = {"bcn": bcn, "none": adjusted}.get(
        given.get("regularizer", ""), adjusted + bcn[-1:]
    )
    if "loss" in given and "regularizer" not in given:
        objectives = adjusted
    softmax = [{"start": "lbfgs", "l2": l2, **o} for o in objectives for l2 in SOFTMAX_PENALTIES]

    options = []
    for head in heads:
        if plan.settings.direct.start == "ridge":
            options += [head | fit for fit in ridge]
        # On second-order features L-BFGS is slow, and ridge is nearly always the better.
        is_rival = "start" not in given and head["head"] in ("average", "token")
        if plan.settings.direct.start == "lbfgs" or is_rival:
            options += [head | fit for fit in softmax]
    distinct = dict.fromkeys(TrainSettings.from_values(plan.filled | o | given) for o in options)
    return [settings for settings in distinct if direct_obstacle(settings, counts) is None]
