"""The correction of each class's logit that follows training."""

from bcn_keras.layers.base import FullPrecisionLayer
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register


@register
class ClassAffine(FullPrecisionLayer):
    """A `scale` and a `shift` for each class's logit.

    It holds the corrections that follow training, whatever the head: LWS and τ-normalisation in
    the scale, and a subtracted prior in the shift.
    """

    def build(self, input_shape: Shape) -> None:
        shape = input_shape[-1:]
        self.scale = self.add_weight(name="scale", shape=shape, initializer="ones")
        self.shift = self.add_weight(
            name="shift", shape=shape, initializer="zeros", trainable=False
        )

    def call(self, logits: Tensor) -> Tensor:
        return logits * self.scale + self.shift

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
