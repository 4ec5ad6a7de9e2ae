"""Orderless poolings of local features. `local` is (batch, locations, channels)."""

import numpy as np
from keras import ops

from bcn_keras.ops import Tensor
from bcn_keras.ops.normalization import EPSILON


def flatten_locations(maps: Tensor) -> Tensor:
    """Reshapes (batch, h, w, c) to (batch, hw, c). Features that are flat already pass through."""
    *grid, channels = maps.shape[1:]
    if None in grid:
        return ops.reshape(maps, (ops.shape(maps)[0], -1, channels))
    return ops.reshape(maps, (-1, int(np.prod(grid)), channels))


def gram(local: Tensor) -> Tensor:
    """Returns the sum of outer products over the locations, (batch, c, c)."""
    return ops.einsum("bnc,bnd->bcd", local, local)


def random_maclaurin(local: Tensor, signs: Tensor) -> Tensor:
    """Returns Σ (W₁ᵀx) ⊙ (W₂ᵀx) / √d, for ±1 matrices `signs`, (2, c, d)."""
    product = ops.matmul(local, signs[0]) * ops.matmul(local, signs[1])
    return ops.sum(product, axis=1) * signs.shape[-1] ** -0.5


def tensor_sketch(local: Tensor, hashes: Tensor, signs: Tensor, dim: int) -> Tensor:
    """Returns the sum over locations of the circular convolution of two count sketches.

    `hashes` and `signs`, both (2, c), give each channel's bucket and sign in each sketch.
    """

    def spectrum(which: int) -> tuple[Tensor, Tensor]:
        by_channel = ops.transpose(local * signs[which], (2, 0, 1))
        buckets = ops.segment_sum(by_channel, hashes[which], num_segments=dim)
        return ops.rfft(ops.transpose(buckets, (1, 2, 0)), fft_length=dim)

    (a, b), (c, d) = spectrum(0), spectrum(1)
    # The transform is linear, so the sum comes first and one inverse serves each picture.
    return ops.irfft((ops.sum(a * c - b * d, 1), ops.sum(a * d + b * c, 1)), fft_length=dim)


def covariance_root(local: Tensor, steps: int) -> Tensor:
    """Returns the centred covariance's square root, by Newton-Schulz steps (Li et al. 2018)."""
    centred = local - ops.mean(local, axis=1, keepdims=True)
    covariance = gram(centred) / ops.cast(ops.shape(local)[1], local.dtype)
    identity = ops.eye(local.shape[-1], dtype=local.dtype)
    trace = ops.maximum(ops.sum(covariance * identity, axis=(1, 2), keepdims=True), EPSILON)
    # The first step starts from an inverse root of I, which saves it two products.
    inverse_root = 1.5 * identity - 0.5 * covariance / trace
    root = ops.matmul(covariance / trace, inverse_root)
    for step in range(2, steps + 1):
        correction = 1.5 * identity - 0.5 * ops.matmul(inverse_root, root)
        root = ops.matmul(root, correction)
        if step < steps:
            inverse_root = ops.matmul(correction, inverse_root)
    return root * ops.sqrt(trace)


def upper_triangle(matrices: Tensor) -> Tensor:
    """Returns the upper triangles of (batch, c, c) matrices row by row, (batch, c(c + 1)/2)."""
    size = matrices.shape[-1]
    kept = np.ravel_multi_index(np.triu_indices(size), (size, size))
    return ops.take(ops.reshape(matrices, (-1, size * size)), kept, axis=1)


def fisher_vector(local: Tensor, priors: Tensor, means: Tensor, variances: Tensor) -> Tensor:
    """Returns the mean terms, then the variance terms, of a diagonal mixture: (batch, 2Gc).

    The Gaussians' `priors` are (G,), and their `means` and `variances` are (G, c). The squares are
    expanded into moments, so that no (batch, locations, G, c) tensor is ever made.
    """
    squares = ops.square(local)
    distances = (
        ops.einsum("bnc,gc->bng", squares, 1 / variances)
        - 2 * ops.einsum("bnc,gc->bng", local, means / variances)
        + ops.sum(ops.square(means) / variances + ops.log(variances), axis=-1)
    )
    shares = ops.softmax(ops.log(priors) - 0.5 * distances)
    shares = shares / ops.cast(ops.shape(local)[1], local.dtype)
    zeroth = ops.sum(shares, axis=1)[..., None]
    first = ops.einsum("bng,bnc->bgc", shares, local)
    second = ops.einsum("bng,bnc->bgc", shares, squares)

    mean_terms = (first - means * zeroth) * ops.rsqrt(variances * priors[:, None])
    spread = (second - 2 * means * first + ops.square(means) * zeroth) / variances
    variance_terms = (spread - zeroth) * ops.rsqrt(2 * priors[:, None])
    terms = ops.concatenate([mean_terms, variance_terms], axis=1)
    return ops.reshape(terms, (-1, 2 * means.shape[0] * means.shape[1]))
