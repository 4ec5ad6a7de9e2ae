"""The base class of the compact bilinear poolings."""

from typing import Any

import keras

from bcn_keras.layers.base import FullPrecisionLayer
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import require_positive
from bcn_keras.ops.normalization import root_l2_normalize
from bcn_keras.ops.pooling import flatten_locations


class Sketch(FullPrecisionLayer):
    """A random, compact stand-in for bilinear pooling. Its draws are saved as weights."""

    def __init__(self, output_dim: int = 8192, normalize: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(output_dim=output_dim)
        self.output_dim = output_dim
        self.normalize = normalize

    def _add_signs(self, shape: Shape) -> keras.Variable:
        def coin_flips(shape: Shape, dtype: str) -> Tensor:
            return keras.ops.cast(2 * keras.random.randint(shape, 0, 2) - 1, dtype)

        return self.add_weight(name="signs", shape=shape, initializer=coin_flips, trainable=False)

    def _sketch(self, local: Tensor) -> Tensor:
        raise NotImplementedError

    def call(self, maps: Tensor) -> Tensor:
        sketch = self._sketch(flatten_locations(maps))
        return root_l2_normalize(sketch) if self.normalize else sketch

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.output_dim)
