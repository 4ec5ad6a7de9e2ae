"""Compact bilinear pooling by Random Maclaurin projections."""

from bcn_keras.layers.sketch import Sketch
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register
from bcn_keras.ops.pooling import random_maclaurin


@register
class RandomMaclaurin(Sketch):
    """Compact bilinear pooling by the product of two fixed ±1 projections (Gao et al. 2016).

        y = Σ_i (W₁ x_i) · (W₂ x_i) / √d, over the locations i

    It takes (batch, h, w, c) and gives (batch, d). Before normalising, the inner product of two
    outputs estimates Σ ⟨x, y⟩² over all pairs of locations.

    Args:
        output_dim: d.
        normalize: Whether the signed root and L2 norm follow.

    Example:
        >>> vector = RandomMaclaurin(1024)(keras.Input((7, 7, 32)))
    """

    def build(self, input_shape: Shape) -> None:
        self.signs = self._add_signs((2, input_shape[-1], self.output_dim))

    def _sketch(self, local: Tensor) -> Tensor:
        return random_maclaurin(local, self.signs)
