"""The `Engine` on TensorFlow, for one device or all of a machine's."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Self

import keras
import tensorflow as tf

from bcn_keras.common.batches import stacked, unbatched
from bcn_keras.common.console import log
from bcn_keras.common.devices import is_out_of_memory
from bcn_keras.common.errors import UserError
from bcn_keras.common.parallel import in_lists, in_parallel
from bcn_keras.common.runtime import has_gpu
from bcn_keras.common.workers import Workers
from bcn_keras.models.graphs import for_inference

# On a CPU a larger batch only falls out of the processor's cache.
CPU_BATCH, GPU_BATCH = 16, 64


class KerasEngine:
    """Runs a Keras model in batches, each of which is divided among this machine's replicas.

    When the device's memory is full, it halves its batch and goes on.
    """

    def __init__(self, model: keras.Model, workers: Workers | None = None) -> None:
        self.model = model
        self.workers = workers or Workers()
        self.per_replica = GPU_BATCH if has_gpu() else CPU_BATCH
        self._replicas = len(self.workers.local_replicas)
        self._graph = functools.cache(self._trace)
        self._tracing = threading.Lock()

    @classmethod
    def optimised(cls, model: keras.Model, dtype: str, workers: Workers | None) -> Self:
        """Returns an engine for the model's faster inference graph, which computes in `dtype`."""
        workers = workers or Workers()
        with workers.strategy.scope():
            return cls(for_inference(model, dtype), workers)

    def __call__(self, rows: Iterable[Any], names: Collection[str] = ()) -> Iterator[Any]:
        """Yields the outputs for each row of inputs, in order: the named ones, or else all."""
        run = functools.partial(self._run_within_memory, names=tuple(names))
        batches = in_lists(rows, self.per_replica * self._replicas)
        # While a GPU computes one batch, a second thread stacks and sends the next.
        results = in_parallel(run, batches, threads=2 if has_gpu() else 1)
        return itertools.chain.from_iterable(results)

    def _run_within_memory(self, rows: list[Any], names: tuple[str, ...]) -> list[Any]:
        """Returns the rows' outputs, from as many calls as the device's memory asks for."""
        outputs: list[Any] = []
        while len(outputs) < len(rows):
            taken = rows[len(outputs) :][: self.per_replica * self._replicas]
            # Every replica gets as many rows, and at least two: oneDNN is slow on a lone picture.
            size = max(math.ceil(len(taken) / self._replicas), min(self.per_replica, 2))
            padding = taken[-1:] * (size * self._replicas - len(taken))
            try:
                results = self._forward(stacked(taken + padding), names)
            except tf.errors.OpError as error:
                if not is_out_of_memory(error):
                    raise
                self.per_replica = _halved(size)
            else:
                outputs += itertools.islice(unbatched(results), len(taken))
        return outputs

    def _forward(self, batch: Any, names: tuple[str, ...]) -> Any:
        """Returns a batch's outputs. Pixels travel to the device as bytes, not as floats."""
        if isinstance(batch, dict):
            batch = {name: batch[name] for name in self.model.input}
        dtypes = tuple(array.dtype for array in tf.nest.flatten(batch))
        with self._tracing:
            graph = self._graph(dtypes, names)
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), graph(batch))

    def _trace(self, dtypes: tuple[Any, ...], names: tuple[str, ...]) -> Callable[[Any], Any]:
        """Returns the graph for inputs of these dtypes. It leaves out what no name asks for."""
        strategy = self.workers.strategy

        def on_replica(inputs: Any) -> Any:
            floats = tf.nest.map_structure(lambda tensor: tf.cast(tensor, tf.float32), inputs)
            outputs = self.model(floats, training=False)
            return {name: outputs[name] for name in names} if names else outputs

        def on_all_replicas(batch: Any) -> Any:
            results = strategy.run(on_replica, (self.workers.spread(batch),))
            by_replica = strategy.experimental_local_results(results)
            return tf.nest.map_structure(lambda *parts: tf.concat(parts, axis=0), *by_replica)

        inputs = tf.nest.flatten(self.model.input)
        specs = [tf.TensorSpec(x.shape, dtype) for x, dtype in zip(inputs, dtypes, strict=True)]
        signature = tf.nest.pack_sequence_as(self.model.input, specs)
        function = tf.function(on_all_replicas, [signature], autograph=False)
        function.get_concrete_function()
        return function


def _halved(batch_size: int) -> int:
    """Returns half of a batch that has filled the memory, or refuses if it was one picture."""
    if batch_size == 1:
        raise UserError(
            "The device's memory is too small for one picture. Close other programs that use it, "
            "or train with a lower --image_size or a smaller --backbone."
        ) from None
    log.info("The device's memory is full, so it now takes %d at a time.", batch_size // 2)
    return batch_size // 2
