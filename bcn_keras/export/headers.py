"""A picture's size and EXIF orientation, inside a graph. TensorFlow's decoders give neither."""

import functools

import numpy as np
import tensorflow as tf

from bcn_keras.images.decoding import JPEG_START

ORIENTATION_TAG = 0x0112
MAX_EXIF_BYTES = 2**16  # The most that a JPEG segment holds.
JPEG_HEADER_SIZE = 2**18  # EXIF comes first, or after a colour profile at worst.
EXIF_ENTRY_BYTES = 12


def starts_with(contents: tf.Tensor, signature: bytes) -> tf.Tensor:
    """Returns whether a file's bytes begin with `signature`."""
    return tf.strings.substr(contents, 0, len(signature)) == signature


def contains(contents: tf.Tensor, marker: tf.Tensor | bytes) -> tf.Tensor:
    """Returns whether `marker` occurs anywhere in a file's bytes."""
    return tf.size(_split_once(contents, marker)) > 1


def declared_pixels(contents: tf.Tensor, header: tf.Tensor) -> tf.Tensor:
    """Returns the number of pixels that a file declares, without decoding it.

    It is zero for a format that TensorFlow would misread or refuse, and one for a WebP without an
    extended header.

    Args:
        contents: The file's bytes.
        header: The first 34 of them, as uint8.
    """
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
    """Returns the EXIF orientation, 1 to 8, of a JPEG, PNG or WebP. Without a valid one, 1."""
    block = _exif_block(contents)
    is_tiff = starts_with(block, b"II*\0") | starts_with(block, b"MM\0*")
    return tf.cond(is_tiff, lambda: _read_orientation(block), lambda: tf.constant(1))


def turn_upright(picture: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Flips and transposes a picture as its EXIF `orientation` asks."""

    def turn(transpose: bool, axes: list[int]) -> tf.Tensor:
        turned = tf.transpose(picture, (1, 0, 2)) if transpose else picture
        return tf.reverse(turned, axes) if axes else turned

    turns = [  # In the order of the orientations.
        functools.partial(turn, transpose, axes)
        for transpose in (False, True)
        for axes in ([], [1], [0, 1], [0])
    ]
    return tf.switch_case(orientation - 1, turns)


def _exif_block(contents: tf.Tensor) -> tf.Tensor:
    """Returns the bytes after the container's EXIF marker, which are in TIFF's format.

    Without a marker it returns a few zeros at most.
    """
    is_png = starts_with(contents, b"\x89PNG")
    is_webp = starts_with(contents, b"RIFF")
    marker = tf.where(is_png, b"eXIf", tf.where(is_webp, b"EXIF", b"Exif\0\0"))
    searched = tf.strings.substr(contents, 0, tf.where(is_png | is_webp, -1, JPEG_HEADER_SIZE))
    block = tf.strings.reduce_join(_split_once(searched, marker)[1:])
    # WebP puts the chunk's length first, and some writers repeat JPEG's marker after it.
    block = tf.strings.substr(block + b"\0" * 4, tf.where(is_webp, 4, 0), MAX_EXIF_BYTES)
    return tf.strings.substr(block, tf.where(starts_with(block, b"Exif\0\0"), 6, 0), -1)


def _read_orientation(block: tf.Tensor) -> tf.Tensor:
    """Reads the orientation from the first directory of an EXIF block, or else returns 1."""
    data = tf.io.decode_raw(block, tf.uint8)
    read = functools.partial(_read_integer, data, little_endian=starts_with(block, b"II"))
    directory = read(4, 4)
    entries = directory + 2 + EXIF_ENTRY_BYTES * tf.range(read(directory, 2))
    values = read(entries + 8, 2)
    valid = (read(entries, 2) == ORIENTATION_TAG) & (values >= 1) & (values <= 8)
    return tf.cast(tf.maximum(tf.reduce_max(tf.where(valid, values, 1)), 1), tf.int32)


def _split_once(contents: tf.Tensor, marker: tf.Tensor | bytes) -> tf.Tensor:
    """Returns the parts before and after the first `marker`, or else `contents` alone."""
    return tf.raw_ops.StringSplitV2(input=[contents], sep=marker, maxsplit=1).values


def _read_integer(
    data: tf.Tensor, offsets: tf.Tensor | int, size: int, little_endian: tf.Tensor | bool
) -> tf.Tensor:
    """Reads the unsigned `size`-byte integers at `offsets` in uint8 `data`. No offset fails."""
    positions = tf.cast(offsets, tf.int64)[..., None] + np.arange(size)
    positions = tf.minimum(positions, tf.size(data, tf.int64) - 1)
    place_values = 256 ** np.arange(size, dtype=np.int64)
    digits = tf.cast(tf.gather(data, positions), tf.int64)
    return tf.reduce_sum(
        digits * tf.where(little_endian, place_values, place_values[::-1]), axis=-1
    )
