"""The label-distribution-aware margin (LDAM) loss."""

from typing import Any

from keras import ops

from bcn_keras.losses.base import LogitLoss
from bcn_keras.ops import Tensor
from bcn_keras.ops.arguments import register, require_non_negative, require_positive
from bcn_keras.ops.class_weights import Counts, checked_counts, ldam_margins
from bcn_keras.ops.classification import margin_cross_entropy


@register
class LDAM(LogitLoss):
    """Cross-entropy with a margin ∝ N_c^(-1/4) off the true class's cosine (Cao et al. 2019).

    The logits must come from a `layers.CosineClassifier` of the same `scale`.

    Args:
        class_counts: Training pictures per class, in a list or by the classes' numbers.
        max_margin: The margin of the smallest class.
        scale: The classifier's multiple of the cosine.
        label_smoothing: The share of each label that is spread over all the classes.

    Example:
        >>> loss = LDAM([500, 40, 5])(np.array([0, 2]), np.eye(3)[:2])
    """

    def __init__(
        self,
        class_counts: Counts,
        max_margin: float = 0.5,
        scale: float = 30.0,
        label_smoothing: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(label_smoothing, **kwargs)
        require_non_negative(max_margin=max_margin)
        require_positive(scale=scale)
        self.class_counts = checked_counts(class_counts).tolist()
        self.max_margin = max_margin
        self.scale = scale
        self._margins = scale * ldam_margins(class_counts, max_margin)

    def per_picture(self, targets: Tensor, logits: Tensor) -> Tensor:
        """Returns each picture's cross-entropy, with the margin taken off its class's logit."""
        margins = ops.convert_to_tensor(self._margins, logits.dtype)
        return margin_cross_entropy(targets, logits, margins)
