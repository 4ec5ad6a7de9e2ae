"""SGD and AdamW that make PyTorch's updates, each through one fused TensorFlow op.

The papers' rates assume PyTorch's SGD. Keras's own keeps the rate inside the velocity and
decouples the weight decay, which makes that about ten times weaker at a momentum of 0.9.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf

from bcn_keras.training.recipe.stages import StageSpec

Rate: TypeAlias = float | keras.optimizers.schedules.LearningRateSchedule

# BCN's Â and the class scales of LWS rest near one, not zero.
UNDECAYED = ("adaptive_weights", "scale")


class Optimizer(keras.optimizers.Optimizer):
    """What both share.

    Attributes:
        rates: The share of the rate for some weights, by their `id`.
        average_decay: If set, that of a running average of each weight.
    """

    def __init__(self, learning_rate: Rate, decay: float, exempt: Collection[str] = ()) -> None:
        super().__init__(learning_rate)
        self.decay = decay
        self.exempt = exempt
        self.rates: Mapping[int, float] = {}
        self.average_decay = 0.0

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.decays = [0.0 if v.name in self.exempt else self.decay for v in variables]
        self.shares = [self.rates.get(id(v), 1.0) for v in variables]
        self.averages = (
            self.add_optimizer_variables(variables, "average") if self.average_decay else []
        )

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        i = self._get_variable_index(variable)
        self._update(
            i,
            tf.convert_to_tensor(gradient),
            variable,
            tf.cast(rate, variable.dtype) * self.shares[i],
        )
        if self.average_decay:  # It forgets faster at first, or the start would never fade.
            average, step = self.averages[i].value, tf.cast(self.iterations, variable.dtype)
            gain = 1 - tf.minimum(self.average_decay, step / (step + 9))
            tf.raw_ops.ResourceApplyGradientDescent(
                var=average.handle, alpha=gain, delta=average - variable
            )

    def take_averages(self) -> None:
        for variable, average in zip(self._trainable_variables, self.averages, strict=False):
            variable.assign(average)

    def _update(self, i: int, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        raise NotImplementedError


class SGD(Optimizer):
    """v ← momentum · v + (g + decay · w), then w ← w − rate · v."""

    def __init__(
        self, learning_rate: Rate, momentum: float, decay: float, exempt: Collection[str] = ()
    ) -> None:
        super().__init__(learning_rate, decay, exempt)
        self.momentum = momentum

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.velocities = self.add_optimizer_variables(variables, "velocity")

    def _update(self, i: int, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        tf.raw_ops.ResourceApplyMomentum(
            var=variable.handle,
            accum=self.velocities[i].value.handle,
            lr=rate,
            grad=gradient + self.decays[i] * variable,
            momentum=self.momentum,
        )


class AdamW(Optimizer):
    """Adam with decoupled weight decay, at PyTorch's default β₁, β₂ and ε."""

    BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8

    def build(self, variables: Sequence[keras.Variable]) -> None:
        super().build(variables)
        self.means, self.squares = self.add_optimizer_variables(variables, ["mean", "square"])

    def _update(self, i: int, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        step = tf.cast(self.iterations + 1, variable.dtype)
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
            grad=gradient,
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


def build_optimizer(
    spec: StageSpec, steps: int, steps_per_epoch: int, rates: Mapping[int, float] | None = None
) -> Optimizer:
    rate = warmup_cosine(spec.peak_rate, steps, round(spec.warmup_epochs * steps_per_epoch))
    if spec.optimizer == "sgd":
        optimizer: Optimizer = SGD(rate, spec.momentum, spec.weight_decay, UNDECAYED)
    else:
        optimizer = AdamW(rate, spec.weight_decay, UNDECAYED)
    optimizer.rates, optimizer.average_decay = rates or {}, spec.average_decay
    return optimizer
