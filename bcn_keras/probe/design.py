"""The fixed expansion of a picture's descriptors in which a head is linear."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import numpy as np
import scipy.linalg

from bcn_keras.models.classifier import SCORERS, Classifier
from bcn_keras.probe.expansion import Bilinear
from bcn_keras.probe.solvers import Linear

SAMPLE = 256  # Pictures that settle the projection, and the centre and scale of each part.
BLOCK = 1024  # Rows held at once when the design is streamed.
JITTER = 1e-3  # Keeps the kernel positive definite, through copies of a picture and rounding.

Parts = dict[str, np.ndarray]
Shares = dict[str, float]
Reader = Callable[[np.ndarray], Iterable[Parts]]  # The descriptors of these rows, in batches.


@dataclasses.dataclass(frozen=True)
class Design:
    """A row holds each vector, and the second-order pooling of each set of local features.

    Each part is centred and scaled to a mean squared length of one, so that one L2 penalty and
    one share mean the same on every backbone.
    """

    read: Reader
    bilinear: dict[str, Bilinear]
    centres: Parts
    scales: dict[str, float]

    @classmethod
    def fit(cls, read: Reader, num_rows: int, reduced_dim: int, seed: int) -> Self:
        sample = list(read(np.sort(np.random.default_rng(seed).permutation(num_rows)[:SAMPLE])))
        design = cls(read, {}, {}, {})
        for name, first in sample[0].items():
            if first.ndim > 2:
                design.bilinear[name] = Bilinear((batch[name] for batch in sample), reduced_dim)
            part = np.concatenate([design._expand(batch, name) for batch in sample])
            design.centres[name] = part.mean(axis=0)
            design.scales[name] = float(part.var(axis=0).sum() ** 0.5) or 1.0
        return design

    def over(self, read: Reader) -> Self:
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
            part = part * (shares[name] ** 0.5 / self.scales[name])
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

    def coordinates(self, shares: Shares) -> np.ndarray:
        """Rows with the design's inner products, in no more columns than there are rows."""
        if not self._is_wide(shares):
            return weighted(self.parts, shares)
        kernel = np.zeros_like(next(iter(self.kernels.values())), np.float64)
        for name, share in shares.items():
            kernel += share * self.kernels[name]
        kernel[np.diag_indices_from(kernel)] += JITTER
        return scipy.linalg.cholesky(kernel, lower=True, overwrite_a=True).astype(np.float32)

    def design_weights(
        self, shares: Shares, coordinates: np.ndarray, weights: np.ndarray
    ) -> np.ndarray:
        """Weights on the design's own columns that score as `weights` do on `coordinates`."""
        if not self._is_wide(shares):
            return weights
        dual = scipy.linalg.solve_triangular(coordinates, weights, lower=True, trans="T")
        return np.concatenate(
            [share**0.5 * self.parts[name].T @ dual for name, share in shares.items()]
        )

    def _is_wide(self, shares: Shares) -> bool:
        return sum(self.parts[name].shape[1] for name in shares) > len(
            next(iter(self.parts.values()))
        )
