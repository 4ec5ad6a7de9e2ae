"""Low-rank factors of features or of full bilinear classifiers, in NumPy."""

from collections.abc import Iterable

import numpy as np


def second_moment_spectrum(maps: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the falling eigenvalues and the eigenvectors of the features' uncentred moment."""
    moment, count = np.float64(0), 0
    for batch in maps:
        local = batch.reshape(-1, batch.shape[-1])
        moment, count = moment + local.T @ local, count + len(local)
    if not count:
        raise ValueError("No feature maps were given.")
    values, vectors = np.linalg.eigh(moment / count)
    return np.maximum(values[::-1], 0), vectors[:, ::-1]


def signed_factors(classifiers: np.ndarray, rank: int) -> np.ndarray:
    """Returns U, (K, c, r), so that each (c, c) classifier W_k ≈ U_k⁺U_k⁺ᵀ − U_k⁻U_k⁻ᵀ.

    The halves are the r/2 largest and the r/2 most negative eigenpairs, in falling order of
    size, each scaled by √|eigenvalue|. A half with too few of its sign is filled with zeros.
    """
    half = min(rank // 2, classifiers.shape[-1])
    factors = np.zeros((*classifiers.shape[:2], 2, rank // 2), classifiers.dtype)
    for classifier, halves in zip(classifiers, factors, strict=True):
        values, vectors = np.linalg.eigh((classifier + classifier.T) / 2)
        halves[:, 0, :half] = (vectors * np.sqrt(np.maximum(values, 0)))[:, ::-1][:, :half]
        halves[:, 1, :half] = (vectors * np.sqrt(np.maximum(-values, 0)))[:, :half]
    return factors.reshape(*classifiers.shape[:2], rank)


def share_projection(factors: np.ndarray, reduced_dim: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the P (c, m) and V (K, m, r) that minimise Σ_k ‖U_k − PV_k‖²_F."""
    _, vectors = second_moment_spectrum([factors.transpose(0, 2, 1)])
    projection = vectors[:, :reduced_dim].astype(factors.dtype)
    return projection, projection.T @ factors


def co_decompose(
    classifiers: np.ndarray, rank: int = 8, reduced_dim: int = 100
) -> tuple[np.ndarray, np.ndarray]:
    """Turns full bilinear classifiers into the weights of a `LowRankBilinear` layer.

    Args:
        classifiers: W, (K, c, c), where class k scores ⟨W_k, XXᵀ⟩.
        rank: r, even. Nothing is lost at r = 2c and m = c.
        reduced_dim: m, at most c.

    Returns:
        `projection`, (c, m), and `factors`, (K, m, r).

    Example:
        >>> projection, factors = co_decompose(np.ones((200, 32, 32)), rank=8, reduced_dim=16)
    """
    if classifiers.ndim != 3 or classifiers.shape[1] != classifiers.shape[2]:
        raise ValueError(f"`classifiers` must have shape (K, c, c). Received: {classifiers.shape}")
    if rank < 2 or rank % 2 or not 0 < reduced_dim <= classifiers.shape[1]:
        raise ValueError(
            f"`rank` must be even and positive, and `reduced_dim` from 1 to "
            f"{classifiers.shape[1]}. Received: rank={rank}, reduced_dim={reduced_dim}"
        )
    return share_projection(signed_factors(classifiers, rank), reduced_dim)


def psnr(classifiers: np.ndarray, projection: np.ndarray, factors: np.ndarray) -> float:
    """Returns 10 log₁₀(max|W|² / MSE) between the symmetrised W and its low-rank form, in dB."""
    signs = np.repeat([1, -1], factors.shape[-1] // 2).astype(factors.dtype)
    peak = error = 0.0
    for classifier, full in zip(classifiers, projection @ factors, strict=True):
        symmetric = (classifier + classifier.T) / 2
        peak = max(peak, float(np.abs(symmetric).max()))
        error += float(np.mean(np.square(symmetric - (full * signs) @ full.T)))
    return float(10 * np.log10(peak**2 * len(factors) / error)) if error else np.inf
