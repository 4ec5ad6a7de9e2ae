"""What the networks share whose layers carry timm's names, so that timm's weights load by name."""

import keras
from keras import layers

from bcn_keras.models.backbones.hub import require_whole
from bcn_keras.models.backbones.weights import Weights
from bcn_keras.ops import Tensor

NAMES = {
    **{"kernel": "weight", "bias": "bias", "gamma": "weight", "beta": "bias"},
    **{"moving_mean": "running_mean", "moving_variance": "running_var"},
}


def filled(model: keras.Model, weights: Weights) -> keras.Model:
    if weights.is_keras_file:
        model.load_weights(weights.source)
    elif not weights.is_random:
        require_whole(model, weights)
        tensors = weights.read_tensors()
        for layer in model.layers:
            for weight in layer.weights:  # Keras gives a depthwise kernel another last two axes.
                weight.assign(tensors[f"{layer.name}.{NAMES[weight.name]}"].reshape(weight.shape))
    return model


def conv_norm(
    x: Tensor, conv: str, norm: str, filters: int, size: int = 1, stride: int = 1, groups: int = 1
) -> Tensor:
    """A convolution and its BatchNorm, under those names."""
    options = {"strides": stride, "padding": "same", "use_bias": False, "name": conv}
    if stride > 1 and size > 1:  # "same" would pad one side only, unlike PyTorch.
        x, options["padding"] = layers.ZeroPadding2D(size // 2)(x), "valid"
    if groups == filters:
        x = layers.DepthwiseConv2D(size, depthwise_initializer="he_normal", **options)(x)
    else:
        x = layers.Conv2D(filters, size, groups=groups, kernel_initializer="he_normal", **options)(
            x
        )
    return layers.BatchNormalization(momentum=0.9, epsilon=1e-5, name=norm)(x)
