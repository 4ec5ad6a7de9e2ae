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
from bcn_keras.models.backbones.presets import PRESETS
from bcn_keras.models.backbones.spec import BackboneSpec, Config
from bcn_keras.models.backbones.weights import Weights
from bcn_keras.ops import Tensor

RANDOM_WEIGHTS = "none"
SECOND, SECOND_TOKEN = "second", "second_token"
OF_SECOND = {SECOND_TOKEN: "token", "second_blocks": "blocks"}  # What a join takes of it.
# By a pattern of the kind that a config names. KerasHub is asked for any other.
FAMILIES: dict[str, Callable[[Weights, Config], BackboneSpec]] = {
    "dinov2(_with_registers)?|DINOV2Backbone": dinov2.describe,
    "siglip(_vision_model)?": siglip.describe,
    "vit|deit": vit.describe,
    "|".join(resnext.ARCHITECTURES): resnext.describe,
    mobilenet.ARCHITECTURE: mobilenet.describe,
    r"(resnet|vgg)\d+|(ResNet|VGG)Backbone": hub.describe_known,
}


def describe(backbone: str, weights: str | None = None) -> BackboneSpec:
    """The spec of `--backbone` with `--weights`. It reads a config at most, and no weights."""
    is_random = (weights or "").lower() == RANDOM_WEIGHTS
    given = None if is_random or not weights else Weights(weights)
    if backbone.startswith(kerascv.PREFIX):
        return kerascv.describe(backbone.removeprefix(kerascv.PREFIX), given, is_random)
    preset = PRESETS.get(backbone)
    if not (preset or is_checkpoint(backbone)):
        raise unknown_name("backbone", backbone, PRESETS, ", keras_cv:NAME, a handle or a folder")

    own = preset.weights if preset else Weights(backbone)
    source = dataclasses.replace(given or own, is_random=is_random)
    with source.loading():
        config = given.read_json("config.json") if given else {}
        if preset and config:
            _require_fit(config, preset.config, backbone, source)
        if preset and not config:
            return dataclasses.replace(
                _of_family(source, preset.config), rescaling=preset.rescaling
            )
        if config:
            return _of_family(source, config)
        spec = _of_family(own, own.read_json("config.json"))
        # A bare file of weights says nothing of its preprocessing, and `backbone` does.
        rescaling = spec.read_rescaling() if given else spec.rescaling
        return dataclasses.replace(spec, weights=source, rescaling=rescaling)


def is_checkpoint(name: str) -> bool:
    """Whether it names a folder, a handle or a KerasHub preset: something with a config."""
    return "://" in name or Path(name).expanduser().is_dir() or hub.is_preset(name)


def _kind(config: Config) -> str:
    return config.get("model_type") or config.get("architecture") or config.get("class_name", "")


def _of_family(weights: Weights, config: Config) -> BackboneSpec:
    if not (kind := _kind(config)):
        raise ValueError("no config.json names its architecture")
    known = (family for pattern, family in FAMILIES.items() if re.fullmatch(pattern, kind))
    return next(known, hub.describe_other)(weights, config)


def _require_fit(config: Config, expected: Config, backbone: str, weights: Weights) -> None:
    for key in ("architecture", "hidden_size"):
        if config.get(key, expected.get(key)) != expected.get(key):
            raise UserError(
                f"--weights={weights.source} does not fit --backbone={backbone}: its {key} is "
                f"{config[key]}. Give --backbone={weights.source} instead."
            )


def require_size(spec: BackboneSpec, side: int) -> None:
    if side % (patch := spec.patch_size):
        raise UserError(
            f"--image_size={side} does not divide into the backbone's patches of {patch} pixels. "
            f"Use {side // patch * patch} or {(side // patch + 1) * patch}."
        )


def build_backbone(spec: BackboneSpec, image_size: int, mirror: bool = False) -> keras.Model:
    require_size(spec, image_size)
    with spec.weights.loading():
        trunk = _trunk(spec, image_size)
        rescaling = spec.read_rescaling()
    names = ["map", "earlier_map", "token"][: len(trunk.outputs)]
    if spec.blocks:
        outputs = [*trunk.outputs, transformer.mean_tokens(trunk)]
        trunk, names = keras.Model(trunk.input, outputs, name="trunk"), [*names, "blocks"]
    pixels = keras.Input((image_size, image_size, 3), name="pixels")
    normalized = keras.layers.Rescaling(*rescaling, name="normalize")(pixels)
    features = _both_ways(trunk, normalized, names) if mirror else _named(trunk(normalized), names)
    if 0 in features["map"].shape:
        raise UserError(f"--image_size={image_size} is too small for this backbone.")
    features["mean"] = keras.layers.GlobalAveragePooling2D(name="mean")(features["map"])
    return keras.Model(pixels, features, name="backbone")


def _trunk(spec: BackboneSpec, image_size: int) -> keras.Model:
    if not saved.holds_trunk(spec.weights):
        return spec.build_trunk(spec, image_size)
    empty = dataclasses.replace(spec, weights=dataclasses.replace(spec.weights, is_random=True))
    saved.fill_trunk(trunk := spec.build_trunk(empty, image_size), spec.weights)
    return trunk


def _both_ways(trunk: keras.Model, pictures: Tensor, names: list[str]) -> dict[str, Tensor]:
    """The maps of a picture and of its mirror image side by side, and the mean of their vectors."""
    views = keras.ops.concatenate([pictures, keras.ops.flip(pictures, axis=2)], axis=0)
    features = _named(trunk(views), names)
    for name, both in features.items():
        join = keras.layers.Average() if len(both.shape) == 2 else keras.layers.Concatenate(axis=2)
        features[name] = join(list(keras.ops.split(both, 2, axis=0)))
    return features


def _named(outputs: Tensor | list[Tensor], names: list[str]) -> dict[str, Tensor]:
    features = dict(zip(names, keras.tree.flatten(outputs), strict=True))
    if len((last := features["map"]).shape) == 4:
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
    """Two backbones as one: all the features of the first, and the vectors of the second."""
    features = keras.Model(second.input, second.output, name=SECOND)(first.input)
    taken = {
        name: keras.layers.Identity(name=name)(features[own])
        for name, own in OF_SECOND.items()
        if own in features
    }
    return keras.Model(first.input, first.output | taken, name="backbone")


def members(backbone: keras.Model) -> list[tuple[keras.Model, dict[str, str]]]:
    """Each backbone on its own, and its own name for each feature that it gives to the whole."""
    names = {name: name for name in backbone.output if name not in OF_SECOND}
    if SECOND_TOKEN not in backbone.output:
        return [(backbone, names)]
    first = keras.Model(backbone.input, {name: backbone.output[name] for name in names})
    taken = {name: own for name, own in OF_SECOND.items() if name in backbone.output}
    return [(first, names), (backbone.get_layer(SECOND), taken)]
