"""Per-picture losses. `labels` is (batch,) integers, and `logits` is (batch, classes)."""

from keras import ops

from bcn_keras.ops import Tensor
from bcn_keras.ops.normalization import EPSILON


def one_hot_like(labels: Tensor, logits: Tensor) -> Tensor:
    return ops.one_hot(labels, logits.shape[-1], dtype=logits.dtype)


def cross_entropy(labels: Tensor, logits: Tensor) -> Tensor:
    """−log p_y."""
    return ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)


def focal(labels: Tensor, logits: Tensor, gamma: float) -> Tensor:
    """−(1 − p_y)^γ · log p_y, on the softmax."""
    entropy = cross_entropy(labels, logits)
    return ops.power(ops.maximum(-ops.expm1(-entropy), EPSILON), gamma) * entropy


def one_vs_all_hinge(labels: Tensor, logits: Tensor) -> Tensor:
    """Σ_k max(0, 1 − y_k · s_k), where y_k is 1 for the true class and −1 for the others."""
    return ops.sum(ops.relu(1 - (2 * one_hot_like(labels, logits) - 1) * logits), axis=-1)
