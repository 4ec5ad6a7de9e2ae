"""The Batch Confusion Norm as a layer."""

from typing import Any, Self

import keras
import numpy as np
from keras import ops

from bcn_keras.layers.base import FullPrecisionLayer, squashing_activation
from bcn_keras.ops import Shape, Tensor
from bcn_keras.ops.arguments import register, require_choice, require_non_negative
from bcn_keras.ops.class_weights import Counts, adaptive_weights, checked_counts
from bcn_keras.ops.confusion import batch_confusion
from bcn_keras.ops.normalization import euclidean_norm


@register
class BCNRegularizer(FullPrecisionLayer):
    """Batch Confusion Norm. Returns its logits unchanged, and in training adds to the loss

        λ · (mean_i Σ_c (â_c · p_ic)² + η · ‖â − a‖₂)

    where p_i is the softmax of picture i and `a` grows with the class's size, so that large
    classes are held back most. The penalty leaves a model under-confident: calibrate its scores.

    Args:
        class_counts: Training pictures per class (see `count_classes`): a list, or a dict or
            `Counter` by the classes' numbers. `None` makes `a` ones.
        strength: λ. The paper takes 10 on balanced sets; 1 or 2 suits a long tail.
        tau: τ, how steeply the `log` weighting grows with the spread of the counts.
        eta: η, how firmly â is tied to `a`.
        learnable: Whether â trains. It starts at `a`. Keep weight decay off it with
            `optimizer.exclude_from_weight_decay(var_names=["adaptive_weights"])`.
        weighting: `log` for the paper's eq. 5, or `power` for (N_c / mean N) ^ 0.5.
        norm: `trace` for eq. 6, or `nuclear` for eq. 3, which each replica computes apart.
        squared_anchor: Whether the η term is ‖â − a‖², which lets â move away from `a`.

    Example:
        >>> logits = BCNRegularizer([500, 40, 5])(keras.Input((3,)))
    """

    def __init__(
        self,
        class_counts: Counts | None = None,
        strength: float = 1.0,
        tau: float = 0.1,
        eta: float = 1.0,
        learnable: bool = True,
        weighting: str = "log",
        norm: str = "trace",
        squared_anchor: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        require_non_negative(strength=strength, tau=tau, eta=eta)
        require_choice("weighting", weighting, ("log", "power"))
        require_choice("norm", norm, ("trace", "nuclear"))
        self.class_counts = None if class_counts is None else checked_counts(class_counts).tolist()
        self.strength = strength
        self.tau = tau
        self.eta = eta
        self.learnable = learnable
        self.weighting = weighting
        self.norm = norm
        self.squared_anchor = squared_anchor
        self._anchor = adaptive_weights(self.class_counts or [1], tau, weighting)
        self._was_stored = False

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Rebuilds the layer of a stored model."""
        layer = super().from_config(config)
        layer._was_stored = True  # A stored model opens whatever the layer follows.
        return layer

    def build(self, input_shape: Shape) -> None:
        classes = len(self.class_counts) if self.class_counts else input_shape[-1]
        if tuple(input_shape[1:]) != (classes,):
            raise ValueError(
                f"The logits must have shape (batch, {classes}), one column for each of "
                f"`class_counts`. Received: {input_shape}"
            )
        self._anchor = np.broadcast_to(self._anchor, classes).astype(self.variable_dtype)
        self.adaptive_weights = self.add_weight(
            name="adaptive_weights",
            shape=(classes,),
            initializer=keras.initializers.Constant(self._anchor),
            trainable=self.learnable,
        )

    def call(self, logits: Tensor, training: bool | None = None) -> Tensor:
        if training:
            if hasattr(logits, "_keras_logits"):  # Keras's mark, in a model that has no graph.
                raise _misplaced("softmax or sigmoid")
            weights = ops.convert_to_tensor(self.adaptive_weights)
            probabilities = ops.softmax(ops.cast(logits, self.compute_dtype))
            penalty = batch_confusion(probabilities, weights, self.norm)
            if self.learnable:
                drift = ops.subtract(weights, self._anchor)
                distance = ops.sum(drift**2) if self.squared_anchor else euclidean_norm(drift)
                penalty = penalty + self.eta * distance
            # A mean over this replica's pictures: Keras divides it by the number of replicas.
            self.add_loss(self.strength * penalty)
        return logits

    def compute_output_spec(self, inputs: Tensor, **_: Any) -> keras.KerasTensor:
        if (activation := squashing_activation(inputs)) and not self._was_stored:
            raise _misplaced(activation)
        return keras.KerasTensor(inputs.shape, inputs.dtype)


def _misplaced(activation: str) -> ValueError:
    return ValueError(
        f"`BCNRegularizer` takes logits, and here it follows a {activation}. Take that activation "
        "off the layer before it, and give the loss `from_logits=True`."
    )
