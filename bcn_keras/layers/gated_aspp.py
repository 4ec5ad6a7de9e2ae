"""Attention-gated atrous spatial pyramid pooling (ASPP)."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from bcn_keras.layers.base import Layer
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register, require, require_positive


@register
class GatedASPP(Layer):
    """Attention-gated atrous spatial pyramid pooling: relu(ASPP_f(F)) · sigmoid(ASPP_a(F)).

    The two streams share no weights. Each joins a 1 × 1 branch, a dilated 3 × 3 branch for each
    rate and an image-pooling branch, and projects them back to the input's channels. There is no
    skip connection, so train it on a frozen backbone first. The output has the input's shape,
    (batch, h, w, c).

    Args:
        filters: The width of each branch.
        rates: The dilation rates.

    Example:
        >>> gated = GatedASPP(filters=16)(keras.Input((7, 7, 32)))
    """

    def __init__(self, filters: int = 256, rates: Sequence[int] = (2, 4, 6), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(filters=filters)
        require(all(rate > 0 for rate in rates), "rates", "positive", rates)
        self.filters = filters
        self.rates = tuple(rates)
        self.input_spec = keras.InputSpec(ndim=4)

    def build(self, input_shape: Shape) -> None:
        self.features, self.attention = (
            _Pyramid(self.filters, self.rates, dtype=self.dtype_policy, name=name)
            for name in ("features", "attention")
        )
        self.features.build(input_shape)
        self.attention.build(input_shape)

    def call(self, maps: Tensor, training: bool | None = None) -> Tensor:
        gate = ops.sigmoid(self.attention(maps, training=training))
        return ops.relu(self.features(maps, training=training)) * gate

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


class _Pyramid(keras.layers.Layer):
    """The branches and projection of one of `GatedASPP`'s streams, without its activation."""

    def __init__(self, filters: int, rates: Sequence[int], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.rates = rates

    def build(self, input_shape: Shape) -> None:
        def block(name: str, inputs: int, outputs: int, size: int = 1, rate: int = 1) -> Layer:
            layer = _ConvNorm(outputs, size, rate, dtype=self.dtype_policy, name=name)
            layer.build((None, None, None, inputs))
            return layer

        channels, width = input_shape[-1], self.filters
        self.branches = [
            block("pointwise", channels, width),
            *(block(f"atrous_{i}", channels, width, 3, rate) for i, rate in enumerate(self.rates)),
        ]
        self.image_branch = block("image", channels, width)
        self.projection = block("projection", width * (len(self.branches) + 1), channels)

    def call(self, maps: Tensor, training: bool | None = None) -> Tensor:
        parts = [branch(maps, training=training) for branch in self.branches]
        pooled = self.image_branch(ops.mean(maps, axis=(1, 2), keepdims=True), training=training)
        parts.append(pooled * ops.ones_like(parts[0]))
        return self.projection(ops.relu(ops.concatenate(parts, axis=-1)), training=training)


class _ConvNorm(keras.layers.Layer):
    """A dilated convolution that keeps the map's size, then BatchNorm."""

    def __init__(self, filters: int, size: int, rate: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.size = size
        self.rate = rate
        self.norm = keras.layers.BatchNormalization(
            momentum=0.9, epsilon=1e-5, dtype=self.dtype_policy, name="norm"
        )

    def build(self, input_shape: Shape) -> None:
        shape = (self.size, self.size, input_shape[-1], self.filters)
        self.kernel = self.add_weight(name="kernel", shape=shape, initializer="he_normal")
        self.norm.build((*input_shape[:-1], self.filters))

    def call(self, maps: Tensor, training: bool | None = None) -> Tensor:
        return self.norm(self._convolve(maps), training=training)

    def _convolve(self, maps: Tensor) -> Tensor:
        height, width = maps.shape[1:3]
        if self.size == 1 or not (isinstance(height, int) and isinstance(width, int)):
            return ops.conv(maps, self.kernel, padding="same", dilation_rate=self.rate)

        # On a backbone's small map most dilated taps read padding. Each tap is taken as a
        # product over just the locations that it reaches: 2.5 times less arithmetic at 7 × 7.
        total = ops.matmul(maps, self.kernel[1, 1])
        for row in range(3):
            for column in range(3):
                down, right = (row - 1) * self.rate, (column - 1) * self.rate
                if (down or right) and abs(down) < height and abs(right) < width:
                    top, bottom = max(down, 0), max(-down, 0)
                    left, end = max(right, 0), max(-right, 0)
                    reached = maps[:, top : height - bottom, left : width - end]
                    tap = ops.matmul(reached, self.kernel[row, column])
                    total = total + ops.pad(tap, ((0, 0), (bottom, top), (end, left), (0, 0)))
        return total
