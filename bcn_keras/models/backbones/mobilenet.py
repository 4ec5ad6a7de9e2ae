"""MobileNetV3-large (Howard et al. 2019) up to its last map, as timm publishes it."""

import math
from typing import NamedTuple

import keras
from keras import layers

from bcn_keras.models.backbones.spec import BackboneSpec, Config
from bcn_keras.models.backbones.timm import conv_norm, load_weights
from bcn_keras.models.backbones.weights import Weights
from bcn_keras.ops import Tensor

ARCHITECTURE = "mobilenetv3_large_100"


class _BlockGroup(NamedTuple):
    """A run of inverted residual blocks with one output width."""

    inner_widths: tuple[int, ...]  # The expanded channels of each block.
    width: int
    kernel_size: int
    stride: int  # The first block's. The others keep the map's size.
    activation: str = "relu"
    excites: bool = False  # Whether its blocks squeeze and excite.


BLOCK_GROUPS = (
    _BlockGroup((16,), width=16, kernel_size=3, stride=1),
    _BlockGroup((64, 72), width=24, kernel_size=3, stride=2),
    _BlockGroup((72, 120, 120), width=40, kernel_size=5, stride=2, excites=True),
    _BlockGroup((240, 200, 184, 184), width=80, kernel_size=3, stride=2, activation="hard_silu"),
    _BlockGroup(
        (480, 672), width=112, kernel_size=3, stride=1, activation="hard_silu", excites=True
    ),
    _BlockGroup(
        (672, 960, 960), width=160, kernel_size=5, stride=2, activation="hard_silu", excites=True
    ),
)


def describe(weights: Weights, config: Config) -> BackboneSpec:
    """Returns the spec of MobileNetV3-large."""
    return BackboneSpec(weights, config, _build_trunk)


def _build_trunk(spec: BackboneSpec, side: int) -> keras.Model:
    pictures = keras.Input((side, side, 3))
    x = layers.Activation("hard_silu")(
        conv_norm(pictures, "conv_stem", "bn1", 16, size=3, stride=2)
    )
    maps = []
    for stage, group in enumerate(BLOCK_GROUPS):
        for block, inner_width in enumerate(group.inner_widths):
            stride = group.stride if block == 0 else 1
            x = _inverted_residual(x, f"blocks.{stage}.{block}", group, inner_width, stride)
        maps.append(x)
    x = layers.Activation("hard_silu")(conv_norm(x, "blocks.6.0.conv", "blocks.6.0.bn1", 960))
    model = keras.Model(pictures, [x, maps[-2]], name="trunk")
    load_weights(model, spec.weights)
    return model


def _inverted_residual(
    source: Tensor, name: str, group: _BlockGroup, inner_width: int, stride: int
) -> Tensor:
    """Applies one block: an expansion if it widens, a depthwise convolution and a projection."""
    norms = (f"{name}.bn{number}" for number in (1, 2, 3))
    x = source
    expands = inner_width > source.shape[-1]
    if expands:
        activation = layers.Activation(group.activation)
        x = activation(conv_norm(x, f"{name}.conv_pw", next(norms), inner_width))
    x = conv_norm(
        x,
        f"{name}.conv_dw",
        next(norms),
        inner_width,
        group.kernel_size,
        stride,
        groups=inner_width,
    )
    x = layers.Activation(group.activation)(x)
    if group.excites:
        x = layers.Multiply()([x, _excitation_gate(x, f"{name}.se")])
    projection = f"{name}.conv_pwl" if expands else f"{name}.conv_pw"
    x = conv_norm(x, projection, next(norms), group.width)
    return layers.Add()([x, source]) if x.shape == source.shape else x


def _excitation_gate(x: Tensor, name: str) -> Tensor:
    """Returns the squeeze-and-excitation gain of each of a map's channels."""
    width = x.shape[-1]
    squeezed = 8 * math.ceil(width / 32)  # A quarter, rounded up to a multiple of eight.
    x = layers.GlobalAveragePooling2D(keepdims=True)(x)
    x = layers.Conv2D(squeezed, 1, activation="relu", name=f"{name}.conv_reduce")(x)
    x = layers.Conv2D(width, 1, name=f"{name}.conv_expand")(x)
    return layers.Activation("hard_sigmoid")(x)
