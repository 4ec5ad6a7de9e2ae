"""A classifier that scores by cosine similarity."""

from typing import Any

from keras import ops

from bcn_keras.layers.base import FullPrecisionLayer
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register, require_positive
from bcn_keras.ops.normalization import l2_normalize


@register
class CosineClassifier(FullPrecisionLayer):
    """Logits that are a multiple of the cosine between a vector and each class's weights.

        s_k = scale · ⟨w_k, x⟩ / (‖w_k‖ ‖x‖)

    It takes (batch, d) and gives (batch, K). `losses.LDAM` measures its margins in these.

    Args:
        num_classes: K.
        scale: The multiple.

    Example:
        >>> logits = CosineClassifier(200)(keras.Input((512,)))
    """

    def __init__(self, num_classes: int, scale: float = 30.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(num_classes=num_classes, scale=scale)
        self.num_classes = num_classes
        self.scale = scale

    def build(self, input_shape: Shape) -> None:
        self.kernel = self.add_weight(name="kernel", shape=(input_shape[-1], self.num_classes))

    def call(self, vectors: Tensor) -> Tensor:
        directions = l2_normalize(ops.convert_to_tensor(self.kernel), axis=0)
        return self.scale * ops.matmul(l2_normalize(vectors), directions)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.num_classes)
