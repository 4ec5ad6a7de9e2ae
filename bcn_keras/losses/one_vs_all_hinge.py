"""The one-versus-all hinge loss."""

from typing import Any

from bcn_keras.losses.base import LogitLoss
from bcn_keras.ops import Tensor
from bcn_keras.ops.arguments import register
from bcn_keras.ops.classification import one_vs_all_hinge


@register
class OneVsAllHinge(LogitLoss):
    """Σ_k max(0, 1 − y_k · s_k): the loss of the low-rank bilinear paper.

    Its penalty on the factors is `LowRankBilinear(penalty=1e-4)`.

    Args:
        label_smoothing: The share of each label that is spread over all the classes.

    Example:
        >>> loss = OneVsAllHinge()(np.array([0, 2]), np.eye(3)[:2])
    """

    def __init__(self, label_smoothing: float = 0.0, **kwargs: Any) -> None:
        super().__init__(label_smoothing, **kwargs)

    def per_picture(self, targets: Tensor, logits: Tensor) -> Tensor:
        """Returns each picture's hinge loss, summed over the classes."""
        return one_vs_all_hinge(targets, logits)
