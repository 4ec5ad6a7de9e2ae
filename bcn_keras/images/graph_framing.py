"""Framing in TensorFlow's own ops, which gives the very bytes that `framing.py` does."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from bcn_keras.images.framing import PictureSpec, Resampling

FRACTION_BITS = 22  # The bits after the point in the fixed-point weights of Pillow's resizing.


# Takes a batch of pictures and a (height, width), and returns them at that size in float32.
Resize = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]


class _Filter(NamedTuple):
    """A resampling filter: the weight of a pixel by its distance, which is zero from `reach` on."""

    reach: int
    weight: Callable[[tf.Tensor], tf.Tensor]


def _cubic(distance: tf.Tensor) -> tf.Tensor:
    """Returns the weights of Keys's cubic filter with a = −0.5."""
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = -0.5 * (((distance - 5) * distance + 8) * distance - 4)
    return tf.where(distance < 1, near, far)


def _sinc(x: tf.Tensor) -> tf.Tensor:
    return tf.where(x == 0, tf.ones_like(x), tf.sin(math.pi * x) / (math.pi * x))


FILTERS: dict[Resampling, _Filter] = {
    "bilinear": _Filter(1, lambda distance: 1 - distance),
    "bicubic": _Filter(2, _cubic),
    "lanczos": _Filter(3, lambda distance: _sinc(distance) * _sinc(distance / 3)),
}


def frame_in_graph(pictures: tf.Tensor, spec: PictureSpec) -> tf.Tensor:
    """Frames a batch of pictures of one size as `framing.framed` does, and returns float32."""
    shape = tf.shape(pictures)[1:3]
    extent = kept_extent(shape, spec, spec.crop_fraction)
    start = (shape - extent + 1) // 2
    kept = pictures[:, start[0] : start[0] + extent[0], start[1] : start[1] + extent[1]]
    return square_in_graph(kept, spec, functools.partial(resize_as_pillow, spec.resampling))


def kept_extent(sizes: tf.Tensor, spec: PictureSpec, fraction: float) -> tf.Tensor:
    """Returns `fraction` of each (height, width), or under "crop" of each largest square."""
    whole = sizes
    if spec.framing == "crop":
        whole = tf.broadcast_to(tf.reduce_min(sizes, axis=-1, keepdims=True), tf.shape(sizes))
    return tf.cast(tf.math.ceil(tf.cast(whole, tf.float64) * fraction), tf.int32)


def square_in_graph(pictures: tf.Tensor, spec: PictureSpec, resize: Resize) -> tf.Tensor:
    """Resizes a batch to the model's square: by padding if `spec` says so, or else stretching."""
    size = spec.image_size
    if spec.framing == "pad":
        squares = _fit_and_pad(pictures, size, resize)
    else:
        squares = resize(pictures, tf.constant([size, size]))
    return tf.ensure_shape(squares, (None, size, size, 3))


def _fit_and_pad(pictures: tf.Tensor, size: int, resize: Resize) -> tf.Tensor:
    """Fits pictures into a square, and pads each with its edge's median colour."""
    extent = tf.shape(pictures)[1:3]
    fitted = tf.maximum(tf.cast(tf.round(size * extent / tf.reduce_max(extent)), tf.int32), 1)
    inner = resize(pictures, fitted)
    top, left = tf.unstack((size - fitted) // 2)
    edge = tf.concat([inner[:, 0], inner[:, -1], inner[:, :, 0], inner[:, :, -1]], axis=1)
    colour = tf.sort(edge, axis=1)[:, tf.shape(edge)[1] // 2, None, None]
    return tf.image.pad_to_bounding_box(inner - colour, top, left, size, size) + colour


def resize_as_pillow(resampling: Resampling, pictures: tf.Tensor, extent: tf.Tensor) -> tf.Tensor:
    """Resizes as Pillow does, byte for byte: even its rounding moves scores."""
    resample = functools.partial(_resample_first_axis, FILTERS[resampling])
    columns = resample(tf.transpose(pictures, (2, 1, 0, 3)), extent[1])
    rows = resample(tf.transpose(columns, (1, 0, 2, 3)), extent[0])
    resized = tf.cast(tf.transpose(rows, (2, 0, 1, 3)), tf.float32)
    return tf.ensure_shape(resized, (None, None, None, 3))


def _resample_first_axis(kernel: _Filter, lines: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Resamples the first of four axes to `count` lines, in fixed point."""
    length = tf.shape(lines)[0]
    scale = length / count
    stretch = tf.maximum(scale, 1)  # In shrinking, the filter widens so that it misses no line.
    reach = kernel.reach * stretch
    centres = (tf.cast(tf.range(count), tf.float64)[:, None] + 0.5) * scale
    taps = tf.floor(centres - reach + 0.5) + tf.range(2 * tf.math.ceil(reach) + 1)
    distances = tf.abs(taps - centres + 0.5) / stretch
    indices = tf.cast(taps, tf.int32)
    is_used = (distances < kernel.reach) & (indices >= 0) & (indices < length)
    weights = kernel.weight(distances) * tf.cast(is_used, tf.float64)
    weights /= tf.reduce_sum(weights, axis=1, keepdims=True)
    fixed_weights = tf.cast(weights * 2**FRACTION_BITS + 0.5 * tf.sign(weights), tf.int32)

    def term(tap: tf.Tensor | int) -> tf.Tensor:
        taken = tf.gather(lines, tf.clip_by_value(indices[:, tap], 0, length - 1))
        return tf.cast(taken, tf.int32) * fixed_weights[:, tap, None, None, None]

    _, total = tf.while_loop(
        lambda tap, _: tap < tf.shape(indices)[1],
        lambda tap, total: (tap + 1, total + term(tap)),
        (1, term(0) + 2 ** (FRACTION_BITS - 1)),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None] * 4)),
        parallel_iterations=1,
    )
    return tf.cast(tf.clip_by_value(tf.bitwise.right_shift(total, FRACTION_BITS), 0, 255), tf.uint8)
