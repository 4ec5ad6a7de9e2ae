"""Turning logits into probabilities that can be trusted, from held-out predictions."""

from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.special

LOG_TEMPERATURES = (-7.0, 7.0)


class HeldOut(NamedTuple):
    """Logits of pictures that the model did not train on. The weights sum to one."""

    logits: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    rows: np.ndarray | None = None  # Where they stand in the training split, if they are of it.

    def accuracy(self) -> float:
        return float(self.weights @ (self.logits.argmax(axis=1) == self.labels))

    def brier_score(self, temperature: float) -> float:
        """The mean squared distance between the probabilities and the truth. Lower is better."""
        return float(self.weights @ self.squared_errors(temperature))

    def squared_errors(self, temperature: float) -> np.ndarray:
        errors = scipy.special.softmax(self.logits / temperature, axis=1)
        errors[np.arange(len(errors)), self.labels] -= 1
        return np.square(errors).sum(axis=1)


def picture_weights(labels: np.ndarray, balanced: bool) -> np.ndarray:
    """Weights that sum to one: equal for each class, or else for each picture."""
    weights = 1 / np.bincount(labels)[labels] if balanced else np.ones(len(labels))
    return weights / weights.sum()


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
