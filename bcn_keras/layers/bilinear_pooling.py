"""Full bilinear pooling of a feature map."""

from typing import Any

from keras import ops

from bcn_keras.layers.base import FullPrecisionLayer
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register
from bcn_keras.ops.normalization import root_l2_normalize
from bcn_keras.ops.pooling import flatten_locations, gram


@register
class BilinearPooling(FullPrecisionLayer):
    """Full bilinear pooling: the sum of outer products, (batch, h, w, c) to (batch, c²).

        y = vec(Σ_i x_i x_iᵀ), over the locations i (Lin et al. 2015)

    Args:
        normalize: Whether the signed root and L2 norm follow. Without them, and with
            `RootNormalization` before, a dense classifier is linear in XXᵀ and can be
            compressed by `co_decompose`.

    Example:
        >>> vector = BilinearPooling()(keras.Input((7, 7, 32)))
    """

    def __init__(self, normalize: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.normalize = normalize

    def call(self, maps: Tensor) -> Tensor:
        pooled = ops.reshape(gram(flatten_locations(maps)), (-1, maps.shape[-1] ** 2))
        return root_l2_normalize(pooled) if self.normalize else pooled

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], input_shape[-1] ** 2)
