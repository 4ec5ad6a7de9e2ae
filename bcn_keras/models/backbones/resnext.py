"""ResNeXt, which KerasHub lacks, as timm publishes it."""

import keras
from keras import layers

from bcn_keras.models.backbones.spec import BackboneSpec, Config
from bcn_keras.models.backbones.timm import conv_norm, load_weights
from bcn_keras.models.backbones.weights import Weights
from bcn_keras.ops import Tensor

GROUPS = 32
# The blocks of each stage, and the width of a group.
ARCHITECTURES = {"resnext50_32x4d": ((3, 4, 6, 3), 4), "resnext101_32x8d": ((3, 4, 23, 3), 8)}


def describe(weights: Weights, config: Config) -> BackboneSpec:
    """Returns the spec of one of the `ARCHITECTURES`."""
    return BackboneSpec(weights, config, _build_trunk)


def _build_trunk(spec: BackboneSpec, side: int) -> keras.Model:
    blocks_per_stage, group_width = ARCHITECTURES[spec.config["architecture"]]
    pictures = keras.Input((side, side, 3))
    x = layers.ReLU()(conv_norm(pictures, "conv1", "bn1", 64, size=7, stride=2))
    x = layers.MaxPooling2D(3, strides=2)(layers.ZeroPadding2D(1)(x))
    maps = []
    for stage, num_blocks in enumerate(blocks_per_stage):
        inner_width = GROUPS * group_width * 2**stage
        width = 256 * 2**stage
        for block in range(num_blocks):
            stride = 2 if stage > 0 and block == 0 else 1
            x = _bottleneck(x, f"layer{stage + 1}.{block}", inner_width, width, stride)
        maps.append(x)
    model = keras.Model(pictures, [maps[-1], maps[-2]], name="trunk")
    load_weights(model, spec.weights)
    return model


def _bottleneck(x: Tensor, name: str, inner_width: int, width: int, stride: int) -> Tensor:
    """Applies one residual block, whose 3 × 3 convolution is grouped."""
    shortcut = x
    if x.shape[-1] != width:
        shortcut = conv_norm(
            x, f"{name}.downsample.0", f"{name}.downsample.1", width, stride=stride
        )
    x = layers.ReLU()(conv_norm(x, f"{name}.conv1", f"{name}.bn1", inner_width))
    x = layers.ReLU()(
        conv_norm(
            x, f"{name}.conv2", f"{name}.bn2", inner_width, size=3, stride=stride, groups=GROUPS
        )
    )
    x = conv_norm(x, f"{name}.conv3", f"{name}.bn3", width)
    return layers.ReLU()(layers.Add()([x, shortcut]))
