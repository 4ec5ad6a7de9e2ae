"""One optimiser step, the same under every strategy."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from bcn_keras.common.batches import stacked
from bcn_keras.common.runtime import has_gpu
from bcn_keras.dataset.pool import PseudoLabels
from bcn_keras.features.pipeline import InputPipeline
from bcn_keras.ops import Tensor
from bcn_keras.ops.class_weights import effective_number_weights
from bcn_keras.ops.classification import as_targets, smoothed
from bcn_keras.ops.confusion import pairwise_confusion
from bcn_keras.training.recipe.objective import Objective, PairConfusion
from bcn_keras.training.recipe.stages import BackboneStage, StageSpec
from bcn_keras.training.tuning.mixed_precision import LossScale
from bcn_keras.training.tuning.sampling import Sampler


class BatchLoss(keras.Layer):
    """One replica's mean loss under an `Objective`. It is a layer so that it can own BCN's Â."""

    def __init__(self, objective: Objective, counts: np.ndarray) -> None:
        super().__init__(dtype="float32")
        self.objective, self.per_picture = objective, objective.loss.per_picture(counts)
        self.class_weights = effective_number_weights(counts, objective.cb_beta)
        self.bcn = objective.bcn and objective.bcn.layer(counts, objective.scale)
        if self.bcn:
            self.bcn.build((None, len(counts)))
        self.built = True

    def call(self, labels: Tensor, logits: Tensor, reweight: Tensor) -> Tensor:
        targets, objective = as_targets(labels, logits), self.objective
        weights = ops.sum(targets * self.class_weights.astype("float32"), axis=-1)
        weights = ops.where(reweight, weights / ops.mean(weights), 1.0)
        each = self.per_picture(smoothed(targets, objective.label_smoothing), logits)
        loss, regularizer = ops.mean(weights * each), objective.regularizer
        if isinstance(regularizer, PairConfusion):
            loss += regularizer.strength * pairwise_confusion(targets, ops.softmax(logits))
        if self.bcn:
            self.bcn(logits, training=True)  # Its term joins `self.losses`.
        return objective.scale * loss


@dataclasses.dataclass(frozen=True)
class Stage:
    """A stage as it runs: it trains `model` on the outputs of `stream`."""

    spec: StageSpec
    stream: InputPipeline
    sampler: Sampler
    model: keras.Model
    loss: BatchLoss
    optimizer: keras.optimizers.Optimizer
    is_last: bool = True  # Of the main stages. Only that one re-weights the classes.
    loss_scale: LossScale | None = None
    own_variables: tuple[keras.Variable, ...] = ()  # Those that no stored model has.
    guesses: PseudoLabels | None = None  # For the stream's last rows.

    @property
    def steps(self) -> int:
        return self.spec.num_epochs * self.sampler.steps_per_epoch

    @property
    def trained(self) -> list[keras.Variable]:
        return self.model.trainable_weights + self.loss.trainable_weights

    @property
    def state(self) -> list[keras.Variable]:
        """What a checkpoint needs beside the weights."""
        scale = self.loss_scale.variables if self.loss_scale else []
        return [*self.optimizer.variables, *scale, *self.own_variables]

    @property
    def uses_xla(self) -> bool:
        """By default on one GPU alone. It slows a step on a CPU."""
        asked = self.spec.xla if isinstance(self.spec, BackboneStage) else False
        is_alone = self.stream.workers.strategy.num_replicas_in_sync == 1
        return has_gpu() and is_alone if asked is None else asked

    def batches(self, first_step: int) -> Iterator[tuple[Any, np.ndarray]]:
        """This worker's inputs and labels for each pass, without end.

        A picture's augmentation depends on its step and place alone, so neither the number of
        replicas nor a restart changes what the model sees.
        """
        sampler, workers = self.sampler, self.stream.workers
        slots = np.arange(sampler.batch_size).reshape(workers.strategy.num_replicas_in_sync, -1)
        own = slots[list(workers.own_replicas)].ravel().tolist()
        drawn = (
            (rows[slot], (sampler.seed, step * len(rows) + slot))
            for step, rows in enumerate(sampler.batches(first_step), first_step)
            for slot in own
        )
        loaded = self.stream.surviving(drawn, ahead=2 * len(own))
        per_pass = len(own) // self.spec.accumulation_steps
        while True:
            inputs, rows = zip(*itertools.islice(loaded, per_pass), strict=True)
            yield stacked(inputs), self._targets(np.array(rows))

    def _targets(self, rows: np.ndarray) -> np.ndarray:
        """A label for each row, or where some are guesses, probabilities."""
        labels = self.sampler.labels
        return self.guesses.targets(labels, rows) if self.guesses else labels[rows]


class PassResult(NamedTuple):
    """One replica's shares of the global batch's gradients, and of its loss and accuracy."""

    gradients: list[tf.Tensor]
    figures: tf.Tensor


def make_step(stage: Stage) -> Callable[[Iterator[Any], tf.Tensor], tf.Tensor]:
    """A function that trains on the next batch.

    It takes this worker's vote to stop, 0 or 1, and gives the loss, the accuracy and all the votes.
    """
    workers, passes = stage.stream.workers, stage.spec.accumulation_steps
    plain = functools.partial(_pass, stage, stage.stream.as_model())

    def compiled(*batch: Any) -> PassResult:
        # A function for each replica, since XLA binds it to the variables of one device.
        return tf.function(plain, autograph=False, jit_compile=True)(*batch)

    def one_pass(batch: tuple[Any, np.ndarray]) -> PassResult:
        shares = tuple(map(workers.spread, batch))
        return workers.strategy.run(compiled if stage.uses_xla else plain, shares)

    def add(*both: PassResult) -> PassResult:
        return workers.strategy.run(functools.partial(tf.nest.map_structure, tf.add), both)

    traced = functools.partial(tf.function, autograph=False)
    update = functools.partial(_update, stage)
    if passes == 1:
        whole = traced(lambda batch, vote: update(one_pass(batch), vote))
        return lambda batches, vote: whole(next(batches), vote)
    # A call for each pass, or TensorFlow would run them side by side and save no memory.
    one_pass, add, update = traced(one_pass), traced(add), traced(update)
    return lambda batches, vote: update(
        functools.reduce(add, map(one_pass, itertools.islice(batches, passes))), vote
    )


def _pass(stage: Stage, frozen: keras.Model | None, inputs: Any, labels: tf.Tensor) -> PassResult:
    inputs = tf.nest.map_structure(lambda x: tf.cast(x, tf.float32), inputs)
    if frozen:
        inputs = frozen(inputs, training=False)
    if isinstance(inputs, dict):
        inputs = {name: inputs[name] for name in stage.model.input}
    step = tf.cast(stage.optimizer.iterations, tf.int32)
    reweight = (step >= round(stage.steps * stage.loss.objective.reweight_after)) & stage.is_last
    # Every term is a mean over this pass, and the optimiser sums over the replicas.
    share = 1 / (stage.stream.workers.strategy.num_replicas_in_sync * stage.spec.accumulation_steps)
    inputs, targets = _mixed(stage, step, inputs, labels) if stage.spec.mixup else (inputs, labels)
    with tf.GradientTape() as tape:
        logits = stage.model(inputs, training=True)
        loss = stage.loss(targets, logits, reweight)
        loss = sum(stage.model.losses + stage.loss.losses, loss)
        target = loss * share * (stage.loss_scale.factor if stage.loss_scale else 1.0)
    gradients = list(map(tf.convert_to_tensor, tape.gradient(target, stage.trained)))
    right = tf.argmax(logits, axis=1) == tf.argmax(as_targets(labels, logits), axis=1)
    return PassResult(
        gradients, share * tf.stack([loss, tf.reduce_mean(tf.cast(right, tf.float32))])
    )


def _mixed(stage: Stage, step: tf.Tensor, pixels: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    """Mixup (Zhang et al. 2018) of a pass with its own reverse. Each picture stays the main one."""
    alpha = stage.spec.mixup
    draws = np.random.default_rng(stage.sampler.seed).beta(alpha, alpha, stage.steps)
    own = tf.gather(np.maximum(draws, 1 - draws).astype(np.float32), step)
    rows = labels if len(labels.shape) == 2 else tf.one_hot(labels, stage.model.output.shape[-1])
    return [own * x + (1 - own) * tf.reverse(x, [0]) for x in (pixels, rows)]


def _update(stage: Stage, total: PassResult, vote: tf.Tensor) -> tf.Tensor:
    strategy, scale = stage.stream.workers.strategy, stage.loss_scale

    def apply(gradients: list[tf.Tensor]) -> None:
        unscaled = [gradient / scale.factor for gradient in gradients] if scale else gradients
        stage.optimizer.apply(unscaled, stage.trained)

    def summary(own: PassResult) -> tf.Tensor:
        size = tf.add_n([tf.reduce_sum(gradient) for gradient in own.gradients]) if scale else 0.0
        return tf.concat([own.figures, [vote, size]], axis=0)

    summed = strategy.reduce("SUM", strategy.run(summary, (total,)), axis=None)
    if scale:
        overflowed = ~tf.math.is_finite(summed[-1])
        scale.update(overflowed, lambda: strategy.run(apply, (total.gradients,)))
    else:
        strategy.run(apply, (total.gradients,))
    return summed[:-1]
