"""The loss of a batch: a per-picture loss, class weights, and a confusion regulariser."""

from collections.abc import Callable

import keras
import numpy as np
from keras import ops

from bcn_keras import losses
from bcn_keras.finetune.settings import LossName, ObjectiveSettings
from bcn_keras.layers import BCNRegularizer
from bcn_keras.ops import Tensor
from bcn_keras.ops.class_weights import effective_number_weights
from bcn_keras.ops.classification import as_targets, cross_entropy, smoothed
from bcn_keras.ops.confusion import pairwise_confusion

PerPicture = Callable[[Tensor, Tensor], Tensor]

LOSSES: dict[LossName, Callable[[np.ndarray, ObjectiveSettings], PerPicture]] = {
    "cross_entropy": lambda counts, s: cross_entropy,
    "logit_adjusted": lambda counts, s: losses.LogitAdjusted(counts).per_picture,
    "cb_focal": lambda counts, s: (
        losses.ClassBalancedFocal(counts, s.cb_beta, s.focal_gamma).per_picture
    ),
    "ldam": lambda counts, s: losses.LDAM(counts, s.ldam_margin).per_picture,
    "hinge": lambda counts, s: losses.OneVsAllHinge().per_picture,
}


class Objective(keras.Layer):
    """Gives one replica's mean loss. It is a layer so that it can own BCN's learned Â."""

    def __init__(self, settings: ObjectiveSettings, class_counts: np.ndarray) -> None:
        super().__init__(dtype="float32")
        self.per_picture = LOSSES[settings.loss](class_counts, settings)
        self.scale = settings.scale
        self.smoothing = settings.label_smoothing
        self.class_weights = effective_number_weights(class_counts, settings.cb_beta)
        self.pc_strength = settings.pc_strength if settings.regularizer == "pc" else 0.0
        self.bcn = build_bcn(settings, class_counts) if settings.regularizer == "bcn" else None
        if self.bcn:
            self.bcn.build((None, len(class_counts)))
        self.built = True

    def call(self, labels: Tensor, logits: Tensor, reweight: Tensor) -> Tensor:
        targets = as_targets(labels, logits)
        weights = ops.sum(targets * self.class_weights.astype("float32"), axis=-1)
        weights = ops.where(reweight, weights / ops.mean(weights), 1.0)
        loss = ops.mean(weights * self.per_picture(smoothed(targets, self.smoothing), logits))
        if self.pc_strength:
            loss += self.pc_strength * pairwise_confusion(targets, ops.softmax(logits))
        if self.bcn:
            self.bcn(logits, training=True)  # Its term joins `self.losses`.
        return self.scale * loss


def build_bcn(settings: ObjectiveSettings, class_counts: np.ndarray) -> BCNRegularizer:
    is_identity = settings.bcn_weighting == "identity"
    return BCNRegularizer(
        None if is_identity else class_counts,
        strength=settings.scale * settings.bcn_strength,
        tau=settings.bcn_tau,
        eta=settings.bcn_eta,
        learnable=settings.bcn_learnable,
        weighting="log" if is_identity else settings.bcn_weighting,
        norm=settings.bcn_norm,
        squared_anchor=settings.bcn_squared_anchor,
    )
