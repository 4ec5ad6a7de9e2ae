"""A picture's size and EXIF orientation, inside a graph. TensorFlow's decoders give neither."""

import functools

import numpy as np
import tensorflow as tf

from bcn_keras.images.decoding import JPEG_START

ORIENTATION_TAG = 0x0112
BLOCK_SIZE = 2**16  # The most that a JPEG segment holds.
JPEG_HEADER_SIZE = 2**18  # EXIF comes first, or after a colour profile at worst.
ENTRY_SIZE = 12


def starts_with(contents: tf.Tensor, signature: bytes) -> tf.Tensor:
    return tf.strings.substr(contents, 0, len(signature)) == signature


def contains(contents: tf.Tensor, marker: tf.Tensor | bytes) -> tf.Tensor:
    return tf.size(_split_once(contents, marker)) > 1


def declared_pixels(contents: tf.Tensor, header: tf.Tensor) -> tf.Tensor:
    """The size in the header, or zero for a format that TensorFlow would misread or refuse."""
    little = functools.partial(_read_integer, header, little_endian=True)
    big = functools.partial(_read_integer, header, little_endian=False)

    is_plain_bmp = (little(28, 2) >= 24) & (little(30, 4) == 0)  # No palette, no compression.
    bmp_rows = tf.minimum(little(22, 4), 2**32 - little(22, 4))  # Negative when top-down.
    webp_canvas = (little(24, 3) + 1) * (little(27, 3) + 1)
    declared = [
        (starts_with(contents, b"\x89PNG"), big(16, 4) * big(20, 4)),
        (starts_with(contents, b"GIF8"), little(6, 2) * little(8, 2)),
        (starts_with(contents, b"BM") & is_plain_bmp, little(18, 4) * bmp_rows),
        (starts_with(contents, b"RIFF"), tf.where(header[15] == ord("X"), webp_canvas, 1)),
    ]
    return tf.cond(
        starts_with(contents, JPEG_START),
        lambda: tf.reduce_prod(tf.image.extract_jpeg_shape(contents, tf.int64)[:2]),
        lambda: tf.add_n([tf.cast(matches, tf.int64) * pixels for matches, pixels in declared]),
    )


def orientation(contents: tf.Tensor) -> tf.Tensor:
    """The orientation, 1 to 8, of a JPEG, PNG or WebP. 1 where it has none that is valid."""
    block = _tiff_block(contents)
    is_tiff = starts_with(block, b"II*\0") | starts_with(block, b"MM\0*")
    return tf.cond(is_tiff, lambda: _read_orientation(block), lambda: tf.constant(1))


def turn_upright(picture: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    def turn(transpose: bool, axes: list[int]) -> tf.Tensor:
        turned = tf.transpose(picture, (1, 0, 2)) if transpose else picture
        return tf.reverse(turned, axes) if axes else turned

    turns = [(swap, axes) for swap in (False, True) for axes in ([], [1], [0, 1], [0])]
    return tf.switch_case(orientation - 1, [functools.partial(turn, *how) for how in turns])


def _tiff_block(contents: tf.Tensor) -> tf.Tensor:
    """What follows the container's EXIF marker, or nothing."""
    is_png = starts_with(contents, b"\x89PNG")
    is_webp = starts_with(contents, b"RIFF")
    marker = tf.where(is_png, b"eXIf", tf.where(is_webp, b"EXIF", b"Exif\0\0"))
    searched = tf.strings.substr(contents, 0, tf.where(is_png | is_webp, -1, JPEG_HEADER_SIZE))
    block = tf.strings.reduce_join(_split_once(searched, marker)[1:])
    # WebP puts the chunk's length first, and some writers repeat JPEG's marker after it.
    block = tf.strings.substr(block + b"\0" * 4, tf.where(is_webp, 4, 0), BLOCK_SIZE)
    return tf.strings.substr(block, tf.where(starts_with(block, b"Exif\0\0"), 6, 0), -1)


def _read_orientation(block: tf.Tensor) -> tf.Tensor:
    data = tf.io.decode_raw(block, tf.uint8)
    read = functools.partial(_read_integer, data, little_endian=starts_with(block, b"II"))
    directory = read(4, 4)
    entries = directory + 2 + ENTRY_SIZE * tf.range(read(directory, 2))
    values = read(entries + 8, 2)
    valid = (read(entries, 2) == ORIENTATION_TAG) & (values >= 1) & (values <= 8)
    return tf.cast(tf.maximum(tf.reduce_max(tf.where(valid, values, 1)), 1), tf.int32)


def _split_once(contents: tf.Tensor, marker: tf.Tensor | bytes) -> tf.Tensor:
    """What comes before and after the first `marker`, or `contents` alone if it has none."""
    return tf.raw_ops.StringSplitV2(input=[contents], sep=marker, maxsplit=1).values


def _read_integer(
    data: tf.Tensor, offsets: tf.Tensor | int, size: int, little_endian: tf.Tensor | bool
) -> tf.Tensor:
    """The unsigned `size`-byte integers at `offsets` in uint8 `data`. No offset can fail."""
    positions = tf.cast(offsets, tf.int64)[..., None] + np.arange(size)
    positions = tf.minimum(positions, tf.size(data, tf.int64) - 1)
    places = 256 ** np.arange(size, dtype=np.int64)
    digits = tf.cast(tf.gather(data, positions), tf.int64)
    return tf.reduce_sum(digits * tf.where(little_endian, places, places[::-1]), axis=-1)
