"""The class-balanced focal loss."""

from typing import Any

from keras import ops

from bcn_keras.losses.base import LogitLoss
from bcn_keras.ops import Tensor
from bcn_keras.ops.arguments import register, require, require_non_negative
from bcn_keras.ops.class_weights import Counts, checked_counts, effective_number_weights
from bcn_keras.ops.classification import focal


@register
class ClassBalancedFocal(LogitLoss):
    """CB-Focal: −w_y · (1 − p_y)^γ · log p_y, with w_c ∝ (1 − β) / (1 − β^N_c) (Cui et al. 2019).

    Args:
        class_counts: Training pictures per class, in a list or by the classes' numbers.
        beta: β. 0 weighs all classes alike; near 1 the weights approach 1 / N_c.
        gamma: γ, how much less a picture counts once it is classified well.
        label_smoothing: The share of each label that is spread over all the classes.

    Example:
        >>> loss = ClassBalancedFocal([500, 40, 5])(np.array([0, 2]), np.eye(3)[:2])
    """

    def __init__(
        self,
        class_counts: Counts,
        beta: float = 0.999,
        gamma: float = 0.5,
        label_smoothing: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(label_smoothing, **kwargs)
        require(0 <= beta < 1, "beta", "from 0 to just under 1", beta)
        require_non_negative(gamma=gamma)
        self.class_counts = checked_counts(class_counts).tolist()
        self.beta = beta
        self.gamma = gamma
        self._weights = effective_number_weights(class_counts, beta)

    def per_picture(self, targets: Tensor, logits: Tensor) -> Tensor:
        """Returns each picture's focal loss, weighted by its class."""
        weights = ops.convert_to_tensor(self._weights, logits.dtype)
        return focal(targets * weights, logits, self.gamma)
