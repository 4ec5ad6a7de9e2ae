"""Fisher vector pooling of a feature map."""

import warnings
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from bcn_keras.layers.base import FullPrecisionLayer, batches_for
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register, require_positive
from bcn_keras.ops.normalization import root_l2_normalize
from bcn_keras.ops.pooling import fisher_vector, flatten_locations

VARIANCE_FLOOR = 1e-4
FEATURES_PER_GAUSSIAN = 200  # More make the fit slower, and hardly better.


@register
class FisherVector(FullPrecisionLayer):
    """The improved Fisher vector: mean and variance terms, signed root, L2 norm.

        y ∝ Σ_i γ_ig / √π_g · [z_ig, (z_ig² − 1) / √2], where z_ig = (x_i − μ_g) / σ_g

    γ_ig is the share of location i that Gaussian g explains (Perronnin et al. 2010).
    It takes (batch, h, w, c) and gives (batch, 2Gc). The mixture (`priors`, `means`,
    `variances`) takes no gradient: fit it with `adapt` before training.

    Args:
        num_gaussians: G, the number of diagonal Gaussians.

    Example:
        >>> vector = FisherVector(8)(keras.Input((7, 7, 32)))
    """

    def __init__(self, num_gaussians: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_positive(num_gaussians=num_gaussians)
        self.num_gaussians = num_gaussians

    def build(self, input_shape: Shape) -> None:
        def fixed(name: str, shape: Shape, initializer: Any) -> keras.Variable:
            return self.add_weight(name=name, shape=shape, initializer=initializer, trainable=False)

        shape = (self.num_gaussians, input_shape[-1])
        self.priors = fixed("priors", shape[:1], keras.initializers.Constant(1 / shape[0]))
        self.means = fixed("means", shape, "random_normal")
        self.variances = fixed("variances", shape, "ones")

    def adapt(self, maps: Tensor | Iterable[Tensor]) -> None:
        """Fits the mixture to local features.

        A Gaussian needs 200 features, and no fewer than it has parameters. If that gives too few
        Gaussians, they are repeated, and the missing features count as spread like the whole.
        Otherwise each would fit its few features so tightly that it fits no new one.

        Args:
            maps: A batch of this layer's inputs, or an iterable of such batches.
        """
        # Imported here because it is slow to import, and nothing else in the layers needs it.
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.mixture import GaussianMixture

        local = np.concatenate([b.reshape(-1, b.shape[-1]) for b in batches_for(self, maps)])
        count = FEATURES_PER_GAUSSIAN * self.num_gaussians
        rows = np.random.default_rng(0).permutation(len(local))[:count]
        rows = np.resize(rows, max(len(rows), 2))
        features_needed = max(FEATURES_PER_GAUSSIAN, 2 * local.shape[1])
        num_fitted = int(np.clip(len(local) // features_needed, 1, self.num_gaussians))
        mixture = GaussianMixture(num_fitted, covariance_type="diag", max_iter=25, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            mixture.fit(local[rows].astype(np.float64))

        fitted = len(rows) * mixture.weights_[:, None]
        missing = (count - len(rows)) / self.num_gaussians
        variances = (fitted * mixture.covariances_ + missing * local.var(axis=0)) / (
            fitted + missing
        )
        repeated = np.arange(self.num_gaussians) % num_fitted
        priors = mixture.weights_ / np.bincount(repeated)
        self.priors.assign(np.maximum(priors[repeated], 1 / count))
        self.means.assign(mixture.means_[repeated])
        self.variances.assign(np.maximum(variances[repeated], VARIANCE_FLOOR))

    def call(self, maps: Tensor) -> Tensor:
        mixture = map(ops.convert_to_tensor, (self.priors, self.means, self.variances))
        return root_l2_normalize(fisher_vector(flatten_locations(maps), *mixture))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], 2 * self.num_gaussians * input_shape[-1])
