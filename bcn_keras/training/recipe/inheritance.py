"""The flags and the backbone that `--init_from` and `--add_to` take over from the old run."""

import dataclasses
import os

import keras

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags
from bcn_keras.images.framing import PictureSpec
from bcn_keras.layers.transformer_block import TransformerBlock
from bcn_keras.models.backbones import describe, member_backbones
from bcn_keras.models.backbones.presets import PRESETS
from bcn_keras.models.backbones.spec import TRANSFORMER_FIELDS, BackboneSpec
from bcn_keras.models.backbones.weights import Weights
from bcn_keras.models.heads import HEADS
from bcn_keras.readers.options import ImagesOptions
from bcn_keras.readers.unlabelled import named_paths
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.recipe.options import PoolOptions
from bcn_keras.training.recipe.recipe import GOAL_FLAGS, Recipe

# These are part of the old backbone's graph, and cannot change.
BACKBONE_FLAGS = ("backbone", "second_backbone", "mirror", "image_size")
SHARE_FLAGS = {"token_share", "block_share"}  # Each search chooses them anew.
HEAD_FLAGS = {"head", *(name for head in HEADS.values() for name in head.flags())} - SHARE_FLAGS
# With other values of these, the search would still choose as it did.
FLAGS_BESIDE_THE_SEARCH = {*GOAL_FLAGS, "feature_precision"} - {"goal"}


def inherited_flags(given: Flags, origin: StoredRun) -> Flags:
    """Returns the old run's flags that hold wherever the user has `given` no other.

    Raises:
        UserError: If the user asks for another backbone than the old run's.
    """
    _require_same_backbone(given, origin)
    old = origin.record.flags
    head_flags = HEAD_FLAGS
    if not _keeps_head(given, origin):
        head_flags = HEAD_FLAGS & {*origin.record.given}
    names = {*BACKBONE_FLAGS, *head_flags, *PictureSpec.flags()}
    flags = {name: value for name, value in old.items() if name in names and value is not None}
    if not given.get("add_to"):
        return flags

    flags |= {name: old[name] for name in GOAL_FLAGS if old[name] is not None}
    flags["find_groups"] = old.get("find_groups", True)
    if "unlabelled" in given:  # A new pool calls for a new search.
        return flags
    pool_flags = _pool_flags(origin)
    if pool_flags and not given.get("data"):  # New labelled pictures come with their own.
        pool_flags |= {
            name: old[name] for name in ("detections", "min_confidence") if old.get(name)
        }
    flags |= pool_flags
    if not _trains_otherwise(given, origin):
        # What suited a few labels beside the names does not suit twice as many.
        flags |= {"start": "ridge"} if origin.record.named_classes else _winning_flags(origin)
    return flags


def stored_backbones(origin: StoredRun) -> tuple[BackboneSpec, ...]:
    """Describes a run's backbones from its model, since their checkpoints may be gone."""
    names = (origin.record.flags[flag] for flag in ("backbone", "second_backbone"))
    backbones = [backbone for backbone, _ in member_backbones(origin.model.get_layer("backbone"))]
    pairs = zip(backbones, names, strict=False)
    return tuple(_stored_spec(backbone, name, origin) for backbone, name in pairs)


def _require_same_backbone(given: Flags, origin: StoredRun) -> None:
    flag = "--add_to" if given.get("add_to") else "--init_from"
    if given.get("weights"):
        raise UserError(f"{flag} and --weights both name the starting weights. Give one.")
    old = origin.record.flags
    for name in BACKBONE_FLAGS:
        if given.get(name, old[name]) != old[name]:
            raise UserError(f"{flag} needs the old run's --{name}={old[name]}. Leave it out.")


def _trains_otherwise(given: Flags, origin: StoredRun) -> bool:
    """Returns whether the user names a recipe, or changes a flag that the old search went by."""
    names = (given.keys() & Recipe.flags().keys()) - FLAGS_BESIDE_THE_SEARCH
    return "recipe" in given or any(given[name] != origin.record.flags.get(name) for name in names)


def _keeps_head(given: Flags, origin: StoredRun) -> bool:
    """Returns whether the head stays as the old recipe has shaped it."""
    old = origin.record
    if given.get("head", old.flags["head"]) != old.flags["head"]:
        return False
    takes_its_weights = (
        given.get("head_epochs") or given.get("start") == "data" or given.get("recipe") == "none"
    )
    if takes_its_weights or old.named_classes or not given.get("add_to"):
        return True
    return not _trains_otherwise(given, origin)


def _pool_flags(origin: StoredRun) -> Flags:
    """Returns the flags of any unlabelled pictures that the old run has learnt from."""
    old = origin.record.flags
    if not (origin.record.unlabelled_used and old["unlabelled"]):
        return {}
    if not all(map(os.path.exists, named_paths(ImagesOptions(old["unlabelled"])))):
        log.warning(
            "The old run has learnt from --unlabelled=%s, which is gone. Give its new place.",
            old["unlabelled"],
        )
        return {}
    return {name: old[name] for name in PoolOptions.flags() if old[name]}


def _winning_flags(origin: StoredRun) -> Flags:
    """Returns the flags of the head that the old search chose, so that no search is needed."""
    record = origin.record
    if not record.search:
        return {}
    return {
        "names_weight": 0.0,  # The search lists it only where it is used.
        "fit_mirrored": record.flags["fit_mirrored"],
        "rare_views": record.flags["rare_views"],
        **record.search[0]["flags"],
        "feature_precision": record.precision,
    }


def _stored_spec(backbone: keras.Model, name: str | None, origin: StoredRun) -> BackboneSpec:
    """Describes one stored backbone, which the old run's flags call `name`."""
    outputs = tuple(backbone.output)
    if name in PRESETS and not origin.record.flags["weights"]:  # With its text encoder, if any.
        return dataclasses.replace(describe(name), outputs=outputs)
    trunk = backbone.get_layer("trunk")
    family = TRANSFORMER_FIELDS if "token" in outputs else {}
    spec = BackboneSpec(Weights(str(origin.folder)), {}, lambda *_: trunk, **family)
    depth = sum(isinstance(layer, TransformerBlock) for layer in trunk.layers)
    if not depth:
        return dataclasses.replace(spec, outputs=outputs, blocks=None, patch_size=1)
    _, patches_per_side, _, width = backbone.output["map"].shape
    patch_size = backbone.input.shape[1] // patches_per_side
    return dataclasses.replace(spec, outputs=outputs, blocks=(width, depth), patch_size=patch_size)
