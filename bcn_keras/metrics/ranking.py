"""From logits to the best few classes, so that pictures × classes are never held at once."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import scipy.special

from bcn_keras.errors import UserError


class Ranking(NamedTuple):
    """Each picture's best classes and their calibrated probabilities, both (pictures, k)."""

    classes: np.ndarray
    scores: np.ndarray


def rank(batches: Iterable[np.ndarray], temperature: float, top_k: int) -> Ranking:
    classes, scores = [], []
    for logits in batches:
        probabilities = scipy.special.softmax(require_finite(logits) / temperature, axis=1)
        best = np.argsort(-logits, axis=1, kind="stable")[:, :top_k]
        classes.append(best.copy())  # A view would keep every class's rank alive.
        scores.append(np.take_along_axis(probabilities, best, axis=1))
    return Ranking(np.concatenate(classes), np.concatenate(scores))


def require_finite(logits: np.ndarray) -> np.ndarray:
    if not np.isfinite(logits).all():
        raise UserError("The model's outputs are NaN or infinite. Lower --learning_rate.")
    return logits


def ranked_columns(top_k: int) -> list[str]:
    suffixes = ["", *(f"_{place}" for place in range(2, top_k + 1))]
    return [f"{column}{suffix}" for suffix in suffixes for column in ("label", "score")]


def ranked_cells(labels: Iterable[str], scores: Iterable[float]) -> list[str | float]:
    """What stands under `ranked_columns`."""
    return [cell for pair in zip(labels, map(float, scores), strict=True) for cell in pair]
