"""The losses' base class."""

from typing import Any

import keras

from bcn_keras.ops import Tensor
from bcn_keras.ops.arguments import named_arguments, require
from bcn_keras.ops.classification import as_targets, smoothed


class LogitLoss(keras.losses.Loss):
    """A loss on labels and logits that keeps each argument in an attribute of the same name."""

    def __init__(self, label_smoothing: float = 0.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require(0 <= label_smoothing <= 1, "label_smoothing", "from 0 to 1", label_smoothing)
        self.label_smoothing = label_smoothing

    def per_picture(self, targets: Tensor, logits: Tensor) -> Tensor:
        """Returns the (batch,) losses of soft labels and logits, both (batch, classes)."""
        raise NotImplementedError

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return self.per_picture(smoothed(as_targets(y_true, y_pred), self.label_smoothing), y_pred)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **named_arguments(self)}
