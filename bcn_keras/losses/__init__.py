"""Keras losses for long-tailed classes.

Each takes labels, (batch,) integers or (batch, classes) one-hot or soft rows, and (batch, classes)
logits. Under a soft label, as mixup makes, it is the mean of its classes' losses.
"""

from bcn_keras.losses.class_balanced_focal import ClassBalancedFocal
from bcn_keras.losses.ldam import LDAM
from bcn_keras.losses.logit_adjusted import LogitAdjusted
from bcn_keras.losses.one_vs_all_hinge import OneVsAllHinge
from bcn_keras.losses.pairwise_confusion import PairwiseConfusion

__all__ = ["LDAM", "ClassBalancedFocal", "LogitAdjusted", "OneVsAllHinge", "PairwiseConfusion"]
