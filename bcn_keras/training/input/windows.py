"""The part of each picture that a batch shows: its *window*, as (top, left, height, width)."""

import math

import tensorflow as tf

from bcn_keras.images.augmentation import (
    CROP_AREA_RANGE,
    CROP_ASPECT_RANGE,
    RANDOM_CROP_FRACTION,
    Augmentation,
)
from bcn_keras.images.framing import PictureSpec
from bcn_keras.images.graph_framing import kept_extent

ATTEMPTS = 10  # At a random area and shape that fit into the picture.


def draw_windows(
    sizes: tf.Tensor, spec: PictureSpec, augmentation: Augmentation, seed: tf.Tensor
) -> tf.Tensor:
    """Returns a window for each (height, width): a random crop, or else what `framed` keeps."""
    shape_seed, position_seed = tf.unstack(tf.random.split(seed))
    positions = tf.random.stateless_uniform(tf.shape(sizes), position_seed, dtype=tf.float64)
    if augmentation == "resized_crop":
        extents = random_extents(sizes, CROP_AREA_RANGE, CROP_ASPECT_RANGE, shape_seed)
        squares = tf.reduce_min(sizes, axis=1, keepdims=True)
        return placed(tf.where(extents > 0, extents, squares), sizes, positions)
    if augmentation == "crop":
        fraction = spec.crop_fraction if spec.crop_fraction < 1 else RANDOM_CROP_FRACTION
        return placed(kept_extent(sizes, spec, fraction), sizes, positions)
    return placed(kept_extent(sizes, spec, spec.crop_fraction), sizes, positions=0.5)


def random_extents(
    sizes: tf.Tensor, areas: tuple[float, float], aspects: tuple[float, float], seed: tf.Tensor
) -> tf.Tensor:
    """Draws for each size the first (height, width) that fits into it, or zeros if none does.

    Args:
        sizes: (pictures, 2).
        areas: The range of its share of the picture's area.
        aspects: The range of its width over its height, which is drawn on a log scale.
        seed: Decides the draws.
    """
    shape = (tf.shape(sizes)[0], ATTEMPTS)
    area_seed, aspect_seed = tf.unstack(tf.random.split(seed))
    limits = tf.cast(sizes, tf.float32)[:, None]
    area = tf.random.stateless_uniform(shape, area_seed, *areas) * tf.reduce_prod(limits, axis=-1)
    aspect = tf.exp(tf.random.stateless_uniform(shape, aspect_seed, *map(math.log, aspects)))
    drawn = tf.round(tf.sqrt(tf.stack([area / aspect, area * aspect], axis=-1)))
    fits = tf.reduce_all((drawn >= 1) & (drawn <= limits), axis=-1)
    fitting = tf.cast(tf.where(fits[..., None], drawn, 0.0), tf.int32)
    return tf.gather(fitting, tf.argmax(fits, axis=1), batch_dims=1)


def placed(extents: tf.Tensor, sizes: tf.Tensor, positions: tf.Tensor | float) -> tf.Tensor:
    """Returns windows at `positions`, which run from 0 at the top left to 1 at the bottom right."""
    corners = tf.floor(tf.cast(sizes - extents + 1, tf.float64) * positions)
    return tf.concat([tf.cast(corners, tf.int32), extents], axis=-1)


def inside(window: tf.Tensor, side: int) -> tf.Tensor:
    """Returns a mask, (side, side, 1), of the pixels of a square that lie in the window."""
    top, left, height, width = tf.unstack(window, 4)
    places = tf.range(side)
    in_rows = (places >= top) & (places < top + height)
    in_columns = (places >= left) & (places < left + width)
    return (in_rows[:, None] & in_columns)[..., None]
