"""Mean pooling of a transformer's tokens."""

from keras import ops

from bcn_keras.layers.base import FullPrecisionLayer
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register

EPSILON = 1e-6


@register
class MeanTokens(FullPrecisionLayer):
    """The mean of a picture's tokens: (batch, length, width) to (batch, width).

    Each token is standardised first, since a transformer keeps a few huge ones.
    """

    def call(self, tokens: Tensor) -> Tensor:
        centred = tokens - ops.mean(tokens, axis=-1, keepdims=True)
        variances = ops.mean(ops.square(centred), axis=-1, keepdims=True)
        return ops.mean(centred * ops.rsqrt(variances + EPSILON), axis=1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[0], input_shape[-1]
