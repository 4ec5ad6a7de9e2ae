"""From encoded bytes to the model's square input: float32 RGB from 0 to 255."""

import math
from pathlib import Path

import numpy as np
import tensorflow as tf

from bcn_keras.data.decoding import decode
from bcn_keras.data.picture_settings import PictureSettings

CROP_FRACTION = 0.875  # Of a random crop, where evaluation keeps the whole shorter side.
AREAS = (0.08, 1.0)
ASPECTS = (3 / 4, 4 / 3)
ATTEMPTS = 10

Box = tuple[tf.Tensor, tf.Tensor]  # The top left corner and the size, each as (y, x).


def prepare(
    contents: tf.Tensor, settings: PictureSettings, seed: tf.Tensor | None = None
) -> tf.Tensor:
    """The centre crop, or with a `seed` of two integers the augmented picture that it decides."""
    size, fraction = settings.image_size, settings.crop_fraction
    augmentation = "none" if seed is None else settings.augmentation
    if augmentation == "crop" and fraction == 1:
        fraction = CROP_FRACTION
    min_side = 2 * size if augmentation == "resized_crop" else math.ceil(size / fraction)
    picture = decode(contents, min_side)
    shape = tf.shape(picture)[:2]

    if augmentation == "none":
        return _resize(picture, _square(shape, fraction, 0.5), size)
    draws = tf.random.stateless_uniform([3 + 2 * ATTEMPTS], seed)
    flip, place, attempts = draws[0], draws[1:3], tf.reshape(draws[3:], (2, ATTEMPTS))
    if augmentation == "resized_crop":
        box = _random_box(shape, attempts, place)
    else:
        box = _square(shape, fraction, place if augmentation == "crop" else 0.5)
    pixels = _resize(picture, box, size)
    return tf.cond(flip < 0.5, lambda: tf.reverse(pixels, [1]), lambda: pixels)


def centre_crops(pictures: tf.Tensor, settings: PictureSettings) -> tf.Tensor:
    """As `prepare`, for a batch of decoded pictures of one size."""
    (top, left), (height, width) = map(
        tf.unstack, _square(tf.shape(pictures)[1:3], settings.crop_fraction, 0.5)
    )
    crops = pictures[:, top : top + height, left : left + width]
    return tf.image.resize(crops, (settings.image_size,) * 2, antialias=True)


def read_pixels(file: str, settings: PictureSettings) -> np.ndarray:
    """One checked file as the model sees it."""
    return prepare(tf.constant(Path(file).read_bytes()), settings).numpy()


def _resize(picture: tf.Tensor, box: Box, size: int) -> tf.Tensor:
    corner, extent = box
    crop = tf.slice(picture, tf.concat([corner, [0]], 0), tf.concat([extent, [3]], 0))
    return tf.ensure_shape(tf.image.resize(crop, (size, size), antialias=True), (size, size, 3))


def _placed(shape: tf.Tensor, extent: tf.Tensor, place: tf.Tensor | float) -> Box:
    """A box at `place`, which runs from 0 at the top left to 1 at the bottom right."""
    room = shape - extent
    return tf.minimum(tf.cast(tf.cast(room + 1, tf.float32) * place, tf.int32), room), extent


def _square(shape: tf.Tensor, fraction: float, place: tf.Tensor | float) -> Box:
    side = tf.cast(tf.math.ceil(tf.cast(tf.reduce_min(shape), tf.float32) * fraction), tf.int32)
    return _placed(shape, tf.stack([side, side]), place)


def _random_box(shape: tf.Tensor, attempts: tf.Tensor, place: tf.Tensor) -> Box:
    """The first drawn area and aspect ratio that fit the picture, or else its largest square."""
    share = AREAS[0] + (AREAS[1] - AREAS[0]) * attempts[0]
    area = share * tf.cast(tf.reduce_prod(shape), tf.float32)
    aspect = ASPECTS[0] * (ASPECTS[1] / ASPECTS[0]) ** attempts[1]
    extents = tf.cast(tf.round(tf.sqrt(tf.stack([area / aspect, area * aspect], 1))), tf.int32)
    extents = tf.concat([extents, tf.fill((1, 2), tf.reduce_min(shape))], 0)
    fits = tf.reduce_all((extents >= 1) & (extents <= shape), axis=1)
    return _placed(shape, extents[tf.where(fits)[0, 0]], place)
