"""RandAugment (Cubuk et al. 2020) and random erasing (Zhong et al. 2020), for one picture.

Keras's layers of those names keep a random state, so a resumed job would see other pictures. Its
RandAugment also makes one choice for a whole batch, and computes all the others too.
"""

import functools
import math
from collections.abc import Callable

import keras
import tensorflow as tf

from bcn_keras.images.augmentation import MAX_RAND_AUGMENT
from bcn_keras.training.input.windows import inside, placed, random_extents

OPERATIONS_PER_PICTURE = 2
# What each kind of operation does at full strength, as in torchvision.
MAX_SHEAR = 0.3
MAX_SHIFT = 150 / 331  # Of the side.
MAX_ANGLE = math.radians(30)
MAX_ENHANCEMENT = 0.9
MAX_BITS_DROPPED = 4
FILL_GREY = 128.0
ERASED_AREA_RANGE = (0.02, 1 / 3)
ERASED_ASPECT_RANGE = (0.3, 1 / 0.3)

# Takes a square picture in float32, and a strength from −1 to 1.
Operation = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


def rand_augment(picture: tf.Tensor, magnitude: int, seed: tf.Tensor) -> tf.Tensor:
    """Applies two of the `OPERATIONS` to a picture of bytes, each in a random direction."""
    operations = list(OPERATIONS.values())
    shape = (OPERATIONS_PER_PICTURE,)
    choice_seed, sign_seed = tf.unstack(tf.random.split(seed))
    choices = tf.random.stateless_uniform(shape, choice_seed, 0, len(operations), tf.int32)
    signs = tf.where(tf.random.stateless_uniform(shape, sign_seed) < 0.5, -1.0, 1.0)
    for choice, sign in zip(tf.unstack(choices), tf.unstack(signs), strict=True):
        strength = sign * magnitude / MAX_RAND_AUGMENT
        branches = [
            functools.partial(apply, operation, picture, strength) for operation in operations
        ]
        picture = tf.ensure_shape(tf.switch_case(choice, branches), picture.shape)
    return picture


def apply(operation: Operation, picture: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    """Applies one operation to a picture of bytes, and returns bytes."""
    return tf.saturate_cast(operation(tf.cast(picture, tf.float32), strength) + 0.5, tf.uint8)


def erase_at_random(picture: tf.Tensor, chance: float, seed: tf.Tensor) -> tf.Tensor:
    """Covers a random rectangle of a picture of bytes with noise, by that `chance`."""
    side = picture.shape[0]
    chance_seed, shape_seed, position_seed, noise_seed = tf.unstack(tf.random.split(seed, 4))

    def erased() -> tf.Tensor:
        [extent] = tf.unstack(
            random_extents([[side, side]], ERASED_AREA_RANGE, ERASED_ASPECT_RANGE, shape_seed), 1
        )
        position = tf.random.stateless_uniform((2,), position_seed, dtype=tf.float64)
        noise = tf.random.stateless_uniform(picture.shape, noise_seed, 0, 256, tf.int32)
        is_erased = inside(placed(extent, side, position), side)
        return tf.where(is_erased, tf.cast(noise, tf.uint8), picture)

    return tf.cond(tf.random.stateless_uniform((), chance_seed) < chance, erased, lambda: picture)


def _warp(picture: tf.Tensor, *matrix: tf.Tensor | float) -> tf.Tensor:
    """Moves the pixels. The 2 × 3 `matrix` takes a pixel's (x, y) to that of its source."""
    transform = tf.stack([*matrix, 0.0, 0.0])
    return keras.ops.image.affine_transform(
        picture, transform, fill_value=FILL_GREY, data_format="channels_last"
    )


def _rotate(picture: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    cosine, sine = tf.cos(MAX_ANGLE * strength), tf.sin(MAX_ANGLE * strength)
    centre = (picture.shape[0] - 1) / 2
    x_row = cosine, -sine, centre * (1 - cosine + sine)
    y_row = sine, cosine, centre * (1 - cosine - sine)
    return _warp(picture, *x_row, *y_row)


def _shear_x(picture: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    return _warp(picture, 1.0, MAX_SHEAR * strength, 0.0, 0.0, 1.0, 0.0)


def _shear_y(picture: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    return _warp(picture, 1.0, 0.0, 0.0, MAX_SHEAR * strength, 1.0, 0.0)


def _shift_x(picture: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    shift = tf.round(MAX_SHIFT * picture.shape[1] * strength)
    return _warp(picture, 1.0, 0.0, shift, 0.0, 1.0, 0.0)


def _shift_y(picture: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    shift = tf.round(MAX_SHIFT * picture.shape[0] * strength)
    return _warp(picture, 1.0, 0.0, 0.0, 0.0, 1.0, shift)


def _enhancing(dull: Callable[[tf.Tensor], tf.Tensor | float]) -> Operation:
    """Returns the operation that moves a picture away from a `dull` version of it, or towards."""
    return lambda picture, strength: (
        picture + MAX_ENHANCEMENT * strength * (picture - dull(picture))
    )


def _mean_grey(picture: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(tf.image.rgb_to_grayscale(picture))


def _smoothed(picture: tf.Tensor) -> tf.Tensor:
    """Returns the mean of each pixel's neighbourhood, in which it counts five times itself."""
    neighbourhood_means = tf.nn.avg_pool2d(picture[None], 3, strides=1, padding="SAME")[0]
    return (9 * neighbourhood_means + 4 * picture) / 13


def _posterize(picture: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    step = 2 ** tf.round(MAX_BITS_DROPPED * tf.abs(strength))
    return tf.floor(picture / step) * step


def _solarize(picture: tf.Tensor, strength: tf.Tensor) -> tf.Tensor:
    return tf.where(picture < 255 * (1 - tf.abs(strength)), picture, 255 - picture)


def _through(layer_class: type[keras.Layer]) -> Operation:
    """Returns the operation of a Keras layer that has neither a strength nor a random state."""

    def operation(picture: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        layer = layer_class(data_format="channels_last", dtype="float32")
        return layer.transform_images(picture[None], transformation=None)[0]

    return operation


OPERATIONS: dict[str, Operation] = {
    "identity": lambda picture, _: picture,
    "rotate": _rotate,
    "shear_x": _shear_x,
    "shear_y": _shear_y,
    "shift_x": _shift_x,
    "shift_y": _shift_y,
    "brightness": _enhancing(lambda _: 0.0),
    "colour": _enhancing(tf.image.rgb_to_grayscale),
    "contrast": _enhancing(_mean_grey),
    "sharpness": _enhancing(_smoothed),
    "posterize": _posterize,
    "solarize": _solarize,
    "auto_contrast": _through(keras.layers.AutoContrast),
    "equalize": _through(keras.layers.Equalization),
}
