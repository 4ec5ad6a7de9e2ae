from typing import Any

from keras import ops

from bcn_keras.layers.base import Layer
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register


@register
class PatchEmbedding(Layer):
    """Pictures to a vision transformer's tokens: a learned prefix, then one for each patch.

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
        shapes = {
            "kernel": (self.patch_size, self.patch_size, input_shape[-1], self.width),
            "positions": (patches, self.width),
            "prefix": (1, self.prefix_length, self.width),
        }
        self.kernel, self.positions, self.prefix = (
            self.add_weight(name=name, shape=shape, initializer="zeros")
            for name, shape in shapes.items()
        )

    def call(self, pictures: Tensor) -> Tensor:
        patches = ops.conv(pictures, self.kernel, strides=self.patch_size)
        tokens = ops.reshape(patches, (-1, *self.positions.shape)) + self.positions
        prefix = ops.tile(self.prefix, (ops.shape(tokens)[0], 1, 1))
        return ops.concatenate([prefix, tokens], axis=1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        rows, columns = (side // self.patch_size for side in input_shape[1:3])
        return (input_shape[0], self.prefix_length + rows * columns, self.width)
