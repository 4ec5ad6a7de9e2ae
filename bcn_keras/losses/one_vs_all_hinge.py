from typing import Any

from bcn_keras.losses.base import LogitLoss
from bcn_keras.ops import Tensor
from bcn_keras.ops.arguments import register
from bcn_keras.ops.classification import one_vs_all_hinge


@register
class OneVsAllHinge(LogitLoss):
    """Σ_k max(0, 1 − y_k · s_k): the loss of the low-rank bilinear paper.

    Its penalty on the factors is `LowRankBilinear(penalty=1e-4)`.
    """

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)

    def per_picture(self, labels: Tensor, logits: Tensor) -> Tensor:
        return one_vs_all_hinge(labels, logits)
