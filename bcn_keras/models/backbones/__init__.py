"""Backbones: plain Functional models from RGB pixels (0 to 255) to named features.

`map` is (h, w, c), and `mean` is its average over the locations. A transformer also gives its
`token`, and as `blocks` its mean token after each quarter of its blocks. A CNN's `earlier_map` is
that of its last stage but one, and a transformer's lies a quarter of the way up. The normalisation
that the weights expect is inside.
"""

import dataclasses
import math
import re
from collections.abc import Callable
from pathlib import Path

import keras

from bcn_keras.common.errors import UserError
from bcn_keras.common.options import unknown_name
from bcn_keras.models.backbones import (
    cifar_resnet,
    dinov2,
    hub,
    kerascv,
    mobilenet,
    resnext,
    saved,
    siglip,
    transformer,
    vit,
)
from bcn_keras.models.backbones.presets import PRESETS, preset_downloaded_to
from bcn_keras.models.backbones.spec import BackboneSpec, Config
from bcn_keras.models.backbones.weights import Weights
from bcn_keras.ops import Tensor

RANDOM_WEIGHTS = "none"
SECOND_BACKBONE = "second"  # The name of the second backbone's model within a joined one.
SECOND_TOKEN = "second_token"
# The features that `join` takes from the second backbone, each with its name in that backbone.
FEATURES_OF_SECOND = {SECOND_TOKEN: "token", "second_blocks": "blocks"}
# Each family's `describe`, by a pattern of its architecture's name. KerasHub is asked for others.
FAMILIES: dict[str, Callable[[Weights, Config], BackboneSpec]] = {
    "dinov2(_with_registers)?|DINOV2Backbone": dinov2.describe,
    "siglip(_vision_model)?": siglip.describe,
    "vit|deit": vit.describe,
    "|".join(resnext.ARCHITECTURES): resnext.describe,
    cifar_resnet.ARCHITECTURE: cifar_resnet.describe,
    mobilenet.ARCHITECTURE: mobilenet.describe,
    r"(resnet|vgg)\d+|(ResNet|VGG)Backbone": hub.describe_known,
}


def describe(backbone: str, weights: str | None = None) -> BackboneSpec:
    """Returns the spec of `--backbone` with `--weights`. It reads configs, and no weights."""
    downloaded = None if backbone in PRESETS else preset_downloaded_to(Path(backbone).expanduser())
    if downloaded:
        return describe(downloaded, weights or backbone)
    weights = weights or default_weights(backbone)
    is_random = (weights or "").lower() == RANDOM_WEIGHTS
    given = Weights(weights) if weights and not is_random else None
    if backbone.startswith(kerascv.PREFIX):
        return kerascv.describe(backbone.removeprefix(kerascv.PREFIX), given, is_random)
    preset = PRESETS.get(backbone)
    if not (preset or is_checkpoint(backbone)):
        raise unknown_name("backbone", backbone, PRESETS, ", keras_cv:NAME, a handle or a folder")

    default = preset.weights if preset else Weights(backbone)
    source = dataclasses.replace(given or default, is_random=is_random)
    with source.loading():
        given_config = given.read_json("config.json") if given else {}
        if given_config:
            if preset:
                _require_matching_config(given_config, preset.config, backbone, source)
            return _describe_by_family(source, given_config)
        if preset:
            spec = _describe_by_family(source, preset.config)
            return dataclasses.replace(
                spec, rescaling=preset.rescaling, resampling=preset.resampling
            )
        spec = _describe_by_family(default, default.read_json("config.json"))
        # A bare file of weights says nothing of its preprocessing, and `backbone` does.
        if given:
            rescaling, resampling = spec.read_rescaling(), spec.read_resampling()
            spec = dataclasses.replace(spec, rescaling=rescaling, resampling=resampling)
        return dataclasses.replace(spec, weights=source)


def default_weights(backbone: str) -> str | None:
    """Returns `RANDOM_WEIGHTS` for a built-in backbone that has no trained ones, or else `None`."""
    return RANDOM_WEIGHTS if backbone in PRESETS and not PRESETS[backbone].repository else None


def is_checkpoint(name: str) -> bool:
    """Returns whether `name` is a folder, a handle or a KerasHub preset, which have a config."""
    return "://" in name or Path(name).expanduser().is_dir() or hub.is_preset(name)


def _architecture_name(config: Config) -> str:
    """Returns the architecture as transformers, timm or KerasHub name it in a config."""
    return config.get("model_type") or config.get("architecture") or config.get("class_name", "")


def _describe_by_family(weights: Weights, config: Config) -> BackboneSpec:
    architecture = _architecture_name(config)
    if not architecture:
        raise ValueError("no config.json names its architecture")
    for pattern, describe_family in FAMILIES.items():
        if re.fullmatch(pattern, architecture):
            return describe_family(weights, config)
    return hub.describe_other(weights, config)


def _require_matching_config(
    config: Config, expected: Config, backbone: str, weights: Weights
) -> None:
    for key in ("architecture", "hidden_size"):
        if config.get(key, expected.get(key)) != expected.get(key):
            raise UserError(
                f"--weights={weights.source} does not fit --backbone={backbone}: its {key} is "
                f"{config[key]}. Give --backbone={weights.source} instead."
            )


def require_size(spec: BackboneSpec, side: int) -> None:
    """Raises `UserError` unless an input of `side` pixels divides into the backbone's patches."""
    patch = spec.patch_size
    if side % patch:
        raise UserError(
            f"--image_size={side} does not divide into the backbone's patches of {patch} pixels. "
            f"Use {side // patch * patch} or {(side // patch + 1) * patch}."
        )


def build_backbone(spec: BackboneSpec, image_size: int, mirror: bool = False) -> keras.Model:
    """Builds a backbone, and loads its weights.

    Args:
        spec: The result of `describe`.
        image_size: The side of its square input, in pixels.
        mirror: Whether it also sees each picture's mirror image, and joins the two's features.
    """
    require_size(spec, image_size)
    with spec.weights.loading():
        trunk = _load_trunk(spec, image_size)
        rescaling = spec.read_rescaling()
    names = ["map", "earlier_map", "token"][: len(trunk.outputs)]
    if spec.blocks:
        outputs = [*trunk.outputs, transformer.mean_tokens(trunk)]
        trunk = keras.Model(trunk.input, outputs, name="trunk")
        names.append("blocks")
    pixels = keras.Input((image_size, image_size, 3), name="pixels")
    normalized = keras.layers.Rescaling(*rescaling, name="normalize")(pixels)
    if mirror:
        features = _mirrored_features(trunk, normalized, names)
    else:
        features = _name_features(trunk(normalized), names)
    if 0 in features["map"].shape:
        raise UserError(f"--image_size={image_size} is too small for this backbone.")
    features["mean"] = keras.layers.GlobalAveragePooling2D(name="mean")(features["map"])
    return keras.Model(pixels, features, name="backbone")


def _load_trunk(spec: BackboneSpec, image_size: int) -> keras.Model:
    """Builds the trunk with its weights, from a checkpoint or from a backbone that was saved."""
    if not saved.holds_trunk(spec.weights):
        return spec.build_trunk(spec, image_size)
    trunk = spec.build_trunk(spec.with_random_weights(), image_size)
    saved.fill_trunk(trunk, spec.weights)
    return trunk


def _mirrored_features(trunk: keras.Model, pictures: Tensor, names: list[str]) -> dict[str, Tensor]:
    """Returns the maps of a picture and its mirror image side by side, and their mean vectors."""
    views = keras.ops.concatenate([pictures, keras.ops.flip(pictures, axis=2)], axis=0)
    features = _name_features(trunk(views), names)
    for name, both in features.items():
        merge = keras.layers.Average() if len(both.shape) == 2 else keras.layers.Concatenate(axis=2)
        features[name] = merge(list(keras.ops.split(both, 2, axis=0)))
    return features


def _name_features(outputs: Tensor | list[Tensor], names: list[str]) -> dict[str, Tensor]:
    """Returns a trunk's outputs by name, with a transformer's patches laid out as maps."""
    features = dict(zip(names, keras.tree.flatten(outputs), strict=True))
    last = features["map"]
    if len(last.shape) == 4:
        return features
    # A transformer's class token and registers come before its patches.
    _, length, width = last.shape
    side = math.isqrt(length)
    for name in [name for name in features if name.endswith("map")]:
        patches = keras.layers.Cropping1D((length - side**2, 0))(features[name])
        features[name] = keras.layers.Reshape((side, side, width))(patches)
    if length > side**2:
        features["token"] = keras.layers.Flatten()(keras.layers.Cropping1D((0, length - 1))(last))
    return features


def join(first: keras.Model, second: keras.Model) -> keras.Model:
    """Joins two backbones into one, with all the first's features and the second's vectors."""
    features = keras.Model(second.input, second.output, name=SECOND_BACKBONE)(first.input)
    taken = {
        name: keras.layers.Identity(name=name)(features[inner_name])
        for name, inner_name in FEATURES_OF_SECOND.items()
        if inner_name in features
    }
    return keras.Model(first.input, first.output | taken, name="backbone")


def member_backbones(backbone: keras.Model) -> list[tuple[keras.Model, dict[str, str]]]:
    """Splits a backbone into the one or two that it is made of.

    Returns:
        A pair for each member: its model, and a dict from the name of each feature that it gives
        to the whole to that feature's name in the member.
    """
    first_names = {name: name for name in backbone.output if name not in FEATURES_OF_SECOND}
    if SECOND_TOKEN not in backbone.output:
        return [(backbone, first_names)]
    first = keras.Model(backbone.input, {name: backbone.output[name] for name in first_names})
    second_names = {
        name: inner_name
        for name, inner_name in FEATURES_OF_SECOND.items()
        if name in backbone.output
    }
    return [(first, first_names), (backbone.get_layer(SECOND_BACKBONE), second_names)]
