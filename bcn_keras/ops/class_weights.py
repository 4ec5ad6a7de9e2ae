"""Per-class constants that the long-tail methods derive from the training counts N_c."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np
from numpy.typing import ArrayLike

from bcn_keras.common.errors import UserError

Counts = ArrayLike | Mapping[int, float]

# The weights are squared in the loss: past this they drown the cross-entropy in float32.
MAX_ADAPTIVE_WEIGHT = 1e4


def count_classes(labels: Iterable[Any], num_classes: int | None = None) -> np.ndarray:
    """Counts the pictures of each class.

    Args:
        labels: Integer or one-hot labels, or a finite `tf.data.Dataset` of them, of
            `(inputs, labels, ...)`, or of dicts with a `label`, batched or not.
        num_classes: The length of the result, for when the last classes have no picture.

    Example:
        >>> count_classes([0, 0, 2], num_classes=4).tolist()
        [2, 0, 1, 0]
    """
    if hasattr(labels, "as_numpy_iterator"):
        dataset: Any = labels
        if int(dataset.cardinality()) == -1:
            raise ValueError("`labels` repeats forever. Count the classes before `repeat()`.")
        if isinstance(dataset.element_spec, tuple):
            dataset = dataset.map(lambda *element: element[1])
        if isinstance(dataset.element_spec, dict):
            if not (keys := [key for key in ("label", "labels") if key in dataset.element_spec]):
                found = ", ".join(dataset.element_spec)
                raise ValueError(f"The dicts have no `label`, but: {found}. Map them to one.")
            dataset = dataset.map(lambda element: element[keys[0]])
        spec = dataset.element_spec
        # A vector of floats with a fixed length is one picture's one-hot row, not a batch.
        is_row = spec.dtype.is_floating and spec.shape.rank == 1 and spec.shape[0] is not None
        parts = (dataset.batch(4096) if is_row else dataset).as_numpy_iterator()
    else:
        parts = [keras.ops.convert_to_numpy(labels)]

    indices = [np.empty(0, np.int64)]
    for part in map(np.asarray, parts):
        if _is_one_hot(part):
            num_classes = num_classes or part.shape[-1]
            part = part.argmax(-1)
        indices.append(part.reshape(-1))
    flat = np.concatenate(indices)
    limit = num_classes or np.inf
    if flat.dtype.kind not in "iuf" or np.any((flat < 0) | (flat >= limit) | (flat % 1 != 0)):
        raise ValueError("`labels` must be whole numbers from 0 to `num_classes` - 1, or one-hot.")
    return np.bincount(flat.astype(np.int64), minlength=num_classes or 0)


def _is_one_hot(labels: np.ndarray) -> bool:
    return labels.ndim == 2 and labels.shape[1] > 1 and np.allclose(labels.sum(1), 1)


def checked_counts(class_counts: Counts) -> np.ndarray:
    """Returns the counts as a float vector, or raises a `ValueError` that says what is wrong."""
    if isinstance(class_counts, Mapping):
        class_counts = _in_order(class_counts)
    counts = np.asarray(class_counts, np.float64)
    if counts.ndim != 1 or not np.all(np.isfinite(counts) & (counts >= 0)) or not counts.any():
        raise ValueError(
            "`class_counts` must hold one count per class, none negative and not all zero. "
            f"Received: {counts}"
        )
    return counts


def _in_order(counts: Mapping[int, float]) -> list[float]:
    """Lists the counts by class number. A class that is left out has none, as in a `Counter`."""
    if odd := [key for key in counts if not isinstance(key, numbers.Real) or key < 0 or key % 1]:
        raise ValueError(
            f"The keys of `class_counts` must be the classes' numbers, from 0. Received: {odd[0]!r}"
        )
    return [counts.get(number, 0) for number in range(int(max(counts, default=-1)) + 1)]


def adaptive_weights(class_counts: Counts, tau: float = 0.1, weighting: str = "log") -> np.ndarray:
    """Returns the diagonal of BCN's adaptive matrix A: all ones when the classes are balanced.

    `log` is the paper's eq. 5, (log(N_c + 1) / log(μ + 1)) ^ (σ^τ), where μ and σ are the
    counts' mean and standard deviation. `power` is the authors' later (N_c / μ) ^ 0.5.
    """
    counts = checked_counts(class_counts)
    if weighting == "power":
        return np.sqrt(counts / counts.mean())
    with np.errstate(over="ignore"):
        weights = (np.log1p(counts) / np.log1p(counts.mean())) ** (counts.std() ** tau)
    if weights.max() > MAX_ADAPTIVE_WEIGHT:
        raise UserError(
            f"tau (τ) = {tau} gives the largest class a weight of {weights.max():.1e}, which "
            "would drown the cross-entropy. Lower it: the default is 0.1."
        )
    return weights


def log_prior(class_counts: Counts) -> np.ndarray:
    """Returns log(N_c / N). A class without pictures counts as having one."""
    counts = np.maximum(checked_counts(class_counts), 1)
    return np.log(counts / counts.sum())


def effective_number_weights(class_counts: Counts, beta: float) -> np.ndarray:
    """Returns (1 − β) / (1 − β^N_c), scaled to a mean of one (Cui et al. 2019)."""
    weights = (1 - beta) / (1 - beta ** np.maximum(checked_counts(class_counts), 1))
    return weights / weights.mean()


def ldam_margins(class_counts: Counts, max_margin: float) -> np.ndarray:
    """Returns margins in proportion to N_c^(-1/4), the largest `max_margin` (Cao et al. 2019)."""
    margins = np.maximum(checked_counts(class_counts), 1) ** -0.25
    return margins * max_margin / margins.max()
