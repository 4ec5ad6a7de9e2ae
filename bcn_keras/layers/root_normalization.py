"""Signed square root and L2 normalisation of a picture's features."""

from typing import Any

from bcn_keras.layers.base import FullPrecisionLayer
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register, require_positive
from bcn_keras.ops.normalization import l2_normalize, signed_sqrt


@register
class RootNormalization(FullPrecisionLayer):
    """The signed square root of each picture's features, scaled to a fixed Frobenius norm.

        Y = norm · R / ‖R‖_F, where R = sign(X) · √|X|

    It goes before `LowRankBilinear`, whose scores then start at a size that trains on any
    backbone. The output has the input's shape.

    Args:
        norm: The Frobenius norm of each picture's output.
        root: Whether to take the root. Without it the features are only scaled.

    Example:
        >>> maps = RootNormalization()(keras.Input((7, 7, 32)))
    """

    def __init__(self, norm: float = 10.0, root: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(norm=norm)
        self.norm = norm
        self.root = root

    def call(self, maps: Tensor) -> Tensor:
        maps = signed_sqrt(maps) if self.root else maps
        return self.norm * l2_normalize(maps, axis=tuple(range(1, len(maps.shape))))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
