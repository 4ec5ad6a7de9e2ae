"""From encoded bytes to the model's square input: float32 RGB from 0 to 255."""

import math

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
    """The framed picture, or with a `seed` of two integers the augmented one that it decides."""
    size, fraction = settings.image_size, settings.crop_fraction
    augmentation = "none" if seed is None else settings.augmentation
    if augmentation == "crop" and fraction == 1:
        fraction = CROP_FRACTION
    min_side = math.ceil(size / fraction)
    if augmentation == "none":
        return framed(decode(contents, min_side)[None], settings)[0]

    draws = tf.random.stateless_uniform([3 + 2 * ATTEMPTS], seed)
    flip, place, attempts = draws[0], draws[1:3], tf.reshape(draws[3:], (2, ATTEMPTS))

    def enough_for_the_box(shape: tf.Tensor) -> tf.Tensor:
        extents = [_random_box(either, attempts, place)[1] for either in (shape, shape[::-1])]
        return tf.minimum(2 * size, size * tf.reduce_min(shape) // tf.reduce_min(extents) + 1)

    picture = decode(contents, enough_for_the_box if augmentation == "resized_crop" else min_side)
    shape = tf.shape(picture)[:2]
    if augmentation == "resized_crop":
        box = _random_box(shape, attempts, place)
    else:
        box = _kept(shape, settings, fraction, place if augmentation == "crop" else 0.5)
    pixels = _squared(picture[None], box, settings)[0]
    if augmentation == "turn":
        pixels = tf.image.rot90(pixels, tf.cast(4 * place[0], tf.int32))
    pixels = tf.cond(flip < 0.5, lambda: tf.reverse(pixels, [1]), lambda: pixels)
    return tf.ensure_shape(pixels, (size, size, 3))


def framed(pictures: tf.Tensor, settings: PictureSettings) -> tf.Tensor:
    """A batch of decoded pictures of one size, as the model sees them outside training."""
    box = _kept(tf.shape(pictures)[1:3], settings, settings.crop_fraction, 0.5)
    return _squared(pictures, box, settings)


def _squared(pictures: tf.Tensor, box: Box, settings: PictureSettings) -> tf.Tensor:
    (top, left), (height, width) = map(tf.unstack, box)
    crops, size = pictures[:, top : top + height, left : left + width], settings.image_size
    if settings.framing != "pad":
        return tf.image.resize(crops, (size, size), antialias=True)

    extent = tf.maximum(tf.cast(tf.round(size * box[1] / tf.reduce_max(box[1])), tf.int32), 1)
    inner = tf.image.resize(crops, extent, antialias=True)
    # The median colour of the picture's edge, so that a plain background goes on without a seam.
    edge = tf.concat([inner[:, 0], inner[:, -1], inner[:, :, 0], inner[:, :, -1]], axis=1)
    colour = tf.sort(edge, axis=1)[:, tf.shape(edge)[1] // 2, None, None]
    corner = (size - extent) // 2
    return tf.image.pad_to_bounding_box(inner - colour, corner[0], corner[1], size, size) + colour


def _placed(shape: tf.Tensor, extent: tf.Tensor, place: tf.Tensor | float) -> Box:
    """A box at `place`, which runs from 0 at the top left to 1 at the bottom right."""
    room = shape - extent
    return tf.minimum(tf.cast(tf.cast(room + 1, tf.float32) * place, tf.int32), room), extent


def _kept(
    shape: tf.Tensor, settings: PictureSettings, fraction: float, place: tf.Tensor | float
) -> Box:
    """`fraction` of the largest square, or where nothing is to be cut off, of the picture."""
    whole = tf.fill([2], tf.reduce_min(shape)) if settings.framing == "crop" else shape
    extent = tf.cast(tf.math.ceil(tf.cast(whole, tf.float32) * fraction), tf.int32)
    return _placed(shape, extent, place)


def _random_box(shape: tf.Tensor, attempts: tf.Tensor, place: tf.Tensor) -> Box:
    """The first drawn area and aspect ratio that fit the picture, or else its largest square."""
    share = AREAS[0] + (AREAS[1] - AREAS[0]) * attempts[0]
    area = share * tf.cast(tf.reduce_prod(shape), tf.float32)
    aspect = ASPECTS[0] * (ASPECTS[1] / ASPECTS[0]) ** attempts[1]
    extents = tf.cast(tf.round(tf.sqrt(tf.stack([area / aspect, area * aspect], 1))), tf.int32)
    extents = tf.concat([extents, tf.fill((1, 2), tf.reduce_min(shape))], 0)
    fits = tf.reduce_all((extents >= 1) & (extents <= shape), axis=1)
    return _placed(shape, extents[tf.where(fits)[0, 0]], place)
