"""tf.data pipelines over pictures, or over anything else that is loaded by a key."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.data.sampling import Sampler
from bcn_keras.data.transforms import prepare

View = Literal["plain", "mirrored", "turned"]
VIEWS: dict[View, Callable[[tf.Tensor], tf.Tensor]] = {
    "plain": lambda pixels: pixels,
    "mirrored": lambda pixels: tf.reverse(pixels, [1]),
    "turned": tf.image.rot90,
}


@dataclass(frozen=True)
class Feed:
    """A key for each row, and the graph function that loads it. In training it gets a seed."""

    keys: np.ndarray
    load: Callable[[tf.Tensor, tf.Tensor | None], Any]

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, rows: np.ndarray) -> "Feed":
        return Feed(self.keys[rows], self.load)


def file_keys(paths: Iterable[str | os.PathLike[str]]) -> np.ndarray:
    return np.array([os.fsencode(path) for path in paths], object)


def picture_feed(files: Iterable[str], settings: PictureSettings, view: View = "plain") -> Feed:
    def load(file: tf.Tensor, seed: tf.Tensor | None) -> tf.Tensor:
        return VIEWS[view](_preparation(settings)(tf.io.read_file(file), seed))

    return Feed(file_keys(files), load)


@functools.cache
def _preparation(settings: PictureSettings) -> Callable[..., tf.Tensor]:
    """Traced once for all feeds: the decoder's many branches take most of a second."""
    return tf.function(lambda contents, seed: prepare(contents, settings, seed), autograph=False)


def array_feed(arrays: dict[str, np.ndarray]) -> Feed:
    # Variables, since tf.data would copy constants into its graph, several times.
    with tf.device("CPU"):
        tables = {name: tf.Variable(array, trainable=False) for name, array in arrays.items()}
    rows = np.arange(len(next(iter(arrays.values()))))
    return Feed(rows, lambda row, _: {name: t.sparse_read(row) for name, t in tables.items()})


def ordered_batches(feed: Feed, batch_size: int) -> tf.data.Dataset:
    """Full batches, in order and without augmentation."""
    keys = tf.data.Dataset.from_tensor_slices(feed.keys)
    loaded = keys.map(_untraced(lambda key: feed.load(key, None)), tf.data.AUTOTUNE)
    return loaded.batch(batch_size, drop_remainder=True).prefetch(2)


def training_batches(
    feed: Feed, sampler: Sampler, steps: range, slots: np.ndarray, batch_size: int
) -> tf.data.Dataset:
    """Batches of (inputs, labels) from the positions `slots` of each step's global batch.

    A picture's augmentation depends on its step and position alone, so neither the number of
    replicas nor a restart changes what the model sees.
    """

    def drawn() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        # Steps to spare make up for pictures that vanish while the job runs.
        spare = itertools.islice(sampler.batches(steps.start), 2 * len(steps) + 1)
        for step, rows in enumerate(spare, steps.start):
            yield feed.keys[rows[slots]], sampler.labels[rows[slots]], step * len(rows) + slots

    def load(key: tf.Tensor, label: tf.Tensor, position: tf.Tensor) -> tuple[Any, tf.Tensor]:
        return feed.load(key, tf.stack([tf.constant(sampler.seed, tf.int64), position])), label

    types = (tf.as_dtype(feed.keys.dtype), tf.int32, tf.int64)
    signature = tuple(tf.TensorSpec([len(slots)], dtype) for dtype in types)
    rows = tf.data.Dataset.from_generator(drawn, output_signature=signature).prefetch(8).unbatch()
    loaded = rows.map(_untraced(load), tf.data.AUTOTUNE).ignore_errors(log_warning=True)
    return loaded.batch(batch_size, drop_remainder=True).prefetch(2)


# These functions hold no Python control flow on tensors, and AutoGraph takes seconds to see that.
_untraced = tf.autograph.experimental.do_not_convert
