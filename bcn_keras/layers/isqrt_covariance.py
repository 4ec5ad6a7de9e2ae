"""Covariance pooling with an iterative matrix square root."""

from typing import Any

from keras import ops

from bcn_keras.layers.base import FullPrecisionLayer
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register, require_positive
from bcn_keras.ops.pooling import covariance_root, flatten_locations, upper_triangle


@register
class ISqrtCovariance(FullPrecisionLayer):
    """iSQRT-COV: the upper triangle of the covariance's matrix square root (Li et al. 2018).

        y = triu(√tr Σ · (Σ / tr Σ)^½), where Σ is the covariance of the projected locations

    It takes (batch, h, w, c) and gives (batch, m(m + 1)/2).

    Args:
        reduced_dim: m, the channels left after a learned linear `projection`.
        steps: How many Newton-Schulz steps approximate the root.

    Example:
        >>> vector = ISqrtCovariance(16)(keras.Input((7, 7, 32)))
    """

    def __init__(self, reduced_dim: int = 256, steps: int = 5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(reduced_dim=reduced_dim, steps=steps)
        self.reduced_dim = reduced_dim
        self.steps = steps

    def build(self, input_shape: Shape) -> None:
        self.projection = self.add_weight(
            name="projection", shape=(input_shape[-1], self.reduced_dim), initializer="orthogonal"
        )

    def call(self, maps: Tensor) -> Tensor:
        reduced = ops.matmul(flatten_locations(maps), self.projection)
        return upper_triangle(covariance_root(reduced, self.steps))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.reduced_dim * (self.reduced_dim + 1) // 2)
