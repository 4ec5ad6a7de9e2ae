"""The heads that the search tries. Nothing here overrides a flag that the user gave."""

import dataclasses
from collections.abc import Callable

import numpy as np

from bcn_keras.common.options import Flags
from bcn_keras.models.heads import Shares
from bcn_keras.training.recipe.recipe import Candidate, Lbfgs, Probe, Recipe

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
SECOND_SHARES = (0.25, 0.5, 0.75)
BLOCK_SHARE = 0.5
NAMES_WEIGHTS = (0.0, 12.5, 25.0, 50.0, 100.0, 200.0, 400.0)  # SigLIP itself was trained near 100.
PRIOR_CORRECTIONS = {"balanced": (0.0, 0.25, 0.5, 1.0), "plain": (-1.0, -0.5, 0.0)}
SEARCHED = (
    *("head", "token_share", "block_share", "second_share", "map_stage"),
    *("start", "loss", "regularizer", "bcn_strength", "l2"),
)


def candidates(
    recipe: Recipe, trying: Callable[[Flags], Recipe], counts: np.ndarray
) -> tuple[Candidate, ...]:
    """`trying` gives the recipe under other flags, wherever the user gave none."""
    if not recipe.probe:
        return ()
    grid: list[Flags] = [{}]
    if recipe.auto:
        grid = [head | fit for head in _heads(recipe) for fit in _fits(recipe, head)]
    variants = {(x.head, x.probe): x for x in map(trying, grid)}
    return tuple(
        _candidate(each, each.probe)
        for each in variants.values()
        if each.probe and not each.probe.obstacle(each, counts)
    )


def prior_corrections(recipe: Recipe) -> tuple[float, ...]:
    """Those to choose from. Gradient steps afterwards would outdate a choice."""
    is_open = "prior_correction" in recipe.auto and recipe.ends_with_probe
    return PRIOR_CORRECTIONS[recipe.goal] if is_open else (recipe.prior_correction,)


def _heads(recipe: Recipe) -> list[Flags]:
    features, named = recipe.backbones[0].outputs, recipe.values()["head"]
    second_order = [
        x for x in SECOND_ORDER_HEADS if "earlier_map" in features or x["map_stage"] == "last"
    ]
    heads: list[Flags] = [{"head": "token" if "token" in features else "average"}, *second_order]
    if "head" not in recipe.auto:
        heads = [head for head in second_order if head["head"] == named] or [{"head": named}]
    elif "blocks" in features:  # Beside the plainest head and the richest.
        ends = heads[0], [head for head in heads if head["head"] == "fused"][-1]
        heads += [head | {"block_share": BLOCK_SHARE} for head in ends]
    if not recipe.features.second_backbone:
        return heads
    heads = [head for head in heads if head["head"] != "lrbp"] or heads  # A token joins a token.
    return [head | {"second_share": share} for head in heads for share in SECOND_SHARES]


def _fits(recipe: Recipe, head: Flags) -> list[Flags]:
    objectives = [ADJUSTED, *BCN]
    if not recipe.ends_with_probe:
        objectives = [{}]  # The stages' objective is not the search's to change.
    elif not {"loss", "regularizer"} <= recipe.auto:
        objectives = BCN if recipe.objective.bcn else [ADJUSTED]
    lbfgs = [fit | objective for objective in objectives for fit in LBFGS]
    if isinstance(recipe.probe, Lbfgs):
        return lbfgs
    # On second-order features L-BFGS is slow, and ridge regression is the better fit.
    is_plain = head["head"] in ("average", "token") and head.get("second_share", 0.5) == 0.5
    return RIDGE + lbfgs if is_plain and "start" in recipe.auto else RIDGE


def _candidate(recipe: Recipe, probe: Probe) -> Candidate:
    weights = NAMES_WEIGHTS if "names_weight" in recipe.auto else (probe.names_weight,)
    values = dataclasses.replace(recipe, head_stage=None, adapters=None, full_stage=None).values()
    flags = {name: values[name] for name in SEARCHED if name in values}
    weights = weights if recipe.reads_names else (0.0,)
    return Candidate(recipe.head, probe, _shares(recipe, probe), weights, flags)


def _shares(recipe: Recipe, probe: Probe) -> Shares:
    shares, of_blocks = recipe.head.shares(), recipe.head.block_share
    if of_blocks:
        shares = _blend(shares, {"block_vector": 1.0}, of_blocks)
    if not recipe.features.second_backbone:
        return shares
    second = {"second_vector": 1.0}
    if of_blocks and "blocks" in recipe.backbones[-1].outputs:
        second = _blend(second, {"second_block_vector": 1.0}, of_blocks)
    return _blend(shares, second, probe.second_share)


def _blend(one: Shares, other: Shares, share: float) -> Shares:
    rest = {name: x * (1 - share) for name, x in one.items()}
    return rest | {name: x * share for name, x in other.items()}
