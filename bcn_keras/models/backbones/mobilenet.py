"""MobileNetV3-large (Howard et al. 2019) up to its last map, as timm publishes it."""

import math

import keras
from keras import layers

from bcn_keras.models.backbones.spec import BackboneSpec, Config
from bcn_keras.models.backbones.timm import conv_norm, filled
from bcn_keras.models.backbones.weights import Weights
from bcn_keras.ops import Tensor

ARCHITECTURE = "mobilenetv3_large_100"
# Each stage's first stride, kernel size, output channels, blocks' inner channels, activation, and
# whether its blocks squeeze and excite.
STAGES = (
    (1, 3, 16, (16,), "relu", False),
    (2, 3, 24, (64, 72), "relu", False),
    (2, 5, 40, (72, 120, 120), "relu", True),
    (2, 3, 80, (240, 200, 184, 184), "hard_silu", False),
    (1, 3, 112, (480, 672), "hard_silu", True),
    (2, 5, 160, (672, 960, 960), "hard_silu", True),
)


def describe(weights: Weights, config: Config) -> BackboneSpec:
    return BackboneSpec(weights, config, lambda spec, side: filled(_build(side), spec.weights))


def _build(side: int) -> keras.Model:
    pictures, maps = keras.Input((side, side, 3)), []
    x = layers.Activation("hard_silu")(conv_norm(pictures, "conv_stem", "bn1", 16, 3, 2))
    for stage, (stride, size, outer, inners, activation, excites) in enumerate(STAGES):
        for block, inner in enumerate(inners):
            shape = inner, outer, size, stride if block == 0 else 1
            x = _inverted_residual(x, f"blocks.{stage}.{block}", *shape, activation, excites)
        maps.append(x)
    x = layers.Activation("hard_silu")(conv_norm(x, "blocks.6.0.conv", "blocks.6.0.bn1", 960))
    return keras.Model(pictures, [x, maps[-2]], name="trunk")


def _inverted_residual(
    source: Tensor,
    name: str,
    inner: int,
    outer: int,
    size: int,
    stride: int,
    activation: str,
    excites: bool,
) -> Tensor:
    x, norms = source, (f"{name}.bn{number}" for number in (1, 2, 3))
    if expands := inner > x.shape[-1]:
        x = layers.Activation(activation)(conv_norm(x, f"{name}.conv_pw", next(norms), inner))
    x = conv_norm(x, f"{name}.conv_dw", next(norms), inner, size, stride, groups=inner)
    x = layers.Activation(activation)(x)
    if excites:
        x = layers.Multiply()([x, _gate(x, f"{name}.se")])
    x = conv_norm(x, f"{name}.conv_pwl" if expands else f"{name}.conv_pw", next(norms), outer)
    return layers.Add()([x, source]) if x.shape == source.shape else x


def _gate(x: Tensor, name: str) -> Tensor:
    width = x.shape[-1]
    squeezed = 8 * math.ceil(width / 32)  # A quarter, in eights.
    x = layers.GlobalAveragePooling2D(keepdims=True)(x)
    x = layers.Conv2D(squeezed, 1, activation="relu", name=f"{name}.conv_reduce")(x)
    x = layers.Conv2D(width, 1, name=f"{name}.conv_expand")(x)
    return layers.Activation("hard_sigmoid")(x)
