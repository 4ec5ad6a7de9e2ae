"""Compact bilinear pooling by Tensor Sketch."""

import keras

from bcn_keras.layers.sketch import Sketch
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register
from bcn_keras.ops.pooling import tensor_sketch


@register
class TensorSketch(Sketch):
    """Compact bilinear pooling by two count sketches, multiplied in the Fourier domain.

        y = Σ_i FFT⁻¹(FFT(C₁ x_i) · FFT(C₂ x_i)), over the locations i

    It takes (batch, h, w, c) and gives (batch, d). Before normalising, the inner product of two
    outputs estimates Σ ⟨x, y⟩² over all pairs of locations (Gao et al. 2016).

    Args:
        output_dim: d.
        normalize: Whether the signed root and L2 norm follow.

    Example:
        >>> vector = TensorSketch(1024)(keras.Input((7, 7, 32)))
    """

    def build(self, input_shape: Shape) -> None:
        def buckets(shape: Shape, dtype: str) -> Tensor:
            return keras.ops.cast(keras.random.randint(shape, 0, self.output_dim), dtype)

        shape = (2, input_shape[-1])
        self.signs = self._add_signs(shape)
        # Held as floats, since TensorFlow keeps int32 variables off the GPU.
        self.hashes = self.add_weight(
            name="hashes", shape=shape, initializer=buckets, trainable=False
        )

    def _sketch(self, local: Tensor) -> Tensor:
        hashes = keras.ops.cast(self.hashes, "int32")
        return tensor_sketch(local, hashes, self.signs, self.output_dim)
