"""The paired test by which every choice between two models is made.

Both models answer the same held-out pictures, and each picture's two losses are compared. That
cancels most of the luck of which pictures those are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

ROUNDING_ERROR = 1e-6


class Lead(NamedTuple):
    """The amount by which a model's mean loss must lie below its rival's.

    Attributes:
        standard_errors: The lead in standard errors of the difference. A negative number asks
            only whether the model may be ahead, given the noise.
        margin: A further lead, in the loss's own unit.
    """

    standard_errors: float
    margin: float = 0.0


ANY_LEAD = Lead(standard_errors=0.0)
CLEAR_LEAD = Lead(standard_errors=1.0)


def has_lead(losses: np.ndarray, rival_losses: np.ndarray, weights: np.ndarray, lead: Lead) -> bool:
    """Returns whether a model's mean loss is below its rival's by more than the `lead`.

    Args:
        losses: The model's loss on each picture.
        rival_losses: The rival's, on the same pictures.
        weights: Each picture's weight. They sum to one.
        lead: The lead that the model needs.
    """
    gains = rival_losses - losses
    mean_gain = float(weights @ gains)
    standard_error = float(np.linalg.norm(weights * (gains - mean_gain)))
    return mean_gain > lead.standard_errors * standard_error + lead.margin + ROUNDING_ERROR


def simplest_of_the_best(
    losses: Sequence[np.ndarray], costs: Sequence[float], weights: np.ndarray
) -> int:
    """Returns the index of the cheapest model that the best does not clearly beat.

    This is Breiman's one-standard-error rule.

    Args:
        losses: Each model's loss on each picture.
        costs: Each model's cost. Among equal costs the lower loss wins.
        weights: Each picture's weight. They sum to one.
    """
    means = [weights @ model_losses for model_losses in losses]
    best = losses[int(np.argmin(means))]
    tied = [i for i in range(len(losses)) if not has_lead(best, losses[i], weights, CLEAR_LEAD)]
    return min(tied, key=lambda i: (costs[i], means[i]))
