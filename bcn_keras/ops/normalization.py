"""Roots and norms whose gradients stay finite at zero."""

from keras import ops

from bcn_keras.ops import Tensor

EPSILON = 1e-12


def signed_sqrt(x: Tensor) -> Tensor:
    """Returns sign(x) · √|x|, with a gradient of zero at zero."""
    return ops.sign(x) * ops.sqrt(ops.maximum(ops.abs(x), EPSILON))


def l2_normalize(x: Tensor, axis: int | tuple[int, ...] = -1) -> Tensor:
    """Returns x / ‖x‖ over `axis`. Zero stays zero."""
    return x * ops.rsqrt(ops.maximum(ops.sum(ops.square(x), axis, keepdims=True), EPSILON))


def root_l2_normalize(x: Tensor, axis: int | tuple[int, ...] = -1) -> Tensor:
    """Takes the signed root, then scales to unit length: the usual end of an orderless pooling."""
    return l2_normalize(signed_sqrt(x), axis)


def euclidean_norm(x: Tensor) -> Tensor:
    """Returns ‖x‖₂ of a whole tensor, with a gradient of zero at zero."""
    squared = ops.sum(ops.square(x))
    nonzero = squared > 0
    # The inner `where` keeps the root's infinite slope out of the backward pass.
    return ops.where(nonzero, ops.sqrt(ops.where(nonzero, squared, 1.0)), 0.0)
