"""What the automatic recipe tries. Nothing here overrides a flag that the user gave."""

from collections.abc import Collection
from typing import Any

import numpy as np

from bcn_keras.models.settings import MAPS
from bcn_keras.training.compatibility import direct_obstacle
from bcn_keras.training.plan import Plan
from bcn_keras.training.settings import TrainSettings

Flags = dict[str, Any]

SECOND_ORDER_HEADS: list[Flags] = [
    {"head": "fused", "map_stage": "last", "token_share": 0.85},
    {"head": "fused", "map_stage": "last", "token_share": 0.5},
    {"head": "fused", "map_stage": "earlier", "token_share": 0.5},
    {"head": "fused", "map_stage": "both", "token_share": 0.3},
    *({"head": "lrbp", "map_stage": stage} for stage in ("last", "earlier", "both")),
]
RIDGE: list[Flags] = [{"start": "ridge", "l2": l2} for l2 in (0.02, 0.1, 0.5, 2.5)]
LBFGS: list[Flags] = [{"start": "lbfgs", "l2": l2} for l2 in (0.01, 0.1)]
ADJUSTED: Flags = {"loss": "logit_adjusted", "regularizer": "none"}
BCN: list[Flags] = [
    {"loss": "cross_entropy", "regularizer": "bcn", "bcn_strength": strength}
    for strength in (1.0, 2.0)
]
PRIOR_CORRECTIONS = {"balanced": (0.0, 0.25, 0.5, 1.0), "plain": (-1.0, -0.5, 0.0)}


def candidates(plan: Plan, counts: np.ndarray, features: Collection[str]) -> list[TrainSettings]:
    """Those that share a design matrix and a solver stand together.

    Args:
        plan: The flags so far.
        counts: Training pictures per class.
        features: The backbone's outputs that may be used.
    """
    if not plan.is_automatic:
        return [plan.settings]
    second_order = [
        head for head in SECOND_ORDER_HEADS if set(MAPS[head["map_stage"]].values()) <= {*features}
    ]
    heads = [{"head": "token" if "token" in features else "average"}, *second_order]
    if named := plan.given.get("head"):
        heads = [head for head in second_order if head["head"] == named] or [{"head": named}]
    tried = dict.fromkeys(
        plan.trying(head | fit) for head in heads for fit in _fits(plan, head["head"])
    )
    return [settings for settings in tried if direct_obstacle(settings, counts) is None]


def corrections(plan: Plan) -> tuple[float, ...]:
    """The prior corrections to choose from. Gradient steps afterwards would outdate a choice."""
    settings = plan.settings
    is_open = plan.is_automatic and "prior_correction" not in plan.given
    if is_open and not settings.takes_gradient_steps:
        return PRIOR_CORRECTIONS[settings.goal]
    return (settings.correction.prior_correction,)


def _fits(plan: Plan, head: str) -> list[Flags]:
    objectives = [ADJUSTED, *BCN]
    if plan.given.keys() & {"loss", "regularizer"}:
        objectives = BCN if plan.given.get("regularizer") == "bcn" else [ADJUSTED]
    lbfgs = [fit | objective for objective in objectives for fit in LBFGS]
    if plan.settings.direct.start == "lbfgs":
        return lbfgs
    # On second-order features L-BFGS is slow, and ridge regression is the better fit.
    return RIDGE + lbfgs if "start" not in plan.given and head in ("average", "token") else RIDGE
