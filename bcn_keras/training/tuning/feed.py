"""Feeds a stage's batches to its replicas, from any step on, and mends what cannot be read."""

import itertools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import numpy as np
import tensorflow as tf

from bcn_keras.common.batches import stacked
from bcn_keras.common.console import log
from bcn_keras.common.devices import is_out_of_memory
from bcn_keras.common.errors import UserError, first_line
from bcn_keras.common.runtime import has_gpu
from bcn_keras.common.workers import LOST_WORKER
from bcn_keras.dataset.identity import inspect_pictures
from bcn_keras.features.cache import VanishedError
from bcn_keras.training.input.pipeline import PicturePipeline, as_written
from bcn_keras.training.input.sources import PictureSources, open_sources
from bcn_keras.training.tuning.step import Pass, Stage

STEPS_AHEAD = 2
MAX_VANISHED_PICTURES = 100
MAX_MENDINGS = 3  # For one step. More files may go while the first are looked for.


class Feed:
    """Gives each step's passes, which a thread fetches from the input pipeline one step ahead.

    A picture that has vanished is passed over, since a deleted file should not end a long job. The
    next one in the table stands in for it.

    Args:
        stage: The stage, with its sampler and its inputs.
        first_step: The number of steps that are done.
    """

    def __init__(self, stage: Stage, first_step: int) -> None:
        self._stage = stage
        self._step = first_step
        self._vanished: set[int] = set()
        self._copied_afresh: set[int] = set()
        self._thread = ThreadPoolExecutor(1)
        self._pictures = stage.pipeline.pictures
        self._sources = self._open_sources()
        self._next: Future[list[Pass]]
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    @property
    def is_ready(self) -> bool:
        """Whether `take` would return at once."""
        return self._next.done()

    def take(self) -> list[Pass]:
        """Returns the next step's passes, each of which lies on the replicas' devices.

        Raises:
            UserError: If too many pictures have gone, or the inputs cannot be read at all.
        """
        for failures in itertools.count():
            try:
                passes = self._next.result()
                break
            except tf.errors.OpError as error:
                if isinstance(error, LOST_WORKER) or is_out_of_memory(error):
                    raise
                if failures == MAX_MENDINGS:
                    raise UserError(
                        f"The pictures of step {self._step + 1} cannot be read: "
                        f"{first_line(error)}. The same command goes on from the last checkpoint."
                    ) from None
            self._mend(has_failed_before=failures > 0)
        self._step += 1
        self._next = self._thread.submit(self._fetch, self._batches)
        return passes

    def restart(self, stage: Stage, first_step: int) -> None:
        """Goes on from `first_step`, with the passes of a `stage` that has the same pictures."""
        self._stage, self._step = stage, first_step
        self._start()

    def _start(self) -> None:
        self._batches = iter(distributed_batches(self._stage, self._sources, self._step))
        self._next = self._thread.submit(self._fetch, self._batches)

    def _fetch(self, batches: Iterator[Pass]) -> list[Pass]:
        return [next(batches) for _ in range(self._stage.spec.accumulation_steps)]

    def _mend(self, has_failed_before: bool) -> None:
        """Looks at the files again. If that has not helped, Pillow copies the step's pictures."""
        rows = next(self._stage.sampler.batches(self._step))
        if self._pictures is None:
            list(self._stage.pipeline.load(rows))  # It raises the error in its own words.
        else:
            self._pictures = inspect_pictures(self._pictures)
        if has_failed_before:
            self._copied_afresh.update(rows.tolist())
        self._sources = self._open_sources()
        self._start()

    def _open_sources(self) -> PictureSources | None:
        """Opens the pictures, if the stage reads pictures, and warns of each that has vanished."""
        pictures, stage = self._pictures, self._stage
        if pictures is None:
            return None
        sources = open_sources(pictures, stage.framing, stage.spec.augmenting, self._copied_afresh)
        for row in sorted(sources.problems.keys() - self._vanished):
            path = pictures.paths[row]
            if len(sources.problems) > min(len(pictures) // 2, MAX_VANISHED_PICTURES):
                raise VanishedError(path, sources.problems[row])
            log.warning("%s has gone or changed, and is passed over.", path)
        self._vanished = set(sources.problems)
        return sources


def distributed_batches(stage: Stage, sources: PictureSources | None, first_step: int) -> Any:
    """Returns the endless dataset of a stage's passes, which prefetches to each replica's device.

    Args:
        stage: The stage.
        sources: Its pictures, or `None` if it reads cached features.
        first_step: The first step to give.
    """
    workers, batch_size = stage.workers, stage.sampler.batch_size
    per_worker = batch_size // workers.count
    slots = slice(workers.index * per_worker, (workers.index + 1) * per_worker)
    pass_size = batch_size // (stage.num_replicas * stage.spec.accumulation_steps)

    def on_this_worker(_: tf.distribute.InputContext) -> tf.data.Dataset:
        draws = _draws(stage, first_step, vanished=list(sources.problems) if sources else [])
        if sources:
            pipeline = PicturePipeline(sources, stage.framing, stage.spec.augmenting, slots)
            batches = pipeline.batches(draws, pass_size, drop_remainder=True)
        else:
            batches = _feature_batches(stage, draws, slots, pass_size)
        with_targets = batches.map(as_written(lambda inputs, rows: (inputs, stage.targets(rows))))
        # Or the workers would ask each other at every step whether there is more.
        endless = tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
        return with_targets.apply(endless).prefetch(STEPS_AHEAD * per_worker // pass_size)

    batches = workers.strategy.distribute_datasets_from_function(on_this_worker)
    if isinstance(batches, tf.data.Dataset) and has_gpu():  # With no strategy, it has not moved.
        return batches.apply(tf.data.experimental.prefetch_to_device("/GPU:0", STEPS_AHEAD))
    return batches


def _draws(stage: Stage, first_step: int, vanished: list[int]) -> tf.data.Dataset:
    """Returns each step's rows, on all workers, with its seed. NumPy draws an epoch at a time."""
    sampler = stage.sampler
    all_rows = np.arange(len(sampler.labels))
    surviving = np.delete(all_rows, vanished)
    stand_ins = surviving[np.searchsorted(surviving, all_rows) % len(surviving)]
    first_epoch, steps_done = divmod(first_step, sampler.steps_per_epoch)

    @as_written
    def draw_epoch(number: tf.Tensor) -> tf.Tensor:
        rows = tf.numpy_function(lambda n: stand_ins[sampler.epoch(int(n))], [number], tf.int64)
        return tf.ensure_shape(rows, (sampler.steps_per_epoch, sampler.batch_size))

    @as_written
    def with_seed(step: tf.Tensor, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return rows, tf.stack([tf.constant(sampler.seed, tf.int64), step])

    epochs = tf.data.Dataset.counter(first_epoch).map(draw_epoch).prefetch(1)
    return epochs.unbatch().skip(steps_done).enumerate(first_step).map(with_seed)


def _feature_batches(
    stage: Stage, draws: tf.data.Dataset, slots: slice, pass_size: int
) -> tf.data.Dataset:
    """Returns batches of (features, rows), which are read from the cache or from memory."""
    [example] = stage.pipeline.load(np.zeros(1, int))

    def load(rows: np.ndarray) -> list[np.ndarray]:
        return tf.nest.flatten(stacked(list(stage.pipeline.load(rows))))

    @as_written
    def with_features(rows: tf.Tensor) -> tuple[Any, tf.Tensor]:
        shapes = [(pass_size, *array.shape) for array in tf.nest.flatten(example)]
        arrays = tf.numpy_function(load, [rows], [tf.float32] * len(shapes))
        features = list(map(tf.ensure_shape, tf.nest.flatten(arrays), shapes))
        return tf.nest.pack_sequence_as(example, features), rows

    passes = draws.map(as_written(lambda rows, _: tf.reshape(rows[slots], (-1, pass_size))))
    return passes.unbatch().map(with_features)
