"""Cross-entropy with the Pairwise Confusion penalty."""

from typing import Any

from keras import ops

from bcn_keras.losses.base import LogitLoss
from bcn_keras.ops import Tensor
from bcn_keras.ops.arguments import register, require_non_negative
from bcn_keras.ops.classification import as_targets, cross_entropy
from bcn_keras.ops.confusion import pairwise_confusion


@register
class PairwiseConfusion(LogitLoss):
    """Cross-entropy plus λ · mean ‖p_i − p_j‖² over pairs with different labels.

    The pairs come from the two halves of each replica's batch (Dubey et al. 2018).

    Args:
        strength: λ.
        label_smoothing: The share of each label that is spread over all the classes.

    Example:
        >>> loss = PairwiseConfusion(strength=1.0)(np.array([0, 2]), np.eye(3)[:2])
    """

    def __init__(self, strength: float = 10.0, label_smoothing: float = 0.0, **kwargs: Any) -> None:
        super().__init__(label_smoothing, **kwargs)
        require_non_negative(strength=strength)
        self.strength = strength

    def per_picture(self, targets: Tensor, logits: Tensor) -> Tensor:
        """Returns each picture's cross-entropy. `call` adds the penalty, which needs the batch."""
        return cross_entropy(targets, logits)

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        # Unsmoothed, or two pictures of one class would count as partly different.
        confusion = pairwise_confusion(as_targets(y_true, y_pred), ops.softmax(y_pred))
        return super().call(y_true, y_pred) + self.strength * confusion
