"""Low-rank bilinear scores, s_k = ‖V_k⁺ᵀZ‖²_F − ‖V_k⁻ᵀZ‖²_F, by three routes.

`reduced` is Z = PᵀX with the locations first, (batch, hw, m). `factors` is V, (K, m, r), whose
first r/2 columns are the positive half. Every route gives the same (batch, K) scores.
"""

import numpy as np
from keras import ops

from bcn_keras.ops import Tensor
from bcn_keras.ops.pooling import gram

# What writing one number of an intermediate tensor costs, in multiply-adds of a matrix product.
MEMORY_COST = 60


def _signs(factors: Tensor) -> Tensor:
    return ops.convert_to_tensor(np.repeat([1, -1], factors.shape[-1] // 2), factors.dtype)


def _columns(factors: Tensor) -> Tensor:
    """Returns the columns of every V_k as the rows of one (K·r, m) matrix."""
    return ops.reshape(ops.transpose(factors, (0, 2, 1)), (-1, factors.shape[1]))


def _signed_sum(energies: Tensor, factors: Tensor) -> Tensor:
    """Adds each class's positive energies and subtracts its negative ones."""
    classes, _, rank = factors.shape
    return ops.sum(ops.reshape(energies, (-1, classes, rank)) * _signs(factors), axis=-1)


def project_first(reduced: Tensor, factors: Tensor) -> Tensor:
    """Scores in order I: projects each location on V, then sums the squares."""
    projected = ops.einsum("bnm,jm->bnj", reduced, _columns(factors))
    return _signed_sum(ops.sum(ops.square(projected), axis=1), factors)


def pool_first(reduced: Tensor, factors: Tensor) -> Tensor:
    """Scores in order II: pools ZZᵀ, then takes vᵀZZᵀv for each column v."""
    columns = _columns(factors)
    projected = ops.einsum("bnm,jm->bnj", gram(reduced), columns)
    return _signed_sum(ops.sum(projected * ops.transpose(columns), axis=1), factors)


def expand_first(reduced: Tensor, factors: Tensor) -> Tensor:
    """Scores in order III: pools ZZᵀ, then takes its inner product with V diag(±1) Vᵀ."""
    classes, dim, _ = factors.shape
    classifiers = ops.einsum("kmr,knr->kmn", factors * _signs(factors), factors)
    pooled = ops.reshape(gram(reduced), (-1, dim * dim))
    return ops.einsum("bf,kf->bk", pooled, ops.reshape(classifiers, (classes, dim * dim)))


ORDERS = {"I": project_first, "II": pool_first, "III": expand_first}


def cheapest_order(batch: int, locations: int, classes: int, dim: int, rank: int) -> str:
    """Returns the order with the least arithmetic and memory traffic at these shapes."""
    pooling = batch * locations * dim * dim
    per_row = classes * rank * (dim + MEMORY_COST)
    costs = {
        "I": batch * locations * per_row,
        "II": pooling + batch * dim * per_row,
        "III": pooling + classes * dim * dim * (rank + batch + MEMORY_COST),
    }
    return min(costs, key=costs.__getitem__)


def factor_penalty(factors: Tensor) -> Tensor:
    """Returns ½ Σ_k (‖V⁺V⁺ᵀ‖² + ‖V⁻V⁻ᵀ‖² + ‖V⁺ᵀV⁻‖²), from the small Gram matrices VᵀV."""
    half = factors.shape[-1] // 2
    squared = ops.square(gram(factors))
    return 0.5 * (ops.sum(squared) - ops.sum(squared[:, half:, :half]))


def classifier_norms(projection: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Returns the Frobenius norm of each class's full classifier, P V_k diag(±1) V_kᵀ Pᵀ."""
    signs = np.repeat([1, -1], factors.shape[-1] // 2)
    grams = factors.transpose(0, 2, 1) @ (projection.T @ projection) @ factors
    return np.sqrt(np.maximum(np.einsum("kij,i,j->k", grams**2, signs, signs), 0))
