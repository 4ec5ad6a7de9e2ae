"""Mixed precision: half-precision arithmetic on float32 weights, for one stage."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import keras
import tensorflow as tf

FIRST_SCALE = 2.0**15
GROWTH_STEPS = 2000  # The loss scale doubles after this many steps without an overflow.


@contextlib.contextmanager
def computing_in(policy: str, layers: Sequence[keras.Layer]) -> Iterator[None]:
    """Gives the layers, and all those inside them, a dtype policy until the block ends.

    Afterwards the layers are as they were, so a stored model always computes in float32.
    """
    all_layers = [inner for layer in layers for inner in layer._flatten_layers()]
    old_policies = [layer.dtype_policy for layer in all_layers]
    for layer in all_layers:
        layer.dtype_policy = policy
    try:
        yield
    finally:
        for layer, old_policy in zip(all_layers, old_policies, strict=True):
            layer.dtype_policy = old_policy


@contextlib.contextmanager
def keeping_finite(variables: Sequence[keras.Variable]) -> Iterator[None]:
    """Undoes each value that the block makes infinite or NaN in a replica's running averages."""
    averages = [variable for variable in variables if variable.name.startswith("moving_")]
    before = [tf.identity(average.value) for average in averages]
    yield
    for average, old in zip(averages, before, strict=True):
        average.assign(tf.where(tf.math.is_finite(average.value), average.value, old))


class LossScale:
    """A factor on the loss that keeps float16 gradients from vanishing.

    It halves at an overflow, and doubles after `GROWTH_STEPS` steps without one. Keras's
    `LossScaleOptimizer` would not do, since it looks for overflows on the first replica alone.

    Attributes:
        good_steps: The steps since the last overflow or doubling.
        variables: The state that a checkpoint holds, in its stored order.
    """

    def __init__(self) -> None:
        self.factor = keras.Variable(FIRST_SCALE, trainable=False, name="loss_scale")
        self.good_steps = keras.Variable(0, dtype="int32", trainable=False, name="good_steps")
        self.variables = [self.factor, self.good_steps]

    def update(self, loss: tf.Tensor, gradient_sum: tf.Tensor, apply: Callable[[], object]) -> None:
        """Calls `apply` unless the step overflowed, and adjusts the factor.

        One call serves all the replicas. An overflow of the `loss` is no fault of the factor.
        """
        has_finite_loss = tf.math.is_finite(loss)
        overflowed = ~(has_finite_loss & tf.math.is_finite(gradient_sum))

        def skip_step() -> tuple[tf.Tensor, tf.Tensor]:
            return tf.where(has_finite_loss, 0.5, 1.0), tf.constant(0)

        def take_step() -> tuple[tf.Tensor, tf.Tensor]:
            apply()
            good_steps = (self.good_steps + 1) % GROWTH_STEPS
            return tf.where(good_steps == 0, 2.0, 1.0), good_steps

        multiplier, good_steps = tf.cond(overflowed, skip_step, take_step)
        self.factor.assign(tf.maximum(self.factor * multiplier, 1.0))
        self.good_steps.assign(good_steps)
