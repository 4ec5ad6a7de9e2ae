"""The input layer of a vision transformer."""

from typing import Any

from keras import ops

from bcn_keras.layers.base import Layer
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register


@register
class PatchEmbedding(Layer):
    """Turns pictures into a transformer's tokens: a learned prefix, then one for each patch.

    Args:
        width: The size of a token.
        patch_size: The side of a patch, in pixels.
        prefix_length: The class token and any registers.
    """

    def __init__(self, width: int, patch_size: int, prefix_length: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = width
        self.patch_size = patch_size
        self.prefix_length = prefix_length

    def build(self, input_shape: Shape) -> None:
        patches = self.compute_output_shape(input_shape)[1] - self.prefix_length
        self.kernel = self._zeros("kernel", *[self.patch_size] * 2, input_shape[-1], self.width)
        self.positions = self._zeros("positions", patches, self.width)
        if self.prefix_length:
            self.prefix = self._zeros("prefix", 1, self.prefix_length, self.width)

    def _zeros(self, name: str, *shape: int) -> Tensor:
        return self.add_weight(name=name, shape=shape, initializer="zeros")

    def call(self, pictures: Tensor) -> Tensor:
        # A product, since TensorFlow can be very slow to convolve a lone picture.
        size, channels = self.patch_size, pictures.shape[3]
        height, width = (side // size * size for side in pictures.shape[1:3])
        grid = ops.reshape(pictures[:, :height, :width], (-1, size, width // size, size * channels))
        flat = ops.reshape(ops.transpose(grid, (0, 2, 1, 3)), (-1, size * size * channels))
        patches = ops.matmul(flat, ops.reshape(self.kernel, (-1, self.width)))
        tokens = ops.reshape(patches, (-1, *self.positions.shape)) + self.positions
        if not self.prefix_length:
            return tokens
        prefix = ops.tile(self.prefix, (ops.shape(tokens)[0], 1, 1))
        return ops.concatenate([prefix, tokens], axis=1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        rows, columns = (side // self.patch_size for side in input_shape[1:3])
        return (input_shape[0], self.prefix_length + rows * columns, self.width)
