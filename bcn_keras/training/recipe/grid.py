"""The grid of heads and solvers that the search tries. It never overrides a user's flag."""

import dataclasses

import numpy as np

from bcn_keras.common.options import Flags
from bcn_keras.models.heads import Shares
from bcn_keras.training.recipe.defaults import Draft
from bcn_keras.training.recipe.recipe import Blend, Candidate, Lbfgs, Probe, Recipe

SECOND_ORDER_HEADS: list[Flags] = [
    {"head": "fused", "map_stage": "last", "token_share": 0.85},
    {"head": "fused", "map_stage": "last", "token_share": 0.5},
    {"head": "fused", "map_stage": "earlier", "token_share": 0.5},
    {"head": "fused", "map_stage": "both", "token_share": 0.3},
    *({"head": "lrbp", "map_stage": stage} for stage in ("last", "earlier", "both")),
]
RIDGE: list[Flags] = [{"start": "ridge", "l2": l2} for l2 in (0.02, 0.1, 0.5, 2.5)]
BLEND: list[Flags] = [ridge | {"start": "blend"} for ridge in RIDGE]
LBFGS: list[Flags] = [{"start": "lbfgs", "l2": l2} for l2 in (0.01, 0.1)]
LOGIT_ADJUSTED: Flags = {"loss": "logit_adjusted", "regularizer": "none"}
BCN: list[Flags] = [
    {"loss": "cross_entropy", "regularizer": "bcn", "bcn_strength": strength}
    for strength in (1.0, 2.0)
]
SECOND_SHARES = (0.25, 0.5, 0.75)
BLOCK_SHARE = 0.5
NAMES_WEIGHTS = (0.0, 12.5, 25.0, 50.0, 100.0, 200.0, 400.0)  # SigLIP itself was trained near 100.
PRIOR_CORRECTIONS = {"balanced": (0.0, 0.25, 0.5, 1.0), "plain": (-1.0, -0.5, 0.0)}
SEARCHED_FLAGS = (
    *("head", "token_share", "block_share", "second_share", "map_stage"),
    *("start", "loss", "regularizer", "bcn_strength", "l2"),
)


def list_candidates(draft: Draft, counts: np.ndarray) -> tuple[Candidate, ...]:
    """Lists the distinct heads and solvers that agree with the user's flags and can be solved.

    Args:
        draft: The job's flags.
        counts: The number of training pictures in each class.
    """
    recipe, unset = draft.recipe(), draft.unset
    if not recipe.probe:
        return ()
    grid: list[Flags] = [{}]
    if unset:
        heads = _heads(recipe, unset)
        grid = [head | solver for head in heads for solver in _solvers(recipe, unset, head)]
    # The user's flags can make several points of the grid the same.
    variants = {(variant.head, variant.probe): variant for variant in map(draft.recipe, grid)}
    return tuple(
        _candidate(variant, variant.probe, unset)
        for variant in variants.values()
        if variant.probe and not variant.probe.obstacle(variant, counts)
    )


def _heads(recipe: Recipe, unset: frozenset[str]) -> list[Flags]:
    """Lists the flags of each head to try, from the plainest on."""
    outputs = recipe.backbones[0].outputs
    second_order = SECOND_ORDER_HEADS
    if "earlier_map" not in outputs:
        second_order = [head for head in second_order if head["map_stage"] == "last"]

    heads: list[Flags]
    if "head" in unset:
        plainest: Flags = {"head": "token" if "token" in outputs else "average"}
        heads = [plainest, *second_order]
        if "blocks" in outputs:
            richest = [head for head in heads if head["head"] == "fused"][-1]
            heads += [head | {"block_share": BLOCK_SHARE} for head in (plainest, richest)]
    else:
        named = recipe.values()["head"]
        heads = [head for head in second_order if head["head"] == named] or [{"head": named}]

    if not recipe.features.second_backbone:
        return heads
    # The second backbone's token joins the first one's, which `lrbp` does not read.
    heads = [head for head in heads if head["head"] != "lrbp"] or heads
    return [head | {"second_share": share} for head in heads for share in SECOND_SHARES]


def _solvers(recipe: Recipe, unset: frozenset[str], head: Flags) -> list[Flags]:
    """Lists the flags of each solver, penalty and objective to try on one head."""
    objectives = [LOGIT_ADJUSTED, *BCN]
    if not recipe.ends_with_probe:
        objectives = [{}]  # The stages' objective is not the search's to change.
    elif not {"loss", "regularizer"} <= unset:
        objectives = BCN if recipe.objective.bcn else [LOGIT_ADJUSTED]
    lbfgs = [solver | objective for objective in objectives for solver in LBFGS]
    if isinstance(recipe.probe, Lbfgs):
        return lbfgs
    if isinstance(recipe.probe, Blend):
        return BLEND
    # On second-order features L-BFGS is slow, and ridge regression is the better fit.
    if "start" not in unset or head["head"] not in ("average", "token"):
        return RIDGE
    has_even_shares = head.get("second_share", 0.5) == 0.5
    return RIDGE + lbfgs + BLEND if has_even_shares else RIDGE + BLEND


def _candidate(recipe: Recipe, probe: Probe, unset: frozenset[str]) -> Candidate:
    """Describes one point of the grid, which `recipe` is the whole recipe of."""
    names_weights: tuple[float, ...] = (0.0,)
    if recipe.reads_names:
        names_weights = NAMES_WEIGHTS if "names_weight" in unset else (probe.names_weight,)
    probe_alone = dataclasses.replace(recipe, head_stage=None, adapters=None, full_stage=None)
    values = probe_alone.values()
    flags = {name: values[name] for name in SEARCHED_FLAGS if name in values}
    return Candidate(recipe.head, probe, _shares(recipe, probe), names_weights, flags)


def _shares(recipe: Recipe, probe: Probe) -> Shares:
    """Returns the weight of each descriptor: the head's, the blocks' and a second token's."""
    shares = recipe.head.shares()
    block_share = recipe.head.block_share
    if block_share:
        shares = _blend(shares, {"block_vector": 1.0}, block_share)
    if not recipe.features.second_backbone:
        return shares
    second = {"second_vector": 1.0}
    if block_share and "blocks" in recipe.backbones[-1].outputs:
        second = _blend(second, {"second_block_vector": 1.0}, block_share)
    return _blend(shares, second, probe.second_share)


def _blend(first: Shares, second: Shares, second_share: float) -> Shares:
    """Joins two sets of weights, so that the second has `second_share` of the total."""
    blended = {name: weight * (1 - second_share) for name, weight in first.items()}
    return blended | {name: weight * second_share for name, weight in second.items()}
