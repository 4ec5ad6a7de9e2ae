"""Confusion energies: penalties that keep a batch's predictions from growing too sure."""

from keras import ops

from bcn_keras.ops import Tensor


def batch_confusion(probabilities: Tensor, weights: Tensor, norm: str = "trace") -> Tensor:
    """Returns the Batch Confusion Norm, divided by the batch size M.

    `trace` is the paper's eq. 6, the nuclear norm of PᵀAᵀAP. That matrix is positive
    semidefinite, so the norm is its trace, Σ_i Σ_c (a_c · p_ic)², and needs no SVD.
    `nuclear` is eq. 3, the sum of the singular values of AP.

    Args:
        probabilities: Softmax outputs, (M, C).
        weights: The diagonal of A, (C,).
        norm: `trace` or `nuclear`.
    """
    weighted = probabilities * weights
    # A replica may get no picture of a last, small batch.
    batch_size = ops.maximum(ops.cast(ops.shape(weighted)[0], weighted.dtype), 1.0)
    if norm == "trace":
        return ops.sum(ops.square(weighted)) / batch_size
    singular_values = ops.linalg.svd(weighted, full_matrices=False, compute_uv=False)
    return ops.sum(singular_values) / batch_size


def pairwise_confusion(targets: Tensor, probabilities: Tensor) -> Tensor:
    """Returns the mean ‖p_i − p_j‖² over pairs from the batch's two halves (Dubey et al. 2018).

    A pair with equal labels counts as zero, and an odd batch's last picture has no partner.

    Args:
        targets: One-hot or soft labels, (M, C). A pair counts by the chance that they differ.
        probabilities: Softmax outputs, (M, C).
    """
    half = ops.shape(probabilities)[0] // 2
    gaps = ops.sum(ops.square(probabilities[:half] - probabilities[half : 2 * half]), axis=-1)
    differ = 1 - ops.sum(targets[:half] * targets[half : 2 * half], axis=-1)
    return ops.sum(gaps * differ) / ops.maximum(ops.cast(half, gaps.dtype), 1.0)
