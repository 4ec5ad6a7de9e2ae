"""Resolves a `Request` into the one `Recipe` that a job follows, with its open choices."""

import contextlib
import dataclasses
from collections.abc import Collection

import numpy as np

from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags
from bcn_keras.models.backbones import require_size
from bcn_keras.training.recipe.defaults import LARGER_SIZES, Draft
from bcn_keras.training.recipe.grid import PRIOR_CORRECTIONS, list_candidates
from bcn_keras.training.recipe.recipe import MAX_ROWS, OpenChoices, Recipe, Ridge
from bcn_keras.training.recipe.request import Request

NAMING_BACKBONE = "siglip2_base"  # It also reads the classes' names.
LARGER_BACKBONE = "dinov2_base"
MIN_CROPPED_SHARE = 0.1  # Where a centre crop cuts off less than this, framings hardly differ.


def resolve_recipe(request: Request, preset: Flags | None = None) -> Recipe:
    """Works out everything that a job will do, and what it leaves to the data. It loads no weights.

    Args:
        request: The user's flags and the job's facts.
        preset: For a rival in the race, the flags that tell it from the first recipe.

    Raises:
        UserError: If the flags cannot work together.
    """
    preset = preset or {}
    recipe, unset = _with_candidates(request, preset)
    if recipe.probe and recipe.adapters:
        baseline, _ = _with_candidates(request.without_adapters(), preset)
        recipe = dataclasses.replace(recipe, without_adapters=baseline)
    if recipe.recipe in ("auto", "thorough") and recipe.probe and recipe.features.is_pretrained:
        choices = recipe.open_choices._replace(
            framings=_framings(request, unset),
            tries_lanczos="resampling" in unset and _enlarges(request, recipe),
            other_backbones=_other_backbones(request, recipe, unset, preset),
            image_sizes=_image_sizes(request, recipe, unset),
            mirrored=_mirrored(request, recipe, unset, preset),
        )
        recipe = dataclasses.replace(recipe, open_choices=choices)
    return recipe


def idle_flags(request: Request, recipe: Recipe) -> dict[str, str]:
    """Maps each flag that has no effect in the recipe to what it would need to have one."""
    variants = recipe.variants()
    taken = {name for variant in variants for name in variant.values()}
    untaken = {name: need for name, need in variants[0].needs().items() if name not in taken}
    return untaken | _unmet_flags(request, recipe)


def _with_candidates(request: Request, preset: Flags) -> tuple[Recipe, frozenset[str]]:
    """Returns the checked recipe with the search's choices, and the flags that no user has set."""
    draft = Draft(request, preset)
    recipe = draft.recipe()
    _require_size(recipe, recipe.pictures.image_size)
    recipe.check(request.counts, request.replicas)
    draft.reset(*_unmet_flags(request, recipe))

    recipe, unset = draft.recipe(), draft.unset
    # Gradient steps after the search would outdate its choice of a correction.
    chooses_correction = "prior_correction" in unset and recipe.ends_with_probe
    choices = OpenChoices(
        prior_corrections=PRIOR_CORRECTIONS[recipe.goal] if chooses_correction else (),
        rare_views=recipe.recipe != "quick" and {"rare_views", "head"} <= unset,
        augmentation="augmentation" in unset,
        adapter_epochs={"adapter_rank", "adapter_epochs"} <= unset and not request.on_gpu,
        backbone={"backbone", "second_backbone"} <= unset,
    )
    candidates = list_candidates(draft, request.counts)
    return dataclasses.replace(recipe, candidates=candidates, open_choices=choices), unset


def _unmet_flags(request: Request, recipe: Recipe) -> dict[str, str]:
    """Maps each flag that this data or this machine leaves without effect to what it needs."""
    unmet = {}
    if "val" in request.splits:
        unmet["val_fraction"] = "data with no val split"
    if not any(isinstance(variant.probe, Ridge) for variant in recipe.variants()):
        unmet["unlabelled"] = "--start=ridge"
    if request.num_pictures > MAX_ROWS:
        unmet["rare_views"] = f"at most {MAX_ROWS:,} training pictures"

    if request.given.get("feature_precision") == "int8":
        machine = "one CPU, and cached features"
        is_able = recipe.features.cache_features and request.replicas == 1 and not request.on_gpu
    else:
        machine = "one machine whose CPU has bfloat16"
        is_able = request.has_bfloat16
    has_transformer = any(backbone.blocks for backbone in recipe.backbones)
    if not (is_able and recipe.probe and has_transformer):
        unmet["feature_precision"] = f"a probe on a transformer, {machine}"

    # A flag that the user has turned off asks for nothing.
    turned_off = {name for name in unmet if request.given.get(name) in (0, "float32")}
    return {name: need for name, need in unmet.items() if name not in turned_off}


def _framings(request: Request, unset: Collection[str]) -> tuple[str, ...]:
    cropped_share = np.mean([1 - min(size) / max(size) for size in request.sizes] or [0])
    is_open = "framing" in unset and "crop_fraction" in unset
    return ("crop", "stretch", "pad") if is_open and cropped_share >= MIN_CROPPED_SHARE else ()


def _enlarges(request: Request, recipe: Recipe) -> bool:
    """Returns whether a typical picture is enlarged, by another filter than Lanczos."""
    pictures = recipe.pictures
    return 0 < request.typical_side < pictures.image_size and pictures.resampling != "lanczos"


def _other_backbones(
    request: Request, recipe: Recipe, unset: frozenset[str], preset: Flags
) -> tuple[Recipe, ...]:
    """Resolves the recipe under each rival backbone, alone and joined, the cheapest first."""
    if preset or recipe.full_stage or not {"backbone", "weights", "second_backbone"} <= unset:
        return ()
    first = recipe.features.backbone
    larger = [LARGER_BACKBONE] if first != LARGER_BACKBONE else []
    alone = [{"backbone": name} for name in (NAMING_BACKBONE, *larger)]
    joined = [{"backbone": name, "second_backbone": NAMING_BACKBONE} for name in (first, *larger)]
    rivals = (_resolve_rival(request, flags) for flags in alone + joined)
    return tuple(rival for rival in rivals if rival)


def _image_sizes(request: Request, recipe: Recipe, unset: Collection[str]) -> tuple[int, ...]:
    """Lists the usual size, and the larger ones that the photos have the pixels for."""
    if "image_size" not in unset:
        return ()
    usual, *others = recipe.backbones[0].sizes
    if recipe.recipe == "thorough":
        others += LARGER_SIZES
    sizes = []
    for size in [usual, *sorted({size for size in others if usual < size <= request.typical_side})]:
        with contextlib.suppress(UserError):
            _require_size(recipe, size)
            sizes.append(size)
    return tuple(sizes) if len(sizes) > 1 else ()


def _mirrored(
    request: Request, recipe: Recipe, unset: Collection[str], preset: Flags
) -> Recipe | None:
    if recipe.recipe != "thorough" or "mirror" not in unset or "mirror" in preset:
        return None
    return _resolve_rival(request, preset | {"mirror": True})


def _resolve_rival(request: Request, preset: Flags) -> Recipe | None:
    """Resolves the recipe under other flags, or returns `None` if the user's flags rule it out."""
    try:
        return resolve_recipe(request, preset)
    except UserError:
        return None


def _require_size(recipe: Recipe, image_size: int) -> None:
    for backbone in recipe.backbones:
        require_size(backbone, image_size)
