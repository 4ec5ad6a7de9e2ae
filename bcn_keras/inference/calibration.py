"""Temperature scaling, which turns logits into calibrated probabilities."""

from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from bcn_keras.common.errors import UserError
from bcn_keras.dataset.table import picture_weights

LOG_TEMPERATURE_BOUNDS = (-7.0, 7.0)


class HeldOut(NamedTuple):
    """Logits of pictures that the model did not train on.

    Attributes:
        logits: (pictures, classes).
        labels: Each picture's true class.
        weights: Each picture's weight. They sum to one.
        rows: The pictures' rows in the training split, if they come from it.
    """

    logits: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    rows: np.ndarray | None = None

    def accuracy(self) -> float:
        """Returns the weighted share of the pictures whose best class is right."""
        return float(self.weights @ (self.logits.argmax(axis=1) == self.labels))

    def balanced_accuracy(self) -> float:
        """Returns the mean recall of the classes that occur, whatever the weights."""
        is_right = self.logits.argmax(axis=1) == self.labels
        return float(picture_weights(self.labels, balanced=True) @ is_right)

    def squared_errors(self) -> np.ndarray:
        """Returns each picture's squared error after calibration. Their mean is the Brier score."""
        errors = scipy.special.softmax(self.logits / fit_temperature(self), axis=1)
        errors[np.arange(len(errors)), self.labels] -= 1
        return np.square(errors).sum(axis=1)


def fit_temperature(held_out: HeldOut) -> float:
    """Returns the T for which softmax(logits / T) has the least weighted cross-entropy."""
    logits, labels, weights, _ = held_out
    # Platt's smoothed targets: n right answers out of n do not justify certainty.
    smoothing = 1 / (len(labels) + 2)
    true_logits = logits[np.arange(len(labels)), labels]
    target_logits = (1 - smoothing) * true_logits + smoothing * logits.mean(axis=1)
    max_logits = logits.max(axis=1)
    shifted_logits = logits - max_logits[:, None]

    def cross_entropy(log_temperature: float) -> float:
        logit_scale = float(np.exp(-log_temperature))
        totals = np.exp(shifted_logits * logit_scale).sum(axis=1)
        return weights @ (np.log(totals) + (max_logits - target_logits) * logit_scale)

    best = scipy.optimize.minimize_scalar(
        cross_entropy, bounds=LOG_TEMPERATURE_BOUNDS, method="bounded", options={"xatol": 1e-3}
    )
    return float(np.exp(best.x))


def require_finite(logits: np.ndarray) -> np.ndarray:
    """Returns `logits` unchanged, or raises `UserError` if any is NaN or infinite."""
    if not np.isfinite(logits).all():
        raise UserError("The model's outputs are NaN or infinite. Lower --learning_rate.")
    return logits
