"""A model's outputs through TensorFlow, on one device or many."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from bcn_keras.console import log, progress
from bcn_keras.data.feeds import Feed, ordered_batches
from bcn_keras.distribute.workers import Workers
from bcn_keras.errors import UserError, first_line
from bcn_keras.features.engines import Outputs
from bcn_keras.models.acceleration import accompanied, for_inference, has_bfloat16

# On a CPU a larger batch only falls out of the processor's cache.
CPU_BATCH, GPU_BATCH = 16, 64


def prefers_tensorflow(precision: str) -> bool:
    """ONNX Runtime is installed for the CPU alone, and has no bfloat16 there."""
    return _has_gpu() or (precision == "bfloat16" and has_bfloat16())


def _has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def _halved(batch_size: int) -> int:
    if batch_size == 1:
        raise UserError(
            "The device's memory is too small for one picture. Close other programs that use it, "
            "or train with a lower --image_size or a smaller --backbone."
        ) from None
    log.info("The device's memory is full, so it now takes %d at a time.", batch_size // 2)
    return batch_size // 2


class KerasEngine:
    """An `engines.Engine` on TensorFlow."""

    def __init__(self, model: keras.Model, precision: str = "float32") -> None:
        folded = for_inference(model, precision if has_bfloat16() else "float32")
        signature = [tf.TensorSpec(model.input.shape)]
        self._forward = tf.function(lambda x: folded(x, training=False), signature, autograph=False)
        self.batch_size = GPU_BATCH if _has_gpu() else CPU_BATCH

    def __call__(self, pictures: Iterable[np.ndarray]) -> Iterator[Outputs]:
        pictures = iter(pictures)
        while batch := list(itertools.islice(pictures, self.batch_size)):
            pixels = np.stack(batch, dtype=np.float32)
            try:
                results = self._forward(pixels if _has_gpu() else accompanied(pixels))
            except tf.errors.ResourceExhaustedError:
                self.batch_size = _halved(len(batch))
                pictures = itertools.chain(batch, pictures)
            else:
                yield from each_row([_first_rows(results, len(batch))])


class Inference:
    """Traces `model` once, for any number of feeds. Without a model it gives a feed's rows."""

    def __init__(
        self, model: keras.Model | None, strategy: tf.distribute.Strategy | None = None
    ) -> None:
        self.strategy = strategy = strategy or tf.distribute.get_strategy()
        self.per_replica = GPU_BATCH if _has_gpu() else CPU_BATCH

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
        done = 0
        with progress(description, len(feed)) as bar:
            while done < len(feed):
                try:
                    for outputs, count in self._batches(feed.take(np.arange(done, len(feed)))):
                        yield outputs
                        done += count
                        bar.update(count)
                except (tf.errors.NotFoundError, tf.errors.PermissionDeniedError) as error:
                    raise UserError(f"A file has gone: {first_line(error)}. Run again.") from None
                except tf.errors.ResourceExhaustedError:
                    if not Workers(self.strategy).is_alone:  # The others would not follow.
                        raise
                    self.per_replica = _halved(self.per_replica)

    def _batches(self, feed: Feed) -> Iterator[tuple[Any, int]]:
        batch_size = self.per_replica * self.strategy.num_replicas_in_sync
        # Every replica needs a full batch, so the last row is repeated, and cut off again below.
        rows = np.minimum(np.arange(len(feed) + -len(feed) % batch_size), len(feed) - 1)

        def shard(context: tf.distribute.InputContext) -> tf.data.Dataset:
            workers = context.num_input_pipelines
            own = rows.reshape(-1, workers, batch_size // workers)[:, context.input_pipeline_id]
            return ordered_batches(feed.take(own.ravel()), self.per_replica)

        batches = iter(self.strategy.distribute_datasets_from_function(shard))
        for start in range(0, len(feed), batch_size):
            count = min(batch_size, len(feed) - start)
            yield _first_rows(self._forward(next(batches)), count), count


def _first_rows(results: Any, count: int) -> Any:
    return tf.nest.map_structure(lambda tensor: tensor.numpy()[:count], results)


def each_row(batches: Iterable[Outputs]) -> Iterator[Outputs]:
    for batch in batches:
        yield from (dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True))


def joined(batches: Iterator[Any]) -> Any:
    """Many batches as one."""
    return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches)
