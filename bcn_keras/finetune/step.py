"""One optimiser step, the same under every strategy."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.data.feeds import training_batches
from bcn_keras.data.sampling import Sampler
from bcn_keras.features.store import Stream
from bcn_keras.finetune.objective import Objective
from bcn_keras.finetune.precision import LossScale
from bcn_keras.finetune.settings import StageSpec


@dataclass(frozen=True)
class Stage:
    """A stage as it runs: it trains `model` on the outputs of `stream`."""

    spec: StageSpec
    stream: Stream
    sampler: Sampler
    model: keras.Model
    objective: Objective
    optimizer: keras.optimizers.Optimizer
    loss_scale: LossScale | None = None
    own_variables: tuple[keras.Variable, ...] = ()  # Those that no stored model has.

    @property
    def steps(self) -> int:
        return self.spec.epochs * self.sampler.steps_per_epoch

    @property
    def trained(self) -> list[keras.Variable]:
        return self.model.trainable_weights + self.objective.trainable_weights

    @property
    def state(self) -> list[keras.Variable]:
        """What a checkpoint needs beside the weights."""
        scale = self.loss_scale.variables if self.loss_scale else []
        return [*self.optimizer.variables, *scale, *self.own_variables]

    def batches(self, first_step: int) -> Iterator[Any]:
        """Each replica gets its own slice of every global batch."""
        steps, slots = range(first_step, self.steps), np.arange(self.sampler.batch_size)

        def shard(context: tf.distribute.InputContext) -> tf.data.Dataset:
            own = slots.reshape(context.num_input_pipelines, -1)[context.input_pipeline_id]
            per_pass = context.get_per_replica_batch_size(len(slots)) // self.spec.passes
            return training_batches(self.stream.feed, self.sampler, steps, own, per_pass)

        return iter(self.stream.strategy.distribute_datasets_from_function(shard))


class Pass(NamedTuple):
    """One replica's shares of the global batch's gradients, and of its loss and accuracy."""

    gradients: list[tf.Tensor]
    figures: tf.Tensor


def make_step(stage: Stage) -> Callable[[Iterator[Any], tf.Tensor], tf.Tensor]:
    """A function that trains on the next batch.

    It takes this worker's vote to stop, 0 or 1, and gives the loss, the accuracy and all the votes.
    """
    strategy = stage.stream.strategy
    plain = functools.partial(_pass, stage, stage.stream.as_model())

    def compiled(*batch: Any) -> Pass:
        # A function for each replica, since XLA binds it to the variables of one device.
        return tf.function(plain, autograph=False, jit_compile=True)(*batch)

    def one_pass(batches: Iterator[Any]) -> Pass:
        return strategy.run(compiled if stage.spec.xla else plain, next(batches))

    def add(*passes: Pass) -> Pass:
        return strategy.run(functools.partial(tf.nest.map_structure, tf.add), passes)

    traced = functools.partial(tf.function, autograph=False)
    update = functools.partial(_update, stage)
    if stage.spec.passes == 1:
        return traced(lambda batches, vote: update(one_pass(batches), vote))
    # A call for each pass, or TensorFlow would run them side by side and save no memory.
    one_pass, add, update = traced(one_pass), traced(add), traced(update)
    return lambda batches, vote: update(
        functools.reduce(add, (one_pass(batches) for _ in range(stage.spec.passes))), vote
    )


def _pass(stage: Stage, frozen: keras.Model | None, inputs: Any, labels: tf.Tensor) -> Pass:
    if frozen:
        inputs = frozen(inputs, training=False)
    if isinstance(inputs, dict):
        inputs = {name: inputs[name] for name in stage.model.input}
    step = tf.cast(stage.optimizer.iterations, tf.int32)
    reweight = step >= round(stage.steps * stage.spec.reweight_after)
    # Every term is a mean over this pass, and the optimiser sums over the replicas.
    share = 1 / (stage.stream.strategy.num_replicas_in_sync * stage.spec.passes)
    inputs, targets = _mixed(stage, step, inputs, labels) if stage.spec.mixup else (inputs, labels)
    with tf.GradientTape() as tape:
        logits = stage.model(inputs, training=True)
        loss = stage.objective(targets, logits, reweight)
        loss = sum(stage.model.losses + stage.objective.losses, loss)
        target = loss * share * (stage.loss_scale.factor if stage.loss_scale else 1.0)
    gradients = list(map(tf.convert_to_tensor, tape.gradient(target, stage.trained)))
    right = tf.argmax(logits, axis=1, output_type=tf.int32) == labels
    return Pass(gradients, share * tf.stack([loss, tf.reduce_mean(tf.cast(right, tf.float32))]))


def _mixed(stage: Stage, step: tf.Tensor, pixels: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    """Mixup (Zhang et al. 2018) of a pass with its own reverse. Each picture stays the main one."""
    alpha = stage.spec.mixup
    draws = np.random.default_rng(stage.sampler.seed).beta(alpha, alpha, stage.steps)
    own = tf.gather(np.maximum(draws, 1 - draws).astype(np.float32), step)
    rows = tf.one_hot(labels, stage.model.output.shape[-1])
    return [own * x + (1 - own) * tf.reverse(x, [0]) for x in (pixels, rows)]


def _update(stage: Stage, total: Pass, vote: tf.Tensor) -> tf.Tensor:
    strategy, scale = stage.stream.strategy, stage.loss_scale

    def apply(gradients: list[tf.Tensor]) -> None:
        unscaled = [gradient / scale.factor for gradient in gradients] if scale else gradients
        stage.optimizer.apply(unscaled, stage.trained)

    def summary(own: Pass) -> tf.Tensor:
        size = tf.add_n([tf.reduce_sum(gradient) for gradient in own.gradients]) if scale else 0.0
        return tf.concat([own.figures, [vote, size]], axis=0)

    summed = strategy.reduce("SUM", strategy.run(summary, (total,)), axis=None)
    if scale:
        overflowed = ~tf.math.is_finite(summed[-1])
        scale.update(overflowed, lambda: strategy.run(apply, (total.gradients,)))
    else:
        strategy.run(apply, (total.gradients,))
    return summed[:-1]
