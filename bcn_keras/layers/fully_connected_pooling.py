"""VGG's fully connected layers as a pooling of a feature map."""

from typing import Any

import keras
from keras import ops

from bcn_keras.layers.base import FullPrecisionLayer
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register, require_positive

WINDOW = 7  # The side of VGG's last pooled map at 224 px.


@register
class FullyConnectedPooling(FullPrecisionLayer):
    """VGG's top: 2 × 2 max pooling and the dense layers `fc6` and `fc7`, each with ReLU.

        y = relu(W₇ relu(W₆ maxpool(X) + b₆) + b₇)

    It takes (batch, h, w, c) and gives (batch, units). Where the pooled map is larger than
    7 × 7, the dense layers slide over it and are averaged, so VGG's own weights still fit.

    Args:
        units: The width of both layers.
        dropout: The dropout rate after each, in training.

    Example:
        >>> vector = FullyConnectedPooling(64)(keras.Input((7, 7, 32)))
    """

    def __init__(self, units: int = 4096, dropout: float = 0.5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(units=units)
        self.units = units
        self.dropout = dropout
        self.drop = keras.layers.Dropout(dropout, dtype=self.dtype_policy, name="drop")

    def build(self, input_shape: Shape) -> None:
        window = [min(WINDOW, (side + 1) // 2) if side else WINDOW for side in input_shape[1:3]]
        shared = {"activation": "relu", "dtype": self.dtype_policy}
        self.fc6 = keras.layers.Conv2D(self.units, window, name="fc6", **shared)
        self.fc7 = keras.layers.Conv2D(self.units, 1, name="fc7", **shared)
        self.fc6.build((None, *window, input_shape[-1]))
        self.fc7.build((None, 1, 1, self.units))

    def call(self, maps: Tensor, training: bool | None = None) -> Tensor:
        x = ops.max_pool(maps, pool_size=2, strides=2, padding="same")
        for dense in (self.fc6, self.fc7):
            x = self.drop(self._apply(dense, x), training=training)
        return ops.mean(x, axis=(1, 2))

    def _apply(self, dense: keras.layers.Conv2D, x: Tensor) -> Tensor:
        if tuple(x.shape[1:3]) != tuple(dense.kernel_size):
            return dense(x)
        # A window that covers the map is a plain product, whose gradient is far quicker.
        kernel = ops.reshape(dense.kernel, (-1, self.units))
        product = ops.matmul(ops.reshape(x, (-1, kernel.shape[0])), kernel)
        return ops.relu(product + dense.bias)[:, None, None, :]

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.units)
