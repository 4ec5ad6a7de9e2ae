"""Turning logits into probabilities that can be trusted."""

from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

from bcn_keras.common.errors import UserError
from bcn_keras.dataset.table import picture_weights

LOG_TEMPERATURES = (-7.0, 7.0)


class HeldOut(NamedTuple):
    """Logits of pictures that the model did not train on. The weights sum to one."""

    logits: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    rows: np.ndarray | None = None  # Where they stand in the training split, if they are of it.

    def accuracy(self) -> float:
        return float(self.weights @ (self.logits.argmax(axis=1) == self.labels))

    def balanced_accuracy(self) -> float:
        """Gives the mean recall of its classes, whatever the weights."""
        is_right = self.logits.argmax(axis=1) == self.labels
        return float(picture_weights(self.labels, balanced=True) @ is_right)

    def squared_errors(self) -> np.ndarray:
        """Each picture's, once calibrated. Their mean is the Brier score."""
        errors = scipy.special.softmax(self.logits / fit_temperature(self), axis=1)
        errors[np.arange(len(errors)), self.labels] -= 1
        return np.square(errors).sum(axis=1)


def fit_temperature(held_out: HeldOut) -> float:
    """The T for which softmax(logits / T) has the least weighted cross-entropy."""
    logits, labels, weights, _ = held_out
    # Platt's smoothed targets: n right answers out of n do not justify certainty.
    doubt = 1 / (len(labels) + 2)
    targets = (1 - doubt) * logits[np.arange(len(labels)), labels] + doubt * logits.mean(axis=1)
    peaks = logits.max(axis=1)
    centred = logits - peaks[:, None]

    def cross_entropy(log_temperature: float) -> float:
        logit_scale = float(np.exp(-log_temperature))
        totals = np.exp(centred * logit_scale).sum(axis=1)
        return weights @ (np.log(totals) + (peaks - targets) * logit_scale)

    best = scipy.optimize.minimize_scalar(
        cross_entropy, bounds=LOG_TEMPERATURES, method="bounded", options={"xatol": 1e-3}
    )
    return float(np.exp(best.x))


def require_finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise UserError("The model's outputs are NaN or infinite. Lower --learning_rate.")
    return logits
