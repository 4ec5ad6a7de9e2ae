"""Encoded bytes to an upright RGB picture, in TensorFlow's own ops.

Training and the SavedModel run this one graph. Training gives it a plain copy of any picture that
it cannot show as a viewer does.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from bcn_keras.data import exif
from bcn_keras.data.binary import read_integer, split_once, starts_with
from bcn_keras.data.limits import MAX_PIXELS, WHITE_LEVELS

JPEG_SCALES = (1, 2, 4, 8)

# In pixels, or as a function of a JPEG's (height, width) before it is turned upright.
MinSide = int | Callable[[tf.Tensor], tf.Tensor]


def decode(contents: tf.Tensor, min_side: MinSide) -> tf.Tensor:
    """Decodes JPEG, PNG, GIF, WebP or true-colour BMP to uint8 (height, width, 3).

    A JPEG is decoded at the smallest scale that keeps its shorter side at `min_side` or more.
    Anything else, and any picture past `MAX_PIXELS`, raises `tf.errors.OpError`.
    """
    is_jpeg = starts_with(contents, b"\xff\xd8\xff")
    picture = tf.cond(is_jpeg, lambda: _jpeg(contents, min_side), lambda: _other(contents))
    picture = exif.turn_upright(picture, exif.orientation(contents))
    return tf.ensure_shape(picture, (None, None, 3))


def _within_limit(pixels: tf.Tensor) -> tf.Operation:
    return tf.debugging.Assert((pixels > 0) & (pixels <= MAX_PIXELS), ["Unsupported picture."])


def _jpeg(contents: tf.Tensor, min_side: MinSide) -> tf.Tensor:
    size = tf.image.extract_jpeg_shape(contents, tf.int64)[:2]
    side = min_side(tf.cast(size, tf.int32)) if callable(min_side) else min_side
    fits = tf.reduce_min(size) >= tf.cast(side, tf.int64) * JPEG_SCALES[1:]
    # The accurate transform is what Pillow, and so every pretrained model's training, used.
    at = functools.partial(tf.io.decode_jpeg, contents, 3, dct_method="INTEGER_ACCURATE")
    with tf.control_dependencies([_within_limit(tf.reduce_prod(size))]):
        scale = tf.reduce_sum(tf.cast(fits, tf.int32))
        return tf.switch_case(scale, [functools.partial(at, ratio=r) for r in JPEG_SCALES])


def _other(contents: tf.Tensor) -> tf.Tensor:
    def first_frame(channels: int) -> Callable[[], tf.Tensor]:
        return lambda: tf.raw_ops.DecodeImage(
            contents=contents, channels=channels, expand_animations=False
        )

    header = tf.io.decode_raw(contents, tf.uint8, fixed_length=34)
    is_png = starts_with(contents, b"\x89PNG")
    has_colour_key = tf.size(split_once(contents, b"tRNS")) > 1
    # Four channels turn a PNG's palette or colour key into alpha. Below 8 bits, and with no key,
    # they would also make it all but transparent.
    has_alpha = is_png & ((header[25] >= 4) | has_colour_key)
    choice = tf.where(starts_with(contents, b"RIFF"), 0, tf.where(has_alpha, 1, 2))
    choice = tf.where(is_png & (header[24] == 16), 3, choice)
    decoders = [first_frame(0), first_frame(4), first_frame(3), lambda: _deep_png(contents)]
    with tf.control_dependencies([_within_limit(_declared_pixels(contents, header))]):
        picture = tf.switch_case(choice, decoders)
    is_opaque = tf.reduce_all(picture[..., 3:] == 255)
    return tf.cond(is_opaque, lambda: picture[..., :3], lambda: _on_white(picture))


def _deep_png(contents: tf.Tensor) -> tf.Tensor:
    """For the exported model, which has no converted copy to read."""
    samples = tf.cast(tf.io.decode_png(contents, 4, tf.uint16), tf.int32)
    levels = tf.constant(WHITE_LEVELS)
    white = tf.reduce_min(tf.where(levels >= tf.reduce_max(samples[..., :3]), levels, levels[-1]))
    opaque = tf.where(tf.reduce_max(samples[..., 3]) == white, white, levels[-1])
    full = tf.stack([white, white, white, opaque])
    return tf.cast((255 * samples + full // 2) // full, tf.uint8)


def _on_white(picture: tf.Tensor) -> tf.Tensor:
    ink, alpha = (tf.cast(part, tf.uint16) for part in (255 - picture[..., :3], picture[..., 3:]))
    return 255 - tf.cast(tf.truncatediv(ink * alpha + 127, 255), tf.uint8)


def _declared_pixels(contents: tf.Tensor, header: tf.Tensor) -> tf.Tensor:
    """The size in the header, or zero for a format that TensorFlow would misread or refuse."""
    little = functools.partial(read_integer, header, little_endian=True)
    big = functools.partial(read_integer, header, little_endian=False)

    is_plain_bmp = (little(28, 2) >= 24) & (little(30, 4) == 0)  # No palette, no compression.
    bmp_rows = tf.minimum(little(22, 4), 2**32 - little(22, 4))  # Negative when top-down.
    webp_canvas = (little(24, 3) + 1) * (little(27, 3) + 1)
    declared = [
        (starts_with(contents, b"\x89PNG"), big(16, 4) * big(20, 4)),
        (starts_with(contents, b"GIF8"), little(6, 2) * little(8, 2)),
        (starts_with(contents, b"BM") & is_plain_bmp, little(18, 4) * bmp_rows),
        (starts_with(contents, b"RIFF"), tf.where(header[15] == ord("X"), webp_canvas, 1)),
    ]
    return tf.add_n([tf.cast(matches, tf.int64) * pixels for matches, pixels in declared])
