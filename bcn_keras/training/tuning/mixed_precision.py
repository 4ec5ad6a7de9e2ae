"""Mixed precision: half-precision arithmetic on float32 weights, for one stage."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

FIRST_SCALE = 2.0**15
GROWTH_STEPS = 2000


@contextlib.contextmanager
def computing_in(policy: str, layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Afterwards the layers are as they were, so a stored model always computes in float32."""
    every = [inner for layer in layers for inner in layer._flatten_layers()]
    before = [layer.dtype_policy for layer in every]
    for layer in every:
        layer.dtype_policy = policy
    try:
        yield
    finally:
        for layer, own in zip(every, before, strict=True):
            layer.dtype_policy = own


class LossScale:
    """Keeps float16 gradients from vanishing. It halves at an overflow, and doubles after a while.

    Keras's `LossScaleOptimizer` looks for overflows on the first replica alone.
    """

    def __init__(self) -> None:
        self.factor = keras.Variable(FIRST_SCALE, trainable=False, name="loss_scale")
        self.good_steps = keras.Variable(0, dtype="int32", trainable=False, name="good_steps")
        self.variables = [self.factor, self.good_steps]

    def update(self, overflowed: tf.Tensor, apply: Callable[[], object]) -> None:
        """Applies the step unless it overflowed. For all the replicas at once."""

        def good() -> tuple[tf.Tensor, tf.Tensor]:
            apply()
            count = (self.good_steps + 1) % GROWTH_STEPS
            return tf.where(count == 0, 2.0, 1.0), count

        change, count = tf.cond(overflowed, lambda: (tf.constant(0.5), tf.constant(0)), good)
        self.factor.assign(tf.maximum(self.factor * change, 1.0))
        self.good_steps.assign(count)
