"""Per-picture losses. `targets` and `logits` are (batch, classes), and the result is (batch,).

A row of `targets` is a distribution over the classes, and each loss is its mean under that. So a
label that mixup made of two gives just that mixture of their losses.
"""

from keras import ops

from bcn_keras.ops import Tensor
from bcn_keras.ops.normalization import EPSILON


def as_targets(labels: Tensor, logits: Tensor) -> Tensor:
    """Turns integer labels into one-hot rows, or NaN where out of range. Rows stay as they are."""
    if len(labels.shape) == 2 and labels.shape[-1] == logits.shape[-1]:
        return ops.cast(labels, logits.dtype)
    labels = ops.cast(ops.reshape(labels, (-1,)), "int32")
    rows = ops.one_hot(labels, logits.shape[-1], dtype=logits.dtype)
    return rows / ops.sum(rows, axis=-1, keepdims=True)


def smoothed(targets: Tensor, amount: float) -> Tensor:
    """Returns the targets after label smoothing by ε = `amount`: (1 − ε) · t + ε / C."""
    return (1 - amount) * targets + amount / targets.shape[-1] if amount else targets


def cross_entropy(targets: Tensor, logits: Tensor) -> Tensor:
    """Returns the softmax cross-entropy, −Σ_c t_c · log p_c."""
    return -ops.sum(targets * ops.log_softmax(logits), axis=-1)


def focal(targets: Tensor, logits: Tensor, gamma: float) -> Tensor:
    """Returns the focal loss on the softmax, −Σ_c t_c · (1 − p_c)^γ · log p_c."""
    misses = ops.maximum(-ops.expm1(ops.log_softmax(logits)), EPSILON)
    return cross_entropy(targets * ops.power(misses, gamma), logits)


def margin_cross_entropy(targets: Tensor, logits: Tensor, margins: Tensor) -> Tensor:
    """Returns Σ_c t_c · (the cross-entropy of class c, with `margins[c]` taken off its logit)."""
    logs = ops.log_softmax(logits)
    is_top = ops.one_hot(ops.argmax(logits, axis=-1), logits.shape[-1]) > 0
    # log(1 − p_c). For the top class p_c may round to one, so there the others are added up.
    others = ops.where(is_top, -1e30, logs)
    rests = ops.where(is_top, ops.logsumexp(others, -1, keepdims=True), ops.log1p(-ops.exp(others)))
    return ops.sum(targets * ops.softplus(rests - logs + margins), axis=-1)


def one_vs_all_hinge(targets: Tensor, logits: Tensor) -> Tensor:
    """Returns Σ_k max(0, 1 − y_k · s_k), where y_k is 1 with probability t_k, and otherwise −1."""
    return ops.sum(targets * ops.relu(1 - logits) + (1 - targets) * ops.relu(1 + logits), axis=-1)
