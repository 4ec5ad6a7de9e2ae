"""EXIF orientation inside a TensorFlow graph, whose own decoders ignore it."""

import functools

import tensorflow as tf

from bcn_keras.data.binary import read_integer, split_once, starts_with

ORIENTATION_TAG = 0x0112
BLOCK_SIZE = 2**16  # The most that a JPEG segment holds.
JPEG_HEADER_SIZE = 2**18  # EXIF comes first, or after a colour profile at worst.
ENTRY_SIZE = 12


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
    is_png, is_webp = starts_with(contents, b"\x89PNG"), starts_with(contents, b"RIFF")
    marker = tf.where(is_png, b"eXIf", tf.where(is_webp, b"EXIF", b"Exif\0\0"))
    searched = tf.strings.substr(contents, 0, tf.where(is_png | is_webp, -1, JPEG_HEADER_SIZE))
    block = tf.strings.reduce_join(split_once(searched, marker)[1:])
    # WebP puts the chunk's length first, and some writers repeat JPEG's marker after it.
    block = tf.strings.substr(block + b"\0" * 4, tf.where(is_webp, 4, 0), BLOCK_SIZE)
    return tf.strings.substr(block, tf.where(starts_with(block, b"Exif\0\0"), 6, 0), -1)


def _read_orientation(block: tf.Tensor) -> tf.Tensor:
    data = tf.io.decode_raw(block, tf.uint8)
    read = functools.partial(read_integer, data, little_endian=starts_with(block, b"II"))
    directory = read(4, 4)
    entries = directory + 2 + ENTRY_SIZE * tf.range(read(directory, 2))
    values = read(entries + 8, 2)
    valid = (read(entries, 2) == ORIENTATION_TAG) & (values >= 1) & (values <= 8)
    return tf.cast(tf.maximum(tf.reduce_max(tf.where(valid, values, 1)), 1), tf.int32)
