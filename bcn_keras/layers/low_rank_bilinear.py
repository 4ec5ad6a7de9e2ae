"""The low-rank bilinear classifier."""

from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import ops

from bcn_keras.layers.base import FullPrecisionLayer, batches_for
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import (
    register,
    require,
    require_choice,
    require_non_negative,
    require_positive,
)
from bcn_keras.ops.decomposition import second_moment_spectrum
from bcn_keras.ops.low_rank import ORDERS, cheapest_order, factor_penalty
from bcn_keras.ops.pooling import flatten_locations

# What `order="auto"` assumes of sizes that are not known when the graph is traced.
TRAINING_BATCH = 16
LOCATIONS = 196
FAINTEST = 0.01  # Of the mean energy. Whitening would blow a fainter direction's noise up.


@register
class LowRankBilinear(FullPrecisionLayer):
    """Low-rank bilinear pooling and classifier in one (Kong and Fowlkes 2017).

        s_k = ‖V_k⁺ᵀ Pᵀ X‖²_F − ‖V_k⁻ᵀ Pᵀ X‖²_F + b_k

    It takes (batch, h, w, c) or (batch, hw, c) features and gives (batch, K) logits. The weights
    are `projection` (c, m), `factors` (K, m, r), whose first r/2 columns are V⁺, and `bias` (K).

    Args:
        num_classes: K.
        rank: r, an even number.
        reduced_dim: m.
        order: The order of the products, `I`, `II` or `III`. All give the same scores, and
            `auto` takes the cheapest for the shapes at hand.
        penalty: γ of the penalty on the factors that goes with `losses.OneVsAllHinge`.

    Example:
        >>> logits = LowRankBilinear(200)(keras.Input((28, 28, 512)))
    """

    def __init__(
        self,
        num_classes: int,
        rank: int = 8,
        reduced_dim: int = 100,
        order: str = "auto",
        penalty: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_positive(num_classes=num_classes, reduced_dim=reduced_dim)
        require(rank > 0 and rank % 2 == 0, "rank", "even and positive", rank)
        require_choice("order", order, ("auto", *ORDERS))
        require_non_negative(penalty=penalty)
        self.num_classes = num_classes
        self.rank = rank
        self.reduced_dim = reduced_dim
        self.order = order
        self.penalty = penalty
        self.input_spec = keras.InputSpec(min_ndim=3)

    def build(self, input_shape: Shape) -> None:
        self.projection = self.add_weight(
            name="projection", shape=(input_shape[-1], self.reduced_dim), initializer="orthogonal"
        )
        self.factors = self.add_weight(
            name="factors",
            shape=(self.num_classes, self.reduced_dim, self.rank),
            initializer=keras.initializers.RandomNormal(stddev=0.01),
        )
        self.bias = self.add_weight(name="bias", shape=(self.num_classes,), initializer="zeros")

    def adapt(self, maps: Tensor | Iterable[Tensor], whiten: bool = False) -> None:
        """Starts P as the top eigenvectors of the features' uncentred second moment.

        Args:
            maps: A batch of this layer's inputs, or an iterable of such batches.
            whiten: Whether to scale each direction to the same energy. The first is otherwise a
                hundred times as steep as the last, and the hinge loss finds no rate for both.
        """
        values, vectors = second_moment_spectrum(batches_for(self, maps))
        if whiten:
            # The features keep their energy, spread evenly over the directions that are kept.
            even = values.sum() / min(self.reduced_dim, len(values))
            vectors = vectors * np.sqrt(even / np.maximum(values, FAINTEST * even))
        projection = np.array(ops.convert_to_numpy(self.projection))
        projection[:, : len(vectors)] = vectors[:, : self.reduced_dim]
        self.projection.assign(projection)

    def call(self, maps: Tensor, training: bool | None = None) -> Tensor:
        factors = ops.convert_to_tensor(self.factors)
        if training and self.penalty:
            self.add_loss(self.penalty * factor_penalty(factors))
        reduced = ops.matmul(flatten_locations(maps), self.projection)
        return ORDERS[self._order_for(reduced.shape, training)](reduced, factors) + self.bias

    def _order_for(self, shape: Shape, training: bool | None) -> str:
        if self.order != "auto":
            return self.order
        batch, locations = (size if isinstance(size, int) else None for size in shape[:2])
        batch = batch or (TRAINING_BATCH if training else 1)
        return cheapest_order(batch, locations or LOCATIONS, *self.factors.shape)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.num_classes)
