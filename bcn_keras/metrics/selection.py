"""Choosing among models that were tested on the same pictures."""

from collections.abc import Sequence

import numpy as np


def is_clearly_better(errors: np.ndarray, rival: np.ndarray, weights: np.ndarray) -> bool:
    """Whether the mean of `errors` is below the rival's by more than one standard error."""
    gains = rival - errors
    mean = weights @ gains
    return bool(mean > np.linalg.norm(weights * (gains - mean)) + 1e-6)


def simplest_of_the_best(
    errors: Sequence[np.ndarray], costs: Sequence[float], weights: np.ndarray
) -> int:
    """The cheapest model that the best does not clearly beat (Breiman's one-standard-error rule).

    Args:
        errors: Each model's loss on each picture.
        costs: Each model's. Among equal costs the lower loss wins.
        weights: Each picture's. They sum to one.
    """
    means = [weights @ each for each in errors]
    best = errors[int(np.argmin(means))]
    tied = [i for i, each in enumerate(errors) if not is_clearly_better(best, each, weights)]
    return min(tied, key=lambda i: (costs[i], means[i]))
