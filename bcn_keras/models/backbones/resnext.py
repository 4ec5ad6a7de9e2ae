"""ResNeXt, which KerasHub lacks. Its layers carry timm's names, so timm's weights load by name."""

import keras
from keras import layers

from bcn_keras.models.backbones.hub import require_whole
from bcn_keras.models.backbones.spec import BackboneSpec, Config
from bcn_keras.models.backbones.weights import Weights
from bcn_keras.ops import Tensor

GROUPS = 32
TIMM_NAMES = {
    "kernel": "weight",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
# The blocks of each stage, and the width of a group.
ARCHITECTURES = {"resnext50_32x4d": ((3, 4, 6, 3), 4), "resnext101_32x8d": ((3, 4, 23, 3), 8)}


def describe(weights: Weights, config: Config) -> BackboneSpec:
    return BackboneSpec(weights, config, _load)


def _load(spec: BackboneSpec, side: int) -> keras.Model:
    model = _build(*ARCHITECTURES[spec.config["architecture"]], side)
    if spec.weights.is_keras_file:
        model.load_weights(spec.weights.source)
    elif not spec.weights.is_random:
        require_whole(model, spec.weights)
        tensors = spec.weights.read_tensors()
        for layer in model.layers:
            for weight in layer.weights:
                weight.assign(tensors[f"{layer.name}.{TIMM_NAMES[weight.name]}"])
    return model


def _build(blocks: tuple[int, ...], group_width: int, side: int) -> keras.Model:
    pictures, maps = keras.Input((side, side, 3)), []
    x = layers.ReLU()(_conv_norm(pictures, "conv1", "bn1", 64, size=7, stride=2))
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
        shortcut = _conv_norm(x, f"{name}.downsample.0", f"{name}.downsample.1", outer, 1, stride)
    x = layers.ReLU()(_conv_norm(x, f"{name}.conv1", f"{name}.bn1", inner))
    x = layers.ReLU()(_conv_norm(x, f"{name}.conv2", f"{name}.bn2", inner, 3, stride, GROUPS))
    x = _conv_norm(x, f"{name}.conv3", f"{name}.bn3", outer)
    return layers.ReLU()(layers.Add()([x, shortcut]))


def _conv_norm(
    x: Tensor, conv: str, norm: str, filters: int, size: int = 1, stride: int = 1, groups: int = 1
) -> Tensor:
    if size > 1:  # Under a stride, "same" would pad one side only, unlike PyTorch.
        x = layers.ZeroPadding2D(size // 2)(x)
    options = {"groups": groups, "use_bias": False, "kernel_initializer": "he_normal"}
    x = layers.Conv2D(filters, size, stride, name=conv, **options)(x)
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=norm)(x)
