from typing import Any

from keras import ops

from bcn_keras.losses.base import LogitLoss
from bcn_keras.ops import Tensor
from bcn_keras.ops.arguments import register, require_non_negative
from bcn_keras.ops.classification import cross_entropy
from bcn_keras.ops.confusion import pairwise_confusion


@register
class PairwiseConfusion(LogitLoss):
    """Cross-entropy plus λ · mean ‖p_i − p_j‖² over pairs with different labels.

    The pairs come from the two halves of each replica's batch (Dubey et al. 2018).

    Args:
        strength: λ.
    """

    def __init__(self, strength: float = 10.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_non_negative(strength=strength)
        self.strength = strength

    def per_picture(self, labels: Tensor, logits: Tensor) -> Tensor:
        confusion = pairwise_confusion(labels, ops.softmax(logits))
        return cross_entropy(labels, logits) + self.strength * confusion
