"""Second-order pooling as a fixed expansion, and the way back to a `LowRankBilinear` layer."""

from collections.abc import Iterable

import numpy as np

from bcn_keras.layers import LowRankBilinear
from bcn_keras.ops.decomposition import second_moment_spectrum, signed_factors


class Bilinear:
    """The upper triangle of ZZᵀ, where Z = PᵀX and P holds the sample's principal directions."""

    def __init__(self, sample: Iterable[np.ndarray], reduced_dim: int) -> None:
        _, vectors = second_moment_spectrum(sample)
        self.projection = vectors[:, :reduced_dim].astype(np.float32)
        self.size = self.projection.shape[1]
        self.triangle = np.triu_indices(self.size)
        # Off the diagonal an entry stands for two, which keeps inner products as they were.
        self.doubling = np.where(np.equal(*self.triangle), 1, 2**0.5).astype(np.float32)

    def __call__(self, maps: np.ndarray) -> np.ndarray:
        reduced = maps.reshape(-1, maps.shape[-1]) @ self.projection
        pictures = reduced.reshape(len(maps), -1, self.size)
        return np.stack([(z.T @ z)[self.triangle] for z in pictures]) * self.doubling

    def install(self, layer: LowRankBilinear, weights: np.ndarray, at: np.ndarray) -> np.ndarray:
        """Cuts a linear classifier to the layer's rank, and gives what it then scores `at`."""
        factors = self._factors(weights, layer.rank)
        unused = layer.reduced_dim - self.size
        layer.projection.assign(np.pad(self.projection, ((0, 0), (0, unused))))
        layer.factors.assign(np.pad(factors, ((0, 0), (0, unused), (0, 0))))
        energies = (self._unpack(at) @ factors * factors).sum(axis=1)
        return energies @ np.repeat([1, -1], layer.rank // 2)

    def at_rank(self, weights: np.ndarray, rank: int) -> np.ndarray:
        signs = np.repeat([1, -1], rank // 2).astype(np.float32)
        cut = [((v * signs) @ v.T)[self.triangle] for v in self._factors(weights, rank)]
        return (np.stack(cut) * self.doubling).T

    def _factors(self, weights: np.ndarray, rank: int) -> np.ndarray:
        columns = weights.T.astype(np.float32)
        return np.concatenate([signed_factors(self._unpack(each)[None], rank) for each in columns])

    def _unpack(self, packed: np.ndarray) -> np.ndarray:
        matrix = np.empty((self.size, self.size), np.float32)
        matrix[self.triangle] = matrix.T[self.triangle] = packed / self.doubling
        return matrix
