"""KerasCV's backbones, as plain graphs: a stored model opens without keras-cv."""

from pathlib import Path
from types import ModuleType
from typing import Any

import keras

from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.options import unknown_name
from bcn_keras.models.backbones import hub
from bcn_keras.models.backbones.spec import BackboneSpec, Rescaling
from bcn_keras.models.backbones.weights import Weights

PREFIX = "keras_cv:"
RESNET_BLOCKS = {
    18: [2, 2, 2, 2],
    34: [3, 4, 6, 3],
    50: [3, 4, 6, 3],
    101: [3, 4, 23, 3],
    152: [3, 8, 36, 3],
}
DENSENET_BLOCKS = {121: [6, 12, 24, 16], 169: [6, 12, 32, 32], 201: [6, 12, 48, 32]}


def _resnet_arguments(depth: int) -> dict[str, Any]:
    """Returns a ResNet's shape. It strides in its 1 × 1 convolution, unlike timm's weights."""
    return {
        "stackwise_filters": [64, 128, 256, 512],
        "stackwise_blocks": RESNET_BLOCKS[depth],
        "stackwise_strides": [1, 2, 2, 2],
        "block_type": "basic_block" if depth < 50 else "block",
    }


# Built directly, because KerasCV's presets contact Kaggle even for random weights.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    **{f"resnet{depth}": ("ResNetBackbone", _resnet_arguments(depth)) for depth in RESNET_BLOCKS},
    **{
        f"resnet{depth}_v2": ("ResNetV2Backbone", _resnet_arguments(depth))
        for depth in RESNET_BLOCKS
    },
    **{
        f"densenet{depth}": ("DenseNetBackbone", {"stackwise_num_repeats": blocks})
        for depth, blocks in DENSENET_BLOCKS.items()
    },
    "vgg16": ("VGG16Backbone", {"include_top": False}),
}


def describe(name: str, given: Weights | None, is_random: bool) -> BackboneSpec:
    """Returns the spec of `--backbone=keras_cv:NAME`.

    Args:
        name: One of `ARCHITECTURES`, a preset of KerasCV or a preset's folder.
        given: The user's `--weights`, if any.
        is_random: Whether the weights start at random.
    """
    class_of_preset = _preset_classes(_import_models())
    if name not in ARCHITECTURES and name not in class_of_preset and not Path(name).is_dir():
        known = [PREFIX + architecture for architecture in ARCHITECTURES]
        raise unknown_name("backbone", PREFIX + name, known, ", or a preset of KerasCV")
    if is_random:
        weights = Weights(name, is_random=True)
    else:
        weights = given or Weights(_pretrained_preset(name, class_of_preset))

    is_built_by_name = weights.is_random or weights.is_keras_file
    if name in ARCHITECTURES and (is_built_by_name or not given):
        rescales_itself = True
    else:  # A preset says so only once it is built.
        with weights.loading():
            preset = name if is_built_by_name else weights.source
            rescales_itself = _from_preset(
                preset, class_of_preset, load_weights=False
            ).include_rescaling
    rescaling = Rescaling(1.0 if rescales_itself else 1 / 255)
    return BackboneSpec(weights, {"name": name}, _build_trunk, rescaling=rescaling)


def _build_trunk(spec: BackboneSpec, side: int) -> keras.Model:
    models = _import_models()
    class_of_preset = _preset_classes(models)
    name = spec.config["name"]
    weights = spec.weights
    shape = (side, side, 3)
    if not (weights.is_random or weights.is_keras_file):
        model = _from_preset(weights.source, class_of_preset, load_weights=True, input_shape=shape)
    elif name in ARCHITECTURES:
        class_name, arguments = ARCHITECTURES[name]
        model = getattr(models, class_name)(include_rescaling=True, input_shape=shape, **arguments)
    else:
        model = _from_preset(name, class_of_preset, load_weights=False, input_shape=shape)
    if weights.is_keras_file:
        model.load_weights(weights.source)
    return hub.as_trunk(model)


def _import_models() -> ModuleType:
    try:
        import keras_cv
    except ImportError as error:
        raise UserError(
            f"KerasCV does not import ({first_line(error)}). It needs "
            "`pip install keras-cv==0.9.0 importlib_resources`."
        ) from None
    return keras_cv.models


def _preset_classes(models: ModuleType) -> dict[str, Any]:
    """Returns the class that loads each of KerasCV's presets, by the preset's name."""
    classes = [getattr(models, name) for name in dir(models) if name.endswith("Backbone")]
    families = [family for family in classes if models.Backbone in family.__bases__]
    return {preset: family for family in families for preset in family.presets}


def _pretrained_preset(name: str, class_of_preset: dict[str, Any]) -> str:
    """Returns the preset or folder with trained weights for `name`, or raises `UserError`."""
    for preset in (name, f"{name}_imagenet"):
        is_published = (
            preset in class_of_preset and preset in class_of_preset[preset].presets_with_weights
        )
        if is_published or Path(preset).is_dir():
            return preset
    raise UserError(
        f"KerasCV publishes no weights for {name}. Give your own with --weights=PATH (a "
        ".weights.h5 file or a preset folder), or train from random ones with --weights=none."
    )


def _from_preset(
    preset: str, class_of_preset: dict[str, Any], load_weights: bool, **overrides: Any
) -> keras.Model:
    """Builds a preset from its name, folder or `kaggle://` handle, with config `overrides`."""
    if preset in class_of_preset:
        return class_of_preset[preset].from_preset(preset, load_weights=load_weights, **overrides)
    # A folder or a handle does not say which class to ask, and this reads it from the config.
    from keras_cv.src.utils.preset_utils import load_from_preset

    return load_from_preset(preset, load_weights=load_weights, config_overrides=overrides)
