"""Backbones that KerasHub builds: from its own presets, or from timm's and transformers' files."""

import dataclasses
import inspect
import json
import math
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import keras
import numpy as np

from bcn_keras.common.errors import UserError, first_line
from bcn_keras.models.backbones.spec import TRANSFORMER_FIELDS, BackboneSpec, Config
from bcn_keras.models.backbones.weights import TENSORS_FILE, Weights
from bcn_keras.ops import Shape

VGG_DENSE_PREFIX = "pre_logits."
# The dense layers after the pooling, which timm stores as convolutions.
DENSE_PREFIXES = (VGG_DENSE_PREFIX, "conv_head.")


def is_preset(name: str) -> bool:
    """Returns whether `name` is one of KerasHub's backbone presets."""
    import keras_hub  # Here and below: it takes seconds, and a stored model does not need it.

    return name in keras_hub.models.Backbone.presets


def describe_known(weights: Weights, config: Config) -> BackboneSpec:
    """Returns the spec of a ResNet or a VGG, which are known to work as backbones."""

    def build(spec: BackboneSpec, side: int) -> keras.Model:
        model = load(spec, side)
        if not spec.weights.is_random and "architecture" in spec.config:
            require_same_architecture(model, spec.weights)
        return as_trunk(model)

    return BackboneSpec(weights, config, build)


def describe_other(weights: Weights, config: Config) -> BackboneSpec:
    """Returns the spec of any other family that KerasHub builds.

    It is first tried on random weights, and refused with a `UserError` if it cannot be stored.
    """
    spec = BackboneSpec(weights, config, lambda spec, side: as_trunk(load(spec, side)))
    trial = spec.with_random_weights()
    try:
        trunk = trial.build_trunk(trial, spec.sizes[0])
        _require_storable(trunk)
    except Exception as error:  # Each family fails in a way of its own.
        raise UserError(
            f"{weights.source} cannot be used as a backbone: KerasHub cannot build it as a "
            f"picture model that can be stored and opened again ({first_line(error)}). DINOv2, "
            "SigLIP 2, ResNet and EfficientNet can, and ViT and DeiT in transformers' format."
        ) from None
    shape = trunk.outputs[0].shape
    if len(shape) == 4:
        return spec
    length = shape[1]
    has_class_token = math.isqrt(length) ** 2 < length
    outputs = ("map", "mean", "token") if has_class_token else ("map", "mean")
    fields: Config = TRANSFORMER_FIELDS | {"outputs": outputs}
    return dataclasses.replace(spec, **fields)


def load(spec: BackboneSpec, side: int) -> keras.Model:
    """Returns KerasHub's model for pictures of `side` pixels, with the spec's weights."""
    weights = spec.weights
    config_file = None if weights.is_random else weights.find("config.json")
    if config_file:
        if weights.revision:  # KerasHub takes no revision, but it takes the download's folder.
            weights.find(TENSORS_FILE)
        is_local = weights.revision or Path(weights.source).expanduser().is_dir()
        preset = str(config_file.parent) if is_local else weights.source
        return _from_preset(preset, side, load_weights=True)

    # KerasHub loads only presets, so a config and a bare file are made into one.
    has_tensors = not (weights.is_random or weights.is_keras_file)
    with tempfile.TemporaryDirectory() as preset:
        Path(preset, "config.json").write_text(json.dumps(spec.config))
        if has_tensors:
            shutil.copyfile(weights.require(TENSORS_FILE), Path(preset, TENSORS_FILE))
        model = _from_preset(preset, side, load_weights=has_tensors)
    if weights.is_keras_file:
        model.load_weights(weights.source)
    return model


def _from_preset(preset: str, side: int, load_weights: bool) -> keras.Model:
    """Builds a KerasHub preset at an input size, whichever name its class has for that."""
    import keras_hub
    from keras_hub.src.utils.preset_utils import get_preset_loader

    arguments = inspect.signature(get_preset_loader(preset).check_backbone_class()).parameters
    shape = {"input_shape" if "input_shape" in arguments else "image_shape": (side, side, 3)}
    return keras_hub.models.Backbone.from_preset(preset, load_weights=load_weights, **shape)


def require_same_architecture(model: keras.Model, weights: Weights) -> None:
    """Refuses a deeper network's file, of which a loader would quietly take the first blocks."""
    if weights.is_keras_file:
        return
    with weights.tensors() as file:
        names = [name for name in list(file.keys()) if not name.startswith(DENSE_PREFIXES)]
        shapes = [file.get_slice(name).get_shape() for name in names]
    model_shapes = [weight.shape for weight in model.weights]
    if _count_convolution_weights(shapes) != _count_convolution_weights(model_shapes):
        raise ValueError("they belong to another architecture")


def _count_convolution_weights(shapes: list[Shape]) -> int:
    return sum(math.prod(shape) for shape in shapes if len(shape) == 4)


def vgg_dense_weights(spec: BackboneSpec) -> list[np.ndarray]:
    """Returns the kernels and biases of VGG's two dense layers, if timm's weights have them."""
    weights = spec.weights
    if weights.is_random or weights.is_keras_file or "architecture" not in spec.config:
        return []
    tensors = weights.read_tensors(VGG_DENSE_PREFIX)
    names = [f"fc{i}.{kind}" for i in (1, 2) for kind in ("weight", "bias")]
    return [tensors[name] for name in names if name in tensors]


def as_trunk(model: keras.Model) -> keras.Model:
    """Returns a plain graph of the same layers, less VGG's last pooling, with any earlier map.

    A CNN's earlier map is the last tensor at a larger size than the output's, or in a residual
    network the last such one that a shortcut reads. The libraries declare no such output alike for
    all families, and stored runs depend on this choice.
    """
    ends_in_pooling = isinstance(model.layers[-1], keras.layers.MaxPooling2D)
    last = model.layers[-1].input if ends_in_pooling else model.outputs[0]
    trunk = keras.Model(model.inputs[0], last, name="trunk")
    if len(last.shape) != 4:
        return trunk
    tensors = [x for layer in trunk.operations[1:] for x in keras.tree.flatten(layer.input)]
    uses = Counter(map(id, tensors))
    larger = [x for x in tensors if len(x.shape) == 4 and x.shape[1] > last.shape[1]]
    forks = [x for x in larger if uses[id(x)] > 1]
    if forks:
        earlier = forks[-1]
    elif larger:
        earlier = larger[-1]
    else:
        earlier = last
    return keras.Model(trunk.inputs[0], [last, earlier], name="trunk")


def _require_storable(trunk: keras.Model) -> None:
    """Raises unless it gives a map or tokens, and the same ones after being saved and loaded."""
    if len(trunk.outputs[0].shape) not in (3, 4):
        raise ValueError("it gives no map")
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "trunk.keras")
        trunk.save(file)
        loaded = keras.saving.load_model(file, safe_mode=True)
    picture = np.random.default_rng(0).normal(size=(1, *trunk.inputs[0].shape[1:]))
    before, after = (keras.tree.flatten(model(picture))[0] for model in (trunk, loaded))
    if not np.allclose(before, after, atol=1e-4):
        raise ValueError("its features change when it is saved")
