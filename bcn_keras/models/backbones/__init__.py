"""Backbones: plain Functional models from RGB pixels (0 to 255) to named features.

`map` is (h, w, c), and `mean` is its average over the locations. A transformer also gives its class
`token`. A CNN's `earlier_map` is that of its last stage but one, and DINOv2's lies a quarter of the
way up. The normalisation that the weights expect is inside.
"""

import math
from collections import Counter
from collections.abc import Callable

import keras

from bcn_keras.errors import UserError
from bcn_keras.models.backbones import hub, kerascv, resnext
from bcn_keras.models.backbones.trunk import Trunk
from bcn_keras.models.settings import ModelSettings
from bcn_keras.ops import Tensor
from bcn_keras.options import unknown_name

Loader = Callable[[ModelSettings, int], Trunk]

BACKBONES: dict[str, Loader] = {
    **dict.fromkeys(hub.ARCHITECTURES, hub.load),
    **dict.fromkeys(resnext.ARCHITECTURES, resnext.load),
}


def find_loader(name: str) -> Loader:
    if name in BACKBONES:
        return BACKBONES[name]
    if name.startswith(kerascv.PREFIX):
        return kerascv.load
    if hub.is_preset(name):
        return hub.load
    raise unknown_name("backbone", name, BACKBONES, ", keras_cv:NAME, a KerasHub handle or folder")


def build_backbone(settings: ModelSettings, image_size: int) -> keras.Model:
    trunk = find_loader(settings.backbone)(settings, image_size)
    pixels = keras.Input((image_size, image_size, 3), name="pixels")
    normalized = keras.layers.Rescaling(trunk.scale, trunk.offset, name="normalize")(pixels)
    model = _with_earlier_stage(trunk.model)
    features = _both_ways(model, normalized) if settings.mirror else _named(model(normalized))
    if 0 in features["map"].shape:
        raise UserError(f"--image_size={image_size} is too small for {settings.backbone}.")
    features["mean"] = keras.layers.GlobalAveragePooling2D(name="mean")(features["map"])
    return keras.Model(pixels, features, name="backbone")


def _both_ways(trunk: keras.Model, pictures: Tensor) -> dict[str, Tensor]:
    """The maps of a picture and of its mirror image side by side, and the mean of their tokens."""
    views = keras.ops.concatenate([pictures, keras.ops.flip(pictures, axis=2)], axis=0)
    features = _named(trunk(views))
    for name, both in features.items():
        join = keras.layers.Average() if name == "token" else keras.layers.Concatenate(axis=2)
        features[name] = join(list(keras.ops.split(both, 2, axis=0)))
    return features


def _with_earlier_stage(trunk: keras.Model) -> keras.Model:
    """Adds a CNN's last larger map as an output. In a residual network it is the last to fork."""
    last = trunk.outputs[0]
    if len(last.shape) != 4:
        return trunk
    tensors = [x for layer in trunk.operations[1:] for x in keras.tree.flatten(layer.input)]
    uses = Counter(map(id, tensors))
    larger = [x for x in tensors if len(x.shape) == 4 and x.shape[1] > last.shape[1]] or [last]
    forks = [x for x in larger if uses[id(x)] > 1]
    return keras.Model(trunk.inputs[0], [last, (forks or larger)[-1]], name="trunk")


def _named(outputs: Tensor | list[Tensor]) -> dict[str, Tensor]:
    features = dict(zip(("map", "earlier_map"), keras.tree.flatten(outputs), strict=False))
    if len((last := features["map"]).shape) == 4:
        return features
    # A transformer's class token and registers come before its patches.
    _, length, width = last.shape
    side = math.isqrt(length)
    for name, tokens in features.items():
        patches = keras.layers.Cropping1D((length - side**2, 0))(tokens)
        features[name] = keras.layers.Reshape((side, side, width))(patches)
    if length > side**2:
        features["token"] = keras.layers.Flatten()(keras.layers.Cropping1D((0, length - 1))(last))
    return features
