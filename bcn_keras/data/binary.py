"""Reading file headers inside a TensorFlow graph."""

import numpy as np
import tensorflow as tf


def starts_with(contents: tf.Tensor, signature: bytes) -> tf.Tensor:
    return tf.strings.substr(contents, 0, len(signature)) == signature


def split_once(contents: tf.Tensor, marker: tf.Tensor | bytes) -> tf.Tensor:
    """What comes before and after the first `marker`, or `contents` alone if it has none."""
    return tf.raw_ops.StringSplitV2(input=[contents], sep=marker, maxsplit=1).values


def read_integer(
    data: tf.Tensor, offsets: tf.Tensor | int, size: int, little_endian: tf.Tensor | bool
) -> tf.Tensor:
    """The unsigned `size`-byte integers at `offsets` in uint8 `data`. No offset can fail."""
    positions = tf.cast(offsets, tf.int64)[..., None] + np.arange(size)
    positions = tf.minimum(positions, tf.size(data, tf.int64) - 1)
    places = 256 ** np.arange(size, dtype=np.int64)
    digits = tf.cast(tf.gather(data, positions), tf.int64)
    return tf.reduce_sum(digits * tf.where(little_endian, places, places[::-1]), axis=-1)
