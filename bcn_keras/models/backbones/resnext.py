"""ResNeXt, which KerasHub lacks, as timm publishes it."""

import keras
from keras import layers

from bcn_keras.models.backbones.spec import BackboneSpec, Config
from bcn_keras.models.backbones.timm import conv_norm, filled
from bcn_keras.models.backbones.weights import Weights
from bcn_keras.ops import Tensor

GROUPS = 32
# The blocks of each stage, and the width of a group.
ARCHITECTURES = {"resnext50_32x4d": ((3, 4, 6, 3), 4), "resnext101_32x8d": ((3, 4, 23, 3), 8)}


def describe(weights: Weights, config: Config) -> BackboneSpec:
    return BackboneSpec(weights, config, _load)


def _load(spec: BackboneSpec, side: int) -> keras.Model:
    return filled(_build(*ARCHITECTURES[spec.config["architecture"]], side), spec.weights)


def _build(blocks: tuple[int, ...], group_width: int, side: int) -> keras.Model:
    pictures, maps = keras.Input((side, side, 3)), []
    x = layers.ReLU()(conv_norm(pictures, "conv1", "bn1", 64, size=7, stride=2))
    x = layers.MaxPooling2D(3, strides=2)(layers.ZeroPadding2D(1)(x))
    for stage, count in enumerate(blocks):
        inner, outer = GROUPS * group_width * 2**stage, 256 * 2**stage
        for block in range(count):
            stride = 2 if stage > 0 and block == 0 else 1
            x = _bottleneck(x, f"layer{stage + 1}.{block}", inner, outer, stride)
        maps.append(x)
    return keras.Model(pictures, [maps[-1], maps[-2]], name="trunk")


def _bottleneck(x: Tensor, name: str, inner: int, outer: int, stride: int) -> Tensor:
    shortcut = x
    if x.shape[-1] != outer:
        shortcut = conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", outer, 1, stride)
    x = layers.ReLU()(conv_norm(x, f"{name}.conv1", f"{name}.bn1", inner))
    x = layers.ReLU()(conv_norm(x, f"{name}.conv2", f"{name}.bn2", inner, 3, stride, GROUPS))
    x = conv_norm(x, f"{name}.conv3", f"{name}.bn3", outer)
    return layers.ReLU()(layers.Add()([x, shortcut]))
