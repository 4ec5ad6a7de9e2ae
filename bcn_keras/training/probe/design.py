"""The design matrix: the fixed expansion of a picture's descriptors in which a head is linear.

A descriptor is one output of a head's pooling: a vector, or a set of local features. Each gives
one part of a picture's row.
"""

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

SAMPLE_SIZE = 256  # Pictures that settle the projection, and the centre and scale of each part.
BLOCK_ROWS = 1024  # Held at once when the design is streamed.
# Of the mean variance. It keeps a channel that hardly varies from being blown up.
VARIANCE_FLOOR = 0.01
JITTER = 1e-3  # Keeps the kernel positive definite, through copies of a picture and rounding.

Parts = dict[str, np.ndarray]  # An array for each descriptor, by its name.
DescriptorReader = Callable[[np.ndarray], Iterable[Parts]]  # Gives some rows' descriptors, batched.


class SecondOrder:
    """Expands local features X into the upper triangle of ZZᵀ, where Z = PᵀX.

    P holds the `reduced_dim` principal directions of the local features in `sample`.
    """

    def __init__(self, sample: Iterable[np.ndarray], reduced_dim: int) -> None:
        _, directions = second_moment_spectrum(sample)
        self.projection = directions[:, :reduced_dim].astype(np.float32)
        self.size = self.projection.shape[1]
        self.triangle = np.triu_indices(self.size)
        # Off the diagonal an entry stands for two, which keeps inner products as they were.
        self.doubling = np.where(np.equal(*self.triangle), 1, 2**0.5).astype(np.float32)

    def __call__(self, maps: np.ndarray) -> np.ndarray:
        reduced = maps.reshape(-1, maps.shape[-1]) @ self.projection
        pictures = reduced.reshape(len(maps), -1, self.size)
        return np.stack([(z.T @ z)[self.triangle] for z in pictures]) * self.doubling

    def install(
        self, layer: LowRankBilinear, weights: np.ndarray, centre: np.ndarray
    ) -> np.ndarray:
        """Cuts linear `weights` on the triangle to the layer's rank, and assigns them to the layer.

        Returns:
            The layer's score of each class for the triangle `centre`, which its bias must undo.
        """
        factors = self._factors(weights, layer.rank)
        unused = layer.reduced_dim - self.size
        layer.projection.assign(np.pad(self.projection, ((0, 0), (0, unused))))
        layer.factors.assign(np.pad(factors, ((0, 0), (0, unused), (0, 0))))
        energies = (self._as_matrix(centre) @ factors * factors).sum(axis=1)
        return energies @ np.repeat([1, -1], layer.rank // 2)

    def at_rank(self, weights: np.ndarray, rank: int) -> np.ndarray:
        """Returns the linear weights on the triangle that are left after a cut to `rank`."""
        signs = np.repeat([1, -1], rank // 2).astype(np.float32)
        cut = [((v * signs) @ v.T)[self.triangle] for v in self._factors(weights, rank)]
        return (np.stack(cut) * self.doubling).T

    def _factors(self, weights: np.ndarray, rank: int) -> np.ndarray:
        """Decomposes each class's weights into `rank` factors, half positive and half negative."""
        matrices = map(self._as_matrix, weights.T.astype(np.float32))
        return np.concatenate([signed_factors(matrix[None], rank) for matrix in matrices])

    def _as_matrix(self, triangle: np.ndarray) -> np.ndarray:
        matrix = np.empty((self.size, self.size), np.float32)
        matrix[self.triangle] = matrix.T[self.triangle] = triangle / self.doubling
        return matrix


@dataclasses.dataclass(frozen=True)
class Design:
    """Computes the design matrix's rows: vectors as they are, and local features in second order.

    Each part is centred and scaled to a mean squared length of one, so that one L2 penalty and
    one share mean the same on every backbone.

    Attributes:
        read: Reads the pictures' descriptors.
        bilinear: The expansion of each descriptor that is a set of local features.
        centres: Each part's mean.
        scales: What each part's columns are divided by.
    """

    read: DescriptorReader
    bilinear: dict[str, SecondOrder]
    centres: Parts
    scales: Parts

    @classmethod
    def fit(cls, read: DescriptorReader, num_rows: int, reduced_dim: int, seed: int) -> Self:
        """Fits the projections, the centres and the scales to a sample of the rows."""
        sample = list(read(random_rows(num_rows, SAMPLE_SIZE, seed)))
        design = cls(read, {}, {}, {})
        for name, first_batch in sample[0].items():
            if first_batch.ndim > 2:
                design.bilinear[name] = SecondOrder((batch[name] for batch in sample), reduced_dim)
            part = np.concatenate([design._expand(batch, name) for batch in sample])
            design.centres[name] = part.mean(axis=0)
            design.scales[name] = _scales(part.var(axis=0), per_column=name in BLOCK_VECTORS)
        return design

    def reading(self, read: DescriptorReader) -> Self:
        """Returns the same expansion of other pictures, of another view, or of fewer parts."""
        return dataclasses.replace(self, read=read)

    def load(self, rows: np.ndarray, names: Iterable[str]) -> Parts:
        """Computes the named parts of some rows, centred and scaled."""
        parts = {name: np.empty((len(rows), len(self.centres[name])), np.float32) for name in names}
        start = 0
        for batch in self.read(rows):
            for name, part in parts.items():
                expanded = self._expand(batch, name)
                end = start + len(expanded)
                part[start:end] = (expanded - self.centres[name]) / self.scales[name]
            start = end
        return parts

    def blocks(self, rows: np.ndarray, shares: Shares) -> Iterator[np.ndarray]:
        """Yields the design matrix of some rows, a block at a time."""
        for start in range(0, len(rows), BLOCK_ROWS):
            yield design_matrix(self.load(rows[start : start + BLOCK_ROWS], shares), shares)

    def install(self, classifier: Classifier, shares: Shares, fit: Linear) -> None:
        """Makes the classifier score as `fit` does, as far as its rank allows."""
        bias = fit.bias
        for name, weights in self._split_by_part(fit.weights, shares):
            weights = weights * (shares[name] ** 0.5 / self.scales[name][:, None])
            layer = classifier.scorer.get_layer(SCORERS[name])
            if name in self.bilinear:
                score_of_centre = self.bilinear[name].install(layer, weights, self.centres[name])
            else:
                layer.kernel.assign(weights)
                score_of_centre = self.centres[name] @ weights
            layer.bias.assign(bias - score_of_centre)
            bias = np.zeros_like(bias)  # The layers' scores are added, so only the first has it.

    def at_rank(self, fit: Linear, shares: Shares, rank: int) -> Linear:
        """Returns what `install` would keep of a fit, at the `rank` of its bilinear layers."""
        parts = [
            self.bilinear[name].at_rank(weights, rank) if name in self.bilinear else weights
            for name, weights in self._split_by_part(fit.weights, shares)
        ]
        return Linear(np.concatenate(parts), fit.bias)

    def _split_by_part(
        self, weights: np.ndarray, shares: Shares
    ) -> Iterator[tuple[str, np.ndarray]]:
        sizes = [len(self.centres[name]) for name in shares]
        return zip(shares, np.split(weights, np.cumsum(sizes)[:-1]), strict=True)

    def _expand(self, batch: Parts, name: str) -> np.ndarray:
        return self.bilinear[name](batch[name]) if name in self.bilinear else batch[name]


def _scales(variances: np.ndarray, per_column: bool) -> np.ndarray:
    """Returns what a part's columns are divided by, from their variances.

    A middle block is scaled `per_column`, since a few of its channels would drown the others.
    """
    mean_variance = variances.mean() or 1 / len(variances)
    if per_column:
        return np.sqrt(len(variances) * (variances + VARIANCE_FLOOR * mean_variance))
    return np.sqrt(len(variances) * np.full_like(variances, mean_variance))


def design_matrix(parts: Parts, shares: Shares) -> np.ndarray:
    """Joins the parts side by side, so that each has its share of the rows' inner products."""
    return np.concatenate([shares[name] ** 0.5 * parts[name] for name in shares], axis=1)


@dataclasses.dataclass(frozen=True)
class LoadedDesign:
    """Rows of a design in memory.

    Attributes:
        parts: The rows of each part.
        kernels: Each part's matrix of inner products between the rows.
    """

    parts: Parts
    kernels: Parts

    @classmethod
    def of(cls, parts: Parts) -> "LoadedDesign":
        """Computes the kernels of the `parts`."""
        return cls(parts, {name: part @ part.T for name, part in parts.items()})

    def take(self, rows: np.ndarray) -> "LoadedDesign":
        """Returns some of the rows, without computing their kernels again."""
        kernels = {name: kernel[np.ix_(rows, rows)] for name, kernel in self.kernels.items()}
        return LoadedDesign({name: part[rows] for name, part in self.parts.items()}, kernels)

    def is_wide(self, shares: Shares) -> bool:
        """Returns whether the design matrix has more columns than rows."""
        num_rows = len(next(iter(self.parts.values())))
        return sum(self.parts[name].shape[1] for name in shares) > num_rows

    def kernel(self, shares: Shares) -> np.ndarray:
        """Returns the inner products of the design matrix's rows."""
        kernel = np.zeros_like(next(iter(self.kernels.values())), np.float64)
        for name, share in shares.items():
            kernel += share * self.kernels[name]
        kernel[np.diag_indices_from(kernel)] += JITTER
        return kernel

    def coordinates(self, shares: Shares) -> np.ndarray:
        """Returns rows with the design's inner products, in no more columns than there are rows."""
        if not self.is_wide(shares):
            return design_matrix(self.parts, shares)
        root = scipy.linalg.cholesky(self.kernel(shares), lower=True, overwrite_a=True)
        return root.astype(np.float32)

    def design_weights(
        self, shares: Shares, coordinates: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Returns weights on the design's columns that score as `weights` do on `coordinates`."""
        if not self.is_wide(shares):
            return weights
        dual = scipy.linalg.solve_triangular(coordinates, weights, lower=True, trans="T")
        return np.concatenate(
            [share**0.5 * self.parts[name].T @ dual for name, share in shares.items()]
        )
