"""One way to fit a head, and fitting many at once."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from bcn_keras.finetune.settings import ObjectiveSettings
from bcn_keras.models.classifier import LINEAR
from bcn_keras.ops.class_weights import adaptive_weights, log_prior
from bcn_keras.probe import solvers
from bcn_keras.probe.design import Shares
from bcn_keras.probe.savepoints import Savepoint


class Candidate(NamedTuple):
    """A head and how to fit it.

    Attributes:
        flags: Those that tell it from the other candidates.
        shares: The weight of each part of the design that it reads.
        solver: `ridge` or `lbfgs`.
        l2: The penalty on its weights.
        objective: What `lbfgs` minimises.
        names_weights: The multiples of the names' cosines to try adding to its logits.
    """

    flags: dict[str, Any]
    shares: Shares
    solver: str
    l2: float
    objective: ObjectiveSettings
    names_weights: tuple[float, ...] = (0.0,)

    @property
    def second_order_parts(self) -> int:
        return len(self.shares.keys() - LINEAR.keys())


def fit_all(
    candidates: Sequence[Candidate],
    blocks: Iterable[np.ndarray],
    labels: np.ndarray,
    num_classes: int,
    savepoint: Savepoint | None = None,
) -> list[solvers.Linear]:
    """Fits candidates that have one design matrix and one solver, sharing what work they can."""
    if candidates[0].solver == "ridge":
        return solvers.ridge(blocks, labels, num_classes, [c.l2 for c in candidates], savepoint)
    counts = np.bincount(labels, minlength=num_classes)
    problems = [(softmax_loss(c.objective, counts), c.l2) for c in candidates]
    return solvers.softmax(np.concatenate(list(blocks)), labels, problems, savepoint)


def softmax_loss(settings: ObjectiveSettings, counts: np.ndarray) -> solvers.SoftmaxLoss:
    """`finetune.objective.Objective` in NumPy. A test holds both to one value and gradient."""
    offsets = log_prior(counts) * (settings.loss == "logit_adjusted")
    confusion = np.full(len(counts), settings.bcn_strength * (settings.regularizer == "bcn"))
    if settings.regularizer == "bcn" and settings.bcn_weighting != "identity":
        confusion *= adaptive_weights(counts, settings.bcn_tau, settings.bcn_weighting) ** 2
    return solvers.SoftmaxLoss(offsets.astype(np.float32), confusion.astype(np.float32))
