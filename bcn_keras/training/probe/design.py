"""The fixed expansion of a picture's descriptors in which a head is linear."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import numpy as np
import scipy.linalg

from bcn_keras.dataset.table import random_rows
from bcn_keras.layers.low_rank_bilinear import LowRankBilinear
from bcn_keras.models.classifier import BLOCK_VECTORS, SCORERS, Classifier
from bcn_keras.models.heads import Shares
from bcn_keras.models.solvers import Linear
from bcn_keras.ops.decomposition import second_moment_spectrum, signed_factors

SAMPLE = 256  # Pictures that settle the projection, and the centre and scale of each part.
BLOCK = 1024  # Rows held at once when the design is streamed.
FLOOR = 0.01  # Of the mean variance. It keeps a channel that hardly varies from being blown up.
JITTER = 1e-3  # Keeps the kernel positive definite, through copies of a picture and rounding.

Parts = dict[str, np.ndarray]
DescriptorReader = Callable[
    [np.ndarray], Iterable[Parts]
]  # The descriptors of these rows, in batches.


class SecondOrder:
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


@dataclasses.dataclass(frozen=True)
class Design:
    """A row holds each vector, and the second-order pooling of each set of local features.

    Each part is centred and scaled to a mean squared length of one, so that one L2 penalty and
    one share mean the same on every backbone.
    """

    read: DescriptorReader
    bilinear: dict[str, SecondOrder]
    centres: Parts
    scales: Parts

    @classmethod
    def fit(cls, read: DescriptorReader, num_rows: int, reduced_dim: int, seed: int) -> Self:
        sample = list(read(random_rows(num_rows, SAMPLE, seed)))
        design = cls(read, {}, {}, {})
        for name, first in sample[0].items():
            if first.ndim > 2:
                design.bilinear[name] = SecondOrder((batch[name] for batch in sample), reduced_dim)
            part = np.concatenate([design._expand(batch, name) for batch in sample])
            design.centres[name] = part.mean(axis=0)
            design.scales[name] = _scales(part.var(axis=0), each_apart=name in BLOCK_VECTORS)
        return design

    def over(self, read: DescriptorReader) -> Self:
        """The same expansion of other pictures, of another view, or of fewer parts."""
        return dataclasses.replace(self, read=read)

    def load(self, rows: np.ndarray, names: Iterable[str]) -> Parts:
        parts = {name: np.empty((len(rows), len(self.centres[name])), np.float32) for name in names}
        filled = 0
        for batch in self.read(rows):
            for name, whole in parts.items():
                part = self._expand(batch, name)
                whole[filled : filled + len(part)] = (part - self.centres[name]) / self.scales[name]
            filled += len(part)
        return parts

    def blocks(self, rows: np.ndarray, shares: Shares) -> Iterator[np.ndarray]:
        """The design matrix of `rows`, a block at a time."""
        for start in range(0, len(rows), BLOCK):
            yield weighted(self.load(rows[start : start + BLOCK], shares), shares)

    def install(self, classifier: Classifier, shares: Shares, fit: Linear) -> None:
        """Makes the classifier's logits `fit(weighted(row, shares))`, as far as its rank allows."""
        bias = fit.bias
        for name, part in self._by_part(fit.weights, shares):
            part = part * (shares[name] ** 0.5 / self.scales[name][:, None])
            layer = classifier.scorer.get_layer(SCORERS[name])
            if name in self.bilinear:
                offset = self.bilinear[name].install(layer, part, self.centres[name])
            else:
                layer.kernel.assign(part)
                offset = self.centres[name] @ part
            layer.bias.assign(bias - offset)
            bias = np.zeros_like(bias)

    def at_rank(self, fit: Linear, shares: Shares, rank: int) -> Linear:
        """What `install` keeps of a fit."""
        parts = [
            self.bilinear[name].at_rank(part, rank) if name in self.bilinear else part
            for name, part in self._by_part(fit.weights, shares)
        ]
        return Linear(np.concatenate(parts), fit.bias)

    def _by_part(self, weights: np.ndarray, shares: Shares) -> Iterator[tuple[str, np.ndarray]]:
        sizes = [len(self.centres[name]) for name in shares]
        return zip(shares, np.split(weights, np.cumsum(sizes)[:-1]), strict=True)

    def _expand(self, batch: Parts, name: str) -> np.ndarray:
        return self.bilinear[name](batch[name]) if name in self.bilinear else batch[name]


def _scales(variances: np.ndarray, each_apart: bool) -> np.ndarray:
    """Of a part's columns. In a middle block a few channels would drown the others."""
    shared = variances.mean() or 1 / len(variances)
    own = variances + FLOOR * shared if each_apart else np.full_like(variances, shared)
    return np.sqrt(len(variances) * own)


def weighted(parts: Parts, shares: Shares) -> np.ndarray:
    return np.concatenate([shares[name] ** 0.5 * parts[name] for name in shares], axis=1)


@dataclasses.dataclass(frozen=True)
class Loaded:
    """Design rows in memory, with each part's matrix of inner products."""

    parts: Parts
    kernels: Parts

    @classmethod
    def of(cls, parts: Parts) -> "Loaded":
        return cls(parts, {name: part @ part.T for name, part in parts.items()})

    def take(self, rows: np.ndarray) -> "Loaded":
        kernels = {name: kernel[np.ix_(rows, rows)] for name, kernel in self.kernels.items()}
        return Loaded({name: part[rows] for name, part in self.parts.items()}, kernels)

    def kernel(self, shares: Shares) -> np.ndarray:
        """The inner products of the design's rows."""
        kernel = np.zeros_like(next(iter(self.kernels.values())), np.float64)
        for name, share in shares.items():
            kernel += share * self.kernels[name]
        kernel[np.diag_indices_from(kernel)] += JITTER
        return kernel

    def coordinates(self, shares: Shares) -> np.ndarray:
        """Rows with the design's inner products, in no more columns than there are rows."""
        if not self.is_wide(shares):
            return weighted(self.parts, shares)
        root = scipy.linalg.cholesky(self.kernel(shares), lower=True, overwrite_a=True)
        return root.astype(np.float32)

    def design_weights(
        self, shares: Shares, coordinates: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Weights on the design's own columns that score as `weights` do on `coordinates`."""
        if not self.is_wide(shares):
            return weights
        dual = scipy.linalg.solve_triangular(coordinates, weights, lower=True, trans="T")
        return np.concatenate(
            [share**0.5 * self.parts[name].T @ dual for name, share in shares.items()]
        )

    def is_wide(self, shares: Shares) -> bool:
        rows = len(next(iter(self.parts.values())))
        return sum(self.parts[name].shape[1] for name in shares) > rows
