"""SGD and AdamW that make PyTorch's updates, each through one fused TensorFlow op.

The papers' rates assume PyTorch's SGD. Keras's own keeps the rate inside the velocity and
decouples the weight decay, which makes that about ten times weaker at a momentum of 0.9.
"""

from collections.abc import Collection, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from bcn_keras.finetune.settings import OptimizerSpec

Rate: TypeAlias = float | keras.optimizers.schedules.LearningRateSchedule

# BCN's Â and the class scales of LWS rest near one, not zero.
UNDECAYED = ("adaptive_weights", "scale")


class _Optimizer(keras.optimizers.Optimizer):
    def __init__(self, learning_rate: Rate, decay: float, exempt: Collection[str] = ()) -> None:
        super().__init__(learning_rate)
        self.decay = decay
        self.exempt = exempt

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.decays = [0.0 if v.name in self.exempt else self.decay for v in variables]


class SGD(_Optimizer):
    """v ← momentum · v + (g + decay · w), then w ← w − rate · v."""

    def __init__(
        self, learning_rate: Rate, momentum: float, decay: float, exempt: Collection[str] = ()
    ) -> None:
        super().__init__(learning_rate, decay, exempt)
        self.momentum = momentum

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.velocities = self.add_optimizer_variables(variables, "velocity")

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        i = self._get_variable_index(variable)
        tf.raw_ops.ResourceApplyMomentum(
            var=variable.handle,
            accum=self.velocities[i].value.handle,
            lr=tf.cast(rate, variable.dtype),
            grad=tf.convert_to_tensor(gradient) + self.decays[i] * variable,
            momentum=self.momentum,
        )


class AdamW(_Optimizer):
    """Adam with decoupled weight decay, at PyTorch's default β₁, β₂ and ε."""

    BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.means, self.squares = self.add_optimizer_variables(variables, ["mean", "square"])

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        i = self._get_variable_index(variable)
        rate, step = tf.cast(rate, variable.dtype), tf.cast(self.iterations + 1, variable.dtype)
        if self.decays[i]:
            tf.raw_ops.ResourceApplyGradientDescent(
                var=variable.handle, alpha=rate * self.decays[i], delta=variable
            )
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self.means[i].value.handle,
            v=self.squares[i].value.handle,
            beta1_power=self.BETA_1**step,
            beta2_power=self.BETA_2**step,
            lr=rate,
            beta1=self.BETA_1,
            beta2=self.BETA_2,
            # The op adds ε before the bias correction, and PyTorch adds it after.
            epsilon=self.EPSILON * tf.sqrt(1 - self.BETA_2**step),
            grad=tf.convert_to_tensor(gradient),
        )


def warmup_cosine(peak: float, steps: int, warmup_steps: int) -> Rate:
    """A linear rise over `warmup_steps`, then half a cosine down to zero."""
    schedules, warmup_steps = keras.optimizers.schedules, min(warmup_steps, steps - 1)
    if not warmup_steps:
        return schedules.CosineDecay(peak, steps)
    return schedules.CosineDecay(
        peak / (warmup_steps + 1),
        steps - warmup_steps,
        warmup_target=peak,
        warmup_steps=warmup_steps,
    )


def build_optimizer(spec: OptimizerSpec, steps: int, steps_per_epoch: int) -> keras.Optimizer:
    rate = warmup_cosine(spec.rate, steps, round(spec.warmup_epochs * steps_per_epoch))
    if spec.kind == "sgd":
        return SGD(rate, spec.momentum, spec.weight_decay, UNDECAYED)
    return AdamW(rate, spec.weight_decay, UNDECAYED)
