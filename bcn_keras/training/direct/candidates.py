"""Fitting candidates: settings that differ in their head, solver, loss and penalties."""

from collections.abc import Iterable, Sequence

import numpy as np

from bcn_keras.ops.class_weights import adaptive_weights, log_prior
from bcn_keras.training.direct import solvers
from bcn_keras.training.direct.design import Shares
from bcn_keras.training.settings import ObjectiveSettings, TrainSettings


def shares_of(candidate: TrainSettings) -> Shares:
    """The weight of each part of the design."""
    model = candidate.model
    if not model.is_low_rank:
        return {"vector": 1.0}
    vector = {"vector": candidate.direct.token_share} if model.head == "fused" else {}
    return vector | dict.fromkeys(model.maps, (1 - sum(vector.values())) / len(model.maps))


def fit_all(
    candidates: Sequence[TrainSettings],
    blocks: Iterable[np.ndarray],
    labels: np.ndarray,
    num_classes: int,
) -> list[solvers.Linear]:
    """Fits candidates that have one design matrix and one solver, sharing what work they can."""
    if candidates[0].direct.start == "ridge":
        return solvers.ridge(blocks, labels, num_classes, [c.direct.l2 for c in candidates])
    counts = np.bincount(labels, minlength=num_classes)
    problems = [(_softmax_loss(c.objective, counts), c.direct.l2) for c in candidates]
    return solvers.softmax(np.concatenate(list(blocks)), labels, problems)


def _softmax_loss(settings: ObjectiveSettings, counts: np.ndarray) -> solvers.SoftmaxLoss:
    offsets = log_prior(counts) * (settings.loss == "logit_adjusted")
    confusion = np.full(len(counts), settings.bcn_strength * (settings.regularizer == "bcn"))
    if settings.regularizer == "bcn" and settings.bcn_weighting != "identity":
        confusion *= adaptive_weights(counts, settings.bcn_tau, settings.bcn_weighting) ** 2
    return solvers.SoftmaxLoss(offsets.astype(np.float32), confusion.astype(np.float32))
