"""The `Engine` on TensorFlow, for one device or all of a machine's."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.common.batches import stacked, unbatched
from bcn_keras.common.console import log
from bcn_keras.common.errors import UserError
from bcn_keras.common.runtime import has_gpu
from bcn_keras.common.workers import Workers
from bcn_keras.models.graphs import for_inference

# On a CPU a larger batch only falls out of the processor's cache.
CPU_BATCH, GPU_BATCH = 16, 64


class KerasEngine:
    """Runs a Keras model in batches, on a graph that is traced once.

    When the device's memory is full, it halves its batch and goes on.
    """

    def __init__(self, model: keras.Model, workers: Workers | None = None) -> None:
        self.model = model
        self.workers = workers or Workers()
        self.per_replica = GPU_BATCH if has_gpu() else CPU_BATCH
        self._replicas = len(self.workers.local_replicas)
        signature = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape), model.input)
        self._forward = tf.function(self._run_on_replicas, [signature], autograph=False)

    @classmethod
    def optimised(cls, model: keras.Model, dtype: str, workers: Workers | None) -> Self:
        """Returns an engine for the model's faster inference graph, which computes in `dtype`."""
        workers = workers or Workers()
        with workers.strategy.scope():
            return cls(for_inference(model, dtype), workers)

    def __call__(self, rows: Iterable[Any]) -> Iterator[Any]:
        rows = iter(rows)
        while taken := list(itertools.islice(rows, self.per_replica * self._replicas)):
            # Every replica gets as many rows, and at least two: oneDNN is slow on a lone picture.
            size = max(math.ceil(len(taken) / self._replicas), min(self.per_replica, 2))
            padding = taken[-1:] * (size * self._replicas - len(taken))
            batch = stacked(taken + padding)
            if isinstance(batch, dict):
                batch = {name: batch[name] for name in self.model.input}
            try:
                results = self._forward(tf.nest.map_structure(np.float32, batch))
            except tf.errors.ResourceExhaustedError:
                self.per_replica = _halved(size)
                rows = itertools.chain(taken, rows)
            else:
                arrays = tf.nest.map_structure(lambda tensor: tensor.numpy(), results)
                yield from itertools.islice(unbatched(arrays), len(taken))

    def _run_on_replicas(self, batch: Any) -> Any:
        strategy = self.workers.strategy
        results = strategy.run(
            lambda inputs: self.model(inputs, training=False), (self.workers.spread(batch),)
        )
        by_replica = strategy.experimental_local_results(results)
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, axis=0), *by_replica)


def _halved(batch_size: int) -> int:
    """Returns half of a batch that has filled the memory, or refuses if it was one picture."""
    if batch_size == 1:
        raise UserError(
            "The device's memory is too small for one picture. Close other programs that use it, "
            "or train with a lower --image_size or a smaller --backbone."
        ) from None
    log.info("The device's memory is full, so it now takes %d at a time.", batch_size // 2)
    return batch_size // 2
