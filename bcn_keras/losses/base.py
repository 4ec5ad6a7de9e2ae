"""What the losses share."""

from typing import Any

import keras
from keras import ops

from bcn_keras.ops import Tensor
from bcn_keras.ops.arguments import named_arguments


class LogitLoss(keras.losses.Loss):
    """A loss on labels and logits that keeps each argument in an attribute of the same name."""

    def per_picture(self, labels: Tensor, logits: Tensor) -> Tensor:
        """The (batch,) losses of (batch,) integer labels and (batch, classes) logits."""
        raise NotImplementedError

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        if len(y_true.shape) == 2 and y_true.shape[-1] == y_pred.shape[-1]:
            y_true = ops.argmax(y_true, axis=-1)
        return self.per_picture(ops.cast(ops.reshape(y_true, (-1,)), "int32"), y_pred)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **named_arguments(self)}
