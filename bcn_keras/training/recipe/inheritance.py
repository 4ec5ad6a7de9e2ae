"""What `--init_from` and `--add_to` take over from the old run, whatever the recipe."""

import dataclasses
import os

import keras

from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.common.options import Flags
from bcn_keras.images.framing import PictureSpec
from bcn_keras.layers.transformer_block import TransformerBlock
from bcn_keras.models.backbones import describe, members
from bcn_keras.models.backbones.presets import PRESETS
from bcn_keras.models.backbones.spec import TRANSFORMER, BackboneSpec
from bcn_keras.models.backbones.weights import Weights
from bcn_keras.models.heads import HEADS
from bcn_keras.readers.options import ImagesOptions
from bcn_keras.readers.unlabelled import named_in
from bcn_keras.runs.stored_run import StoredRun
from bcn_keras.training.recipe.options import PoolOptions
from bcn_keras.training.recipe.recipe import WISHES, Recipe

# They are part of the old backbone's graph.
FIXED = ("backbone", "second_backbone", "mirror", "image_size")
SHARES = {"token_share", "block_share"}  # Each search chooses them anew.
OF_HEADS = {"head", *(name for head in HEADS.values() for name in head.flags())} - SHARES
# With other values of these, the search would still choose as it did.
BESIDE_THE_SEARCH = {"target_precision", "group_thresholds", "seed", "feature_precision"}


def inherited_flags(given: Flags, origin: StoredRun) -> Flags:
    """Gives the old run's flags that hold wherever the user has `given` no other."""
    flag = "--add_to" if given.get("add_to") else "--init_from"
    if given.get("weights"):
        raise UserError(f"{flag} and --weights both name the starting weights. Give one.")
    old = origin.record.flags
    for name in FIXED:
        if given.get(name, old[name]) != old[name]:
            raise UserError(f"{flag} needs the old run's --{name}={old[name]}. Leave it out.")
    of_head = OF_HEADS if _keeps_the_head(given, origin) else OF_HEADS & {*origin.record.given}
    names = {*FIXED, *of_head, *PictureSpec.flags()}
    flags = {name: value for name, value in old.items() if name in names and value is not None}
    if given.get("add_to"):
        flags |= {name: old[name] for name in WISHES}
        flags["find_groups"] = old.get("find_groups", True)
        if "unlabelled" not in given:
            flags |= _pool(origin)
        if not _trains_otherwise(given, origin) and "unlabelled" not in given:
            # What suited a few labels beside the names does not suit twice as many.
            flags |= {"start": "ridge"} if origin.record.named_classes else _winner(origin)
    return flags


def _trains_otherwise(given: Flags, origin: StoredRun) -> bool:
    """Whether the user asks for a recipe, or for anything that the old search did not go by."""
    names = given.keys() & Recipe.flags().keys() - BESIDE_THE_SEARCH
    return "recipe" in given or any(given[x] != origin.record.flags.get(x) for x in names)


def _keeps_the_head(given: Flags, origin: StoredRun) -> bool:
    """Whether the head stays as the old recipe has shaped it."""
    old = origin.record
    if given.get("head", old.flags["head"]) != old.flags["head"]:
        return False
    takes_its_weights = (
        given.get("head_epochs") or given.get("start") == "data" or given.get("recipe") == "none"
    )
    if takes_its_weights or old.named_classes or not given.get("add_to"):
        return True
    return not _trains_otherwise(given, origin)


def _pool(origin: StoredRun) -> Flags:
    """Gives the flags of any unlabelled pictures that the old run has learnt from."""
    old = origin.record.flags
    if not (origin.record.unlabelled_used and old["unlabelled"]):
        return {}
    if not all(map(os.path.exists, named_in(ImagesOptions(old["unlabelled"])))):
        log.warning(
            "The old run has learnt from --unlabelled=%s, which is gone. Give its new place.",
            old["unlabelled"],
        )
        return {}
    return {name: old[name] for name in PoolOptions.flags() if old[name]}


def _winner(origin: StoredRun) -> Flags:
    """The head that the old search chose, so that none is needed. A new `--recipe` has one."""
    record = origin.record
    if not record.search:
        return {}
    unsaid = {"names_weight": 0.0, **{x: record.flags[x] for x in ("fit_mirrored", "rare_views")}}
    return unsaid | record.search[0]["flags"] | {"feature_precision": record.precision}


def stored_backbones(origin: StoredRun) -> tuple[BackboneSpec, ...]:
    """From the stored graphs, since the checkpoints that they began as may be gone."""
    names = (origin.record.flags[flag] for flag in ("backbone", "second_backbone"))
    graphs = members(origin.model.get_layer("backbone"))
    pairs = zip(graphs, names, strict=False)
    return tuple(_stored_spec(graph, name, origin) for (graph, _), name in pairs)


def _stored_spec(graph: keras.Model, name: str | None, origin: StoredRun) -> BackboneSpec:
    if name in PRESETS and not origin.record.flags["weights"]:  # With its text tower, if any.
        return dataclasses.replace(describe(name), outputs=(*graph.output,))
    trunk = graph.get_layer("trunk")
    is_transformer = "token" in graph.output
    spec = BackboneSpec(
        Weights(str(origin.folder)), {}, lambda *_: trunk, **TRANSFORMER if is_transformer else {}
    )
    depth = sum(isinstance(layer, TransformerBlock) for layer in trunk.layers)
    blocks = (graph.output["map"].shape[-1], depth) if depth else None
    patch = graph.input.shape[1] // graph.output["map"].shape[1] if depth else 1
    return dataclasses.replace(spec, outputs=(*graph.output,), blocks=blocks, patch_size=patch)
