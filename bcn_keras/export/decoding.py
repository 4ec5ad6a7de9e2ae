"""Decoding in TensorFlow's own ops, for the SavedModel, which cannot call Pillow.

It gives the same pixels as `bcn_keras.images`, or a note that says why it cannot.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from bcn_keras.export import headers
from bcn_keras.images.decoding import JPEG_START
from bcn_keras.images.depth import GUESSED_RANGE, WHITE_LEVELS, ValueRange
from bcn_keras.images.tiff import MAX_PIXELS

UNREADABLE = "it is damaged, too large, or none of JPEG, PNG, GIF, WebP and true-colour BMP"
PROFILE_IGNORED = "its colour profile is not applied, so convert it to sRGB first"
XMP_IGNORED = "an orientation that only its XMP gives is not applied"
SRGB_RED = b"XYZ \0\0\0\0\0\0\x6f"  # The start of sRGB's red primary, however a profile is named.
# Offsets in a PNG's file.
PNG_BIT_DEPTH = 24
PNG_COLOUR_TYPE = 25  # From 4 on, it has an alpha channel.


def decode_in_graph(
    contents: tf.Tensor, value_range: ValueRange | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Decodes a picture's file.

    Args:
        contents: The file's bytes.
        value_range: The samples that stand for black and white in a 16-bit PNG, if known.

    Returns:
        The upright picture as uint8 (height, width, 3), and its note, which is empty unless
        something was guessed or left out.

    Raises:
        tf.errors.OpError: If it cannot be decoded, or has more than `MAX_PIXELS`.
    """
    picture, note = _decode_by_format(contents, value_range)
    is_opaque = tf.reduce_all(picture[..., 3:] == 255)
    opaque = tf.cond(is_opaque, lambda: picture[..., :3], lambda: _composite_on_white(picture))
    orientation = headers.orientation(contents)
    start = tf.strings.substr(contents, 0, headers.JPEG_HEADER_SIZE)
    note = tf.where((orientation == 1) & _is_turned_by_xmp(start), XMP_IGNORED, note)
    upright = tf.ensure_shape(headers.turn_upright(opaque, orientation), (None, None, 3))
    return upright, tf.where(_has_other_profile(start), PROFILE_IGNORED, note)


def _decode_by_format(
    contents: tf.Tensor, value_range: ValueRange | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the picture as it is stored, in uint8 RGB or RGBA, and its note."""

    def decode_jpeg() -> tuple[tf.Tensor, str]:
        return tf.io.decode_jpeg(contents, 3, dct_method="INTEGER_ACCURATE"), ""  # As Pillow does.

    def first_frame(channels: int) -> Callable[[], tuple[tf.Tensor, str]]:
        read = tf.raw_ops.DecodeImage
        return lambda: (read(contents=contents, channels=channels, expand_animations=False), "")

    header = tf.io.decode_raw(contents, tf.uint8, fixed_length=34)
    is_png = headers.starts_with(contents, b"\x89PNG")
    # Four channels turn a PNG's palette or colour key into alpha. Below 8 bits, and with no key,
    # they would also make it all but transparent.
    has_alpha = is_png & ((header[PNG_COLOUR_TYPE] >= 4) | headers.contains(contents, b"tRNS"))
    cases = [  # The first one whose condition holds is taken.
        (headers.starts_with(contents, JPEG_START), decode_jpeg),
        (is_png & (header[PNG_BIT_DEPTH] == 16), lambda: _decode_16_bit_png(contents, value_range)),
        (headers.starts_with(contents, b"RIFF"), first_frame(channels=0)),  # As many as it has.
        (has_alpha, first_frame(channels=4)),
        (True, first_frame(channels=3)),
    ]
    conditions = [condition for condition, _ in cases]
    decoders = [decoder for _, decoder in cases]
    pixels = headers.declared_pixels(contents, header)
    with tf.control_dependencies([tf.Assert((pixels > 0) & (pixels <= MAX_PIXELS), [UNREADABLE])]):
        return tf.switch_case(tf.argmax(tf.stack(conditions), output_type=tf.int32), decoders)


def _decode_16_bit_png(
    contents: tf.Tensor, value_range: ValueRange | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the picture as uint8 RGBA, and a note if its range was guessed to be narrower.

    Without a `value_range`, white is the lowest of `WHITE_LEVELS` that no sample exceeds.
    """
    samples = tf.cast(tf.io.decode_png(contents, 4, tf.uint16), tf.float32)
    levels = tf.constant(WHITE_LEVELS, tf.float32)
    brightest = tf.reduce_max(samples[..., :3])
    guessed_white = tf.reduce_min(tf.where(levels >= brightest, levels, levels[-1]))
    black, white = value_range or (0.0, guessed_white)
    opaque = tf.where(tf.reduce_max(samples[..., 3]) == white, white, levels[-1])
    colour = (samples[..., :3] - black) * 255 / (white - black)
    alpha = samples[..., 3:] * 255 / opaque
    picture = tf.cast(tf.round(tf.clip_by_value(tf.concat([colour, alpha], -1), 0, 255)), tf.uint8)
    is_guessed = (guessed_white < levels[-1]) & (not value_range)
    return picture, tf.where(is_guessed, GUESSED_RANGE, "")


def _composite_on_white(picture: tf.Tensor) -> tf.Tensor:
    ink = tf.cast(255 - picture[..., :3], tf.uint16)
    alpha = tf.cast(picture[..., 3:], tf.uint16)
    return 255 - tf.cast(tf.truncatediv(ink * alpha + 127, 255), tf.uint8)


def _has_other_profile(start: tf.Tensor) -> tf.Tensor:
    """Returns whether the start of a file shows a colour profile other than sRGB.

    A PNG's profile is compressed, so only its name can tell.
    """
    has = functools.partial(headers.contains, start)
    has_plain_profile = has(b"ICC_PROFILE\0") | (headers.starts_with(start, b"RIFF") & has(b"ICCP"))
    has_compressed_profile = headers.starts_with(start, b"\x89PNG") & has(b"iCCP")
    return (has_plain_profile & ~has(SRGB_RED)) | (has_compressed_profile & ~has(b"iCCPsRGB"))


def _is_turned_by_xmp(start: tf.Tensor) -> tf.Tensor:
    """Returns whether the start of a file has an XMP orientation that is not upright."""
    has = functools.partial(headers.contains, start)
    return has(b"tiff:Orientation") & ~has(b':Orientation="1') & ~has(b":Orientation>1")
