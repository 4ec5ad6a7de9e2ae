"""Helpers for networks whose layers carry timm's names, so that timm's weights load by name."""

import keras
from keras import layers

from bcn_keras.models.backbones.hub import require_same_architecture
from bcn_keras.models.backbones.weights import Weights
from bcn_keras.ops import Tensor

# timm's name for each of Keras's weights.
WEIGHT_NAMES = {
    "kernel": "weight",
    "bias": "bias",
    "gamma": "weight",
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}


def load_weights(model: keras.Model, weights: Weights) -> None:
    """Loads a Keras file or timm's tensors into `model`. Random weights leave it as it is."""
    if weights.is_keras_file:
        model.load_weights(weights.source)
    elif not weights.is_random:
        require_same_architecture(model, weights)
        tensors = weights.read_tensors()
        for layer in model.layers:
            for weight in layer.weights:
                tensor = tensors[f"{layer.name}.{WEIGHT_NAMES[weight.name]}"]
                # Keras gives a depthwise kernel another last two axes.
                weight.assign(tensor.reshape(weight.shape))


def conv_norm(
    x: Tensor, conv: str, norm: str, filters: int, size: int = 1, stride: int = 1, groups: int = 1
) -> Tensor:
    """Applies a new convolution named `conv`, and then a new BatchNorm named `norm`."""
    options = {"strides": stride, "padding": "same", "use_bias": False, "name": conv}
    if stride > 1 and size > 1:  # "same" would pad one side only, unlike PyTorch.
        x = layers.ZeroPadding2D(size // 2)(x)
        options["padding"] = "valid"
    if groups == filters:
        convolution = layers.DepthwiseConv2D(size, depthwise_initializer="he_normal", **options)
    else:
        convolution = layers.Conv2D(
            filters, size, groups=groups, kernel_initializer="he_normal", **options
        )
    x = convolution(x)
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=norm)(x)
