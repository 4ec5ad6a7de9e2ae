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

# The names of the weights that take no decay: BCN's Â and LWS's class scales rest near 1, not 0.
UNDECAYED = ("adaptive_weights", "scale")


class Optimizer(keras.optimizers.Optimizer):
    """The base of `SGD` and `AdamW`, with layer-wise rates and a running average of the weights.

    Attributes:
        decay: The weight decay.
        exempt: The names of the weights that take no decay.
        rate_shares: The share of the learning rate for some weights, by their `id`. The others get
            all of it.
        average_decay: The decay of a running average of each weight, or 0 to keep none.
    """

    def __init__(self, learning_rate: Rate, decay: float, exempt: Collection[str] = ()) -> None:
        super().__init__(learning_rate)
        self.decay = decay
        self.exempt = exempt
        self.rate_shares: Mapping[int, float] = {}
        self.average_decay = 0.0

    def build(self, variables: Sequence[keras.Variable]) -> None:
        """Settles each variable's decay and share of the rate, and makes any running averages."""
        super().build(variables)
        self.decays = [
            0.0 if variable.name in self.exempt else self.decay for variable in variables
        ]
        self.shares = [self.rate_shares.get(id(variable), 1.0) for variable in variables]
        if self.average_decay:
            self.averages = self.add_optimizer_variables(variables, "average")
        else:
            self.averages = []

    def update_step(self, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor) -> None:
        """Updates one variable at its share of the rate, and then any running average of it."""
        index = self._get_variable_index(variable)
        gradient = tf.convert_to_tensor(gradient)
        variable_rate = tf.cast(rate, variable.dtype) * self.shares[index]
        self._update(index, gradient, variable, variable_rate)
        if self.average_decay:
            self._update_average(index, variable)

    def take_averages(self) -> None:
        """Replaces each trained weight with its running average, if averages are kept."""
        for variable, average in zip(self._trainable_variables, self.averages, strict=False):
            variable.assign(average)

    def _update(
        self, index: int, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor
    ) -> None:
        """Applies the subclass's rule to the variable at `index` among the trained ones."""
        raise NotImplementedError

    def _update_average(self, index: int, variable: tf.Variable) -> None:
        """Moves the variable's running average towards its value."""
        average = self.averages[index].value
        step = tf.cast(self.iterations, variable.dtype)
        # It forgets faster at first, or the starting weights would never fade.
        gain = 1 - tf.minimum(self.average_decay, step / (step + 9))
        tf.raw_ops.ResourceApplyGradientDescent(
            var=average.handle, alpha=gain, delta=average - variable
        )


class SGD(Optimizer):
    """SGD with momentum: v ← momentum · v + (g + decay · w), then w ← w − rate · v."""

    def __init__(
        self, learning_rate: Rate, momentum: float, decay: float, exempt: Collection[str] = ()
    ) -> None:
        super().__init__(learning_rate, decay, exempt)
        self.momentum = momentum

    def build(self, variables: Sequence[keras.Variable]) -> None:
        """Adds a velocity for each variable."""
        super().build(variables)
        self.velocities = self.add_optimizer_variables(variables, "velocity")

    def _update(
        self, index: int, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor
    ) -> None:
        velocity, decay = self.velocities[index].value, self.decays[index]
        if decay and self.momentum:
            # In place, ahead of the factor `momentum`. A sum with the gradient takes two passes.
            tf.raw_ops.ResourceApplyGradientDescent(
                var=velocity.handle, alpha=-decay / self.momentum, delta=variable
            )
        elif decay:
            gradient += decay * variable
        tf.raw_ops.ResourceApplyMomentum(
            var=variable.handle,
            accum=velocity.handle,
            lr=rate,
            grad=gradient,
            momentum=self.momentum,
        )


class AdamW(Optimizer):
    """Adam with decoupled weight decay, at PyTorch's default β₁, β₂ and ε."""

    BETA_1 = 0.9
    BETA_2 = 0.999
    EPSILON = 1e-8

    def build(self, variables: Sequence[keras.Variable]) -> None:
        """Adds the running means of each variable's gradient and of its square."""
        super().build(variables)
        self.means, self.squares = self.add_optimizer_variables(variables, ["mean", "square"])

    def _update(
        self, index: int, gradient: tf.Tensor, variable: tf.Variable, rate: tf.Tensor
    ) -> None:
        step = tf.cast(self.iterations + 1, variable.dtype)
        if self.decays[index]:
            tf.raw_ops.ResourceApplyGradientDescent(
                var=variable.handle, alpha=rate * self.decays[index], delta=variable
            )
        tf.raw_ops.ResourceApplyAdam(
            var=variable.handle,
            m=self.means[index].value.handle,
            v=self.squares[index].value.handle,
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
    """Returns a rate that rises linearly to `peak`, and then falls along half a cosine to zero.

    Args:
        peak: The highest rate.
        steps: The length of the whole schedule.
        warmup_steps: The length of the rise. It is cut so that one step is left for the fall.
    """
    warmup_steps = min(warmup_steps, steps - 1)
    if not warmup_steps:
        return keras.optimizers.schedules.CosineDecay(peak, steps)
    return keras.optimizers.schedules.CosineDecay(
        initial_learning_rate=peak / (warmup_steps + 1),
        decay_steps=steps - warmup_steps,
        warmup_target=peak,
        warmup_steps=warmup_steps,
    )


class WarmupSteps(keras.optimizers.schedules.LearningRateSchedule):
    """A rate that rises linearly to `peak`, and is multiplied by `factor` at each of the `falls`.

    Args:
        falls: The numbers of steps after which it falls.
    """

    def __init__(self, peak: float, warmup_steps: int, falls: Sequence[int], factor: float) -> None:
        self.peak = peak
        self.warmup_steps = warmup_steps
        self.falls = falls
        self.factor = factor

    def __call__(self, step: tf.Tensor) -> tf.Tensor:
        step = tf.cast(step, tf.float32)
        risen = tf.minimum((step + 1) / (self.warmup_steps + 1), 1.0)
        fallen = tf.reduce_prod(tf.where(step >= self.falls, self.factor, 1.0))
        return self.peak * risen * fallen


def build_optimizer(
    spec: StageSpec, steps: int, steps_per_epoch: int, rates: Mapping[int, float] | None = None
) -> Optimizer:
    """Returns the optimiser that a stage's options ask for, with its schedule of rates.

    Args:
        spec: The stage's options.
        steps: The steps of the whole stage.
        steps_per_epoch: The steps of one epoch, in which the warm-up is measured.
        rates: The share of the learning rate for some weights, by their `id`.
    """
    warmup_steps = round(spec.warmup_epochs * steps_per_epoch)
    if spec.schedule:
        falls = [round(share * steps) for share in spec.schedule.shares]
        schedule: Rate = WarmupSteps(
            spec.peak_rate, warmup_steps, falls, spec.schedule.decay_factor
        )
    else:
        schedule = warmup_cosine(spec.peak_rate, steps, warmup_steps)
    optimizer: Optimizer
    if spec.optimizer == "sgd":
        optimizer = SGD(schedule, spec.momentum, spec.weight_decay, exempt=UNDECAYED)
    else:
        optimizer = AdamW(schedule, spec.weight_decay, exempt=UNDECAYED)
    optimizer.rate_shares = rates or {}
    optimizer.average_decay = spec.average_decay
    return optimizer
