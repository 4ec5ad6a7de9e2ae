"""Mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019), which mix pairs of pictures.

Keras's layers of those names keep a random state on each replica. Here the step alone decides, and
neighbours are paired, so neither a restart nor the number of replicas changes the mixtures.
"""

from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from bcn_keras.training.input.windows import inside
from bcn_keras.training.recipe.stages import StageSpec


class Mixer(NamedTuple):
    """For each step of a stage, where and how strongly a picture's partner shows in it.

    Attributes:
        windows: (steps, 4): the whole picture under mixup, and a rectangle under CutMix.
        opacities: (steps,): the partner's weight inside the window.
    """

    windows: np.ndarray
    opacities: np.ndarray

    @classmethod
    def drawn(cls, spec: StageSpec, steps: int, side: int, seed: int) -> Self:
        """Draws the mixtures for pictures of `side` pixels. The partner gets the smaller share."""
        rng = np.random.default_rng(seed)
        is_cut = np.full(steps, bool(spec.cutmix))
        if spec.mixup and spec.cutmix:
            is_cut = rng.random(steps) < 0.5
        alphas = np.where(is_cut, spec.cutmix, spec.mixup)
        draws = rng.beta(alphas, alphas)
        shares = np.minimum(draws, 1 - draws)

        sides = np.where(is_cut, np.round(side * np.sqrt(shares)), side).astype(np.int32)
        tops, lefts = rng.integers(side - sides + 1, size=(2, steps), dtype=np.int32)
        windows = np.column_stack([tops, lefts, sides, sides])
        return cls(windows, np.where(is_cut, 1, shares).astype(np.float32))

    def mix(
        self, step: tf.Tensor, pixels: tf.Tensor, labels: tf.Tensor, num_classes: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns a pass's mixed pixels, and targets that are mixed in the same proportion."""
        count, side = pixels.shape[:2]
        # 0 with 1, 2 with 3, and so on. The last of an odd number stays as it is.
        partners = np.minimum(np.arange(count) ^ 1, count - 1)
        in_window = tf.cast(inside(tf.gather(self.windows, step), side), tf.float32)
        weights = tf.gather(self.opacities, step) * in_window

        def mixed(batch: tf.Tensor, partners_weight: tf.Tensor) -> tf.Tensor:
            return batch + partners_weight * (tf.gather(batch, partners) - batch)

        are_probabilities = len(labels.shape) == 2
        targets = labels if are_probabilities else tf.one_hot(labels, num_classes)
        return mixed(pixels, weights), mixed(targets, tf.reduce_mean(weights))
