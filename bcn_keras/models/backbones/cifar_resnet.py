"""ResNet-32 for pictures of 32 pixels (He et al. 2016), as the papers on CIFAR-LT build it."""

import keras
from keras import layers

from bcn_keras.models.backbones.spec import BackboneSpec, Config
from bcn_keras.models.backbones.timm import conv_norm, load_weights
from bcn_keras.models.backbones.weights import Weights
from bcn_keras.ops import Tensor

ARCHITECTURE = "cifar_resnet32"
WIDTHS = (16, 32, 64)
BLOCKS_PER_STAGE = 5


def describe(weights: Weights, config: Config) -> BackboneSpec:
    """Returns the spec of ResNet-32."""
    return BackboneSpec(weights, config, _build_trunk, sizes=(32,), starts_as_identity=False)


def _build_trunk(spec: BackboneSpec, side: int) -> keras.Model:
    pictures = keras.Input((side, side, 3))
    x = layers.ReLU()(conv_norm(pictures, "conv1", "bn1", WIDTHS[0], size=3))
    maps = []
    for stage, width in enumerate(WIDTHS, start=1):
        for block in range(BLOCKS_PER_STAGE):
            x = _basic_block(x, f"layer{stage}.{block}", width)
        maps.append(x)
    model = keras.Model(pictures, [maps[-1], maps[-2]], name="trunk")
    load_weights(model, spec.weights)
    return model


def _basic_block(x: Tensor, name: str, width: int) -> Tensor:
    """Applies one residual block. One that widens the map also halves its sides."""
    shortcut, stride = x, 1
    if x.shape[-1] != width:
        # The shortcut has no weights: it takes every second pixel, between channels of zeros.
        stride, new_channels = 2, (width - x.shape[-1]) // 2
        sampled = layers.AveragePooling2D(1, strides=stride)(x)
        shortcut = keras.ops.pad(sampled, [(0, 0), (0, 0), (0, 0), (new_channels, new_channels)])
    x = layers.ReLU()(conv_norm(x, f"{name}.conv1", f"{name}.bn1", width, size=3, stride=stride))
    x = conv_norm(x, f"{name}.conv2", f"{name}.bn2", width, size=3)
    return layers.ReLU()(layers.Add()([x, shortcut]))
