"""The logit-adjusted cross-entropy."""

from typing import Any

from keras import ops

from bcn_keras.losses.base import LogitLoss
from bcn_keras.ops import Tensor
from bcn_keras.ops.arguments import register, require_non_negative
from bcn_keras.ops.class_weights import Counts, checked_counts, log_prior
from bcn_keras.ops.classification import cross_entropy


@register
class LogitAdjusted(LogitLoss):
    """Cross-entropy of the logits plus τ · log prior, so that the model learns no prior.

    Args:
        class_counts: Training pictures per class, in a list or by the classes' numbers.
        tau: τ. 1 aims at balanced accuracy, and 0 is plain cross-entropy.
        label_smoothing: The share of each label that is spread over all the classes.

    Example:
        >>> loss = LogitAdjusted([500, 40, 5], label_smoothing=0.1)(np.array([0, 2]), np.eye(3)[:2])
    """

    def __init__(
        self, class_counts: Counts, tau: float = 1.0, label_smoothing: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(label_smoothing, **kwargs)
        require_non_negative(tau=tau)
        self.class_counts = checked_counts(class_counts).tolist()
        self.tau = tau
        self._offsets = tau * log_prior(class_counts)

    def per_picture(self, targets: Tensor, logits: Tensor) -> Tensor:
        """Returns each picture's cross-entropy, with τ · log prior added to the logits."""
        return cross_entropy(targets, logits + ops.convert_to_tensor(self._offsets, logits.dtype))
