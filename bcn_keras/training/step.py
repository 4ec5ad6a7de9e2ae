"""One optimiser step, the same under every strategy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.data.feeds import training_batches
from bcn_keras.data.sampling import Sampler
from bcn_keras.models.classifier import chain
from bcn_keras.training.objective import Objective
from bcn_keras.training.sources import Source


@dataclass(frozen=True)
class Stage:
    """A run of steps that trains `model` on the outputs of `source`."""

    name: str
    source: Source
    sampler: Sampler
    model: keras.Model
    objective: Objective
    optimizer: keras.optimizers.Optimizer
    steps: int
    reweight_from: int

    @property
    def trained(self) -> list[keras.Variable]:
        return self.model.trainable_weights + self.objective.trainable_weights

    def batches(self, first_step: int) -> Iterator[Any]:
        """Each replica gets its own slice of every global batch."""
        steps, slots = range(first_step, self.steps), np.arange(self.sampler.batch_size)

        def shard(context: tf.distribute.InputContext) -> tf.data.Dataset:
            own = slots.reshape(context.num_input_pipelines, -1)[context.input_pipeline_id]
            per_replica = context.get_per_replica_batch_size(len(slots))
            return training_batches(self.source.feed, self.sampler, steps, own, per_replica)

        return iter(self.source.strategy.distribute_datasets_from_function(shard))


def make_step(stage: Stage) -> Callable[[Iterator[Any]], tf.Tensor]:
    """A function that trains on the next batch, and gives its loss and accuracy."""
    strategy, variables = stage.source.strategy, stage.trained
    frozen = chain(*stage.source.frozen) if stage.source.frozen else None

    def replica_step(inputs: Any, labels: tf.Tensor) -> tf.Tensor:
        if frozen:
            inputs = frozen(inputs, training=False)
        if isinstance(inputs, dict):
            inputs = {name: inputs[name] for name in stage.model.input}
        reweight = tf.cast(stage.optimizer.iterations, tf.int32) >= stage.reweight_from
        with tf.GradientTape() as tape:
            logits = stage.model(inputs, training=True)
            loss = stage.objective(labels, logits, reweight)
            # Every term is a mean over this replica, and the optimiser sums over the replicas.
            loss = sum(stage.model.losses + stage.objective.losses, loss)
            share = loss / strategy.num_replicas_in_sync
        stage.optimizer.apply(tape.gradient(share, variables), variables)
        right = tf.argmax(logits, axis=1, output_type=tf.int32) == labels
        return tf.stack([loss, tf.reduce_mean(tf.cast(right, tf.float32))])

    @tf.function(autograph=False)
    def step(batches: Iterator[Any]) -> tf.Tensor:
        return strategy.reduce("MEAN", strategy.run(replica_step, next(batches)), axis=None)

    return step
