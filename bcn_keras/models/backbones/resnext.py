"""ResNeXt, which KerasHub lacks. Its layers carry timm's names, so timm's weights load by name."""

from typing import NamedTuple

import keras
from keras import layers

from bcn_keras.models.backbones import weight_files
from bcn_keras.models.backbones.trunk import Trunk, loading_weights
from bcn_keras.models.settings import ModelSettings
from bcn_keras.ops import Tensor

GROUPS = 32
TIMM_NAMES = {
    "kernel": "weight",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


class Architecture(NamedTuple):
    handle: str
    blocks: tuple[int, ...]
    group_width: int


ARCHITECTURES = {
    "resnext50": Architecture("hf://timm/resnext50_32x4d.tv_in1k", (3, 4, 6, 3), 4),
    "resnext101": Architecture("hf://timm/resnext101_32x8d.tv_in1k", (3, 4, 23, 3), 8),
}


def load(settings: ModelSettings, image_size: int) -> Trunk:
    architecture = ARCHITECTURES[settings.backbone]
    model = _build(architecture, image_size)
    if not settings.is_pretrained:
        return Trunk.standardizing(model)
    source = settings.weights or architecture.handle
    with loading_weights(settings.backbone, source):
        if source.endswith((".h5", ".keras")):
            model.load_weights(source)
        elif tensors := weight_files.read_tensors(source):
            weight_files.check_depth(model, source)
            for layer in model.layers:
                for weight in layer.weights:
                    weight.assign(tensors[f"{layer.name}.{TIMM_NAMES[weight.name]}"])
        else:
            raise FileNotFoundError("no weights in a format that can be read were found there")
        return weight_files.with_normalization(model, source)


def _build(architecture: Architecture, image_size: int) -> keras.Model:
    pictures = keras.Input((image_size, image_size, 3))
    x = layers.ReLU()(_conv_norm(pictures, "conv1", "bn1", 64, size=7, stride=2))
    x = layers.MaxPooling2D(3, strides=2)(layers.ZeroPadding2D(1)(x))
    for stage, count in enumerate(architecture.blocks):
        inner, outer = GROUPS * architecture.group_width * 2**stage, 256 * 2**stage
        for block in range(count):
            stride = 2 if stage > 0 and block == 0 else 1
            x = _bottleneck(x, f"layer{stage + 1}.{block}", inner, outer, stride)
    return keras.Model(pictures, x, name="trunk")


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
