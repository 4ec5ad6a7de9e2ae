"""A model's outputs for every row of a feed, on one device or many."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.console import progress
from bcn_keras.data.feeds import Feed, ordered_batches
from bcn_keras.errors import UserError, first_line

# On a CPU a larger batch only falls out of the processor's cache.
CPU_BATCH, GPU_BATCH = 16, 64


class Inference:
    """Traces `model` once, for any number of feeds. Without a model it gives a feed's rows."""

    def __init__(
        self, model: keras.Model | None, strategy: tf.distribute.Strategy | None = None
    ) -> None:
        self.strategy = strategy = strategy or tf.distribute.get_strategy()
        self.per_replica = GPU_BATCH if tf.config.list_logical_devices("GPU") else CPU_BATCH

        def forward(batch: Any) -> Any:
            if model is not None:
                if isinstance(batch, dict):
                    batch = {name: batch[name] for name in model.input}
                batch = strategy.run(lambda inputs: model(inputs, training=False), (batch,))
            # Leaf by leaf: given a structure, `gather` quietly gives the first replica's alone.
            return tf.nest.map_structure(lambda part: strategy.gather(part, axis=0), batch)

        self._forward = tf.function(forward, autograph=False)

    def __call__(self, feed: Feed, description: str | None = "Scoring") -> Iterator[Any]:
        """Yields the outputs in batches, as NumPy arrays: each row once, in order."""
        if not len(feed):
            return
        batch_size = self.per_replica * self.strategy.num_replicas_in_sync
        # Every replica needs a full batch, so the last row is repeated, and cut off again below.
        rows = np.minimum(np.arange(len(feed) + -len(feed) % batch_size), len(feed) - 1)

        def shard(context: tf.distribute.InputContext) -> tf.data.Dataset:
            workers = context.num_input_pipelines
            own = rows.reshape(-1, workers, batch_size // workers)[:, context.input_pipeline_id]
            return ordered_batches(feed.take(own.ravel()), self.per_replica)

        batches = iter(self.strategy.distribute_datasets_from_function(shard))
        with progress(description, len(feed)) as bar:
            for start in range(0, len(feed), batch_size):
                count = min(batch_size, len(feed) - start)
                try:
                    yield _first_rows(self._forward(next(batches)), count)
                except (tf.errors.NotFoundError, tf.errors.PermissionDeniedError) as error:
                    raise UserError(f"A file has gone: {first_line(error)}. Run again.") from None
                bar.update(count)


def _first_rows(results: Any, count: int) -> Any:
    return tf.nest.map_structure(lambda tensor: tensor.numpy()[:count], results)


def joined(batches: Iterator[Any]) -> Any:
    """Many batches as one."""
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)
