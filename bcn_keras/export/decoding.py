"""`images/` in TensorFlow's own ops, for the SavedModel, which cannot call Pillow.

It gives the same pixels, or a note that says why it cannot.
"""

import functools
from collections.abc import Callable

import tensorflow as tf

from bcn_keras.export import headers
from bcn_keras.images.decoding import JPEG_START
from bcn_keras.images.depth import GUESSED_RANGE, WHITE_LEVELS, ValueRange
from bcn_keras.images.framing import PictureSpec
from bcn_keras.images.tiff import MAX_PIXELS

UNREADABLE = "it is damaged, too large, or none of JPEG, PNG, GIF, WebP and true-colour BMP"
PROFILE_IGNORED = "its colour profile is not applied, so convert it to sRGB first"
XMP_IGNORED = "an orientation that only its XMP gives is not applied"
SRGB_RED = b"XYZ \0\0\0\0\0\0\x6f"  # The start of sRGB's red primary, however a profile is named.
FRACTION_BITS = 22  # Of Pillow's weights.


def decode_in_graph(
    contents: tf.Tensor, value_range: ValueRange | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """The upright picture as uint8 (height, width, 3), and its note.

    What it cannot decode, and any picture past `MAX_PIXELS`, raises `tf.errors.OpError`.
    """
    header = tf.io.decode_raw(contents, tf.uint8, fixed_length=34)
    is_png = headers.starts_with(contents, b"\x89PNG")
    # Four channels turn a PNG's palette or colour key into alpha. Below 8 bits, and with no key,
    # they would also make it all but transparent.
    has_alpha = is_png & ((header[25] >= 4) | headers.contains(contents, b"tRNS"))
    kinds = [
        headers.starts_with(contents, JPEG_START),
        is_png & (header[24] == 16),
        headers.starts_with(contents, b"RIFF"),
        has_alpha,
        True,
    ]

    def first_frame(channels: int) -> Callable[[], tuple[tf.Tensor, str]]:
        read = tf.raw_ops.DecodeImage
        return lambda: (read(contents=contents, channels=channels, expand_animations=False), "")

    decoders = [
        lambda: (tf.io.decode_jpeg(contents, 3, dct_method="INTEGER_ACCURATE"), ""),  # As Pillow.
        lambda: _deep_png(contents, value_range),
        *map(first_frame, (0, 4, 3)),
    ]
    pixels = headers.declared_pixels(contents, header)
    with tf.control_dependencies([tf.Assert((pixels > 0) & (pixels <= MAX_PIXELS), [UNREADABLE])]):
        picture, note = tf.switch_case(tf.argmax(tf.stack(kinds), output_type=tf.int32), decoders)
    is_opaque = tf.reduce_all(picture[..., 3:] == 255)
    opaque = tf.cond(is_opaque, lambda: picture[..., :3], lambda: _on_white(picture))
    orientation = headers.orientation(contents)
    start = tf.strings.substr(contents, 0, headers.JPEG_HEADER_SIZE)
    note = tf.where((orientation == 1) & _is_turned_by_xmp(start), XMP_IGNORED, note)
    upright = tf.ensure_shape(headers.turn_upright(opaque, orientation), (None, None, 3))
    return upright, tf.where(_has_other_profile(start), PROFILE_IGNORED, note)


def frame_in_graph(pictures: tf.Tensor, spec: PictureSpec) -> tf.Tensor:
    """`framed` for a batch of pictures of one size. It gives float32."""
    shape, size = tf.shape(pictures)[1:3], spec.image_size
    whole = tf.fill([2], tf.reduce_min(shape)) if spec.framing == "crop" else shape
    extent = tf.cast(tf.math.ceil(tf.cast(whole, tf.float64) * spec.crop_fraction), tf.int32)
    start = (shape - extent + 1) // 2
    kept = pictures[:, start[0] : start[0] + extent[0], start[1] : start[1] + extent[1]]
    if spec.framing != "pad":
        return tf.ensure_shape(_resized(kept, tf.constant([size, size])), (None, size, size, 3))
    extent = tf.maximum(tf.cast(tf.round(size * extent / tf.reduce_max(extent)), tf.int32), 1)
    inner = _resized(kept, extent)
    top, left = tf.unstack((size - extent) // 2)
    edge = tf.concat([inner[:, 0], inner[:, -1], inner[:, :, 0], inner[:, :, -1]], axis=1)
    colour = tf.sort(edge, axis=1)[:, tf.shape(edge)[1] // 2, None, None]
    return tf.image.pad_to_bounding_box(inner - colour, top, left, size, size) + colour


def _resized(pictures: tf.Tensor, extent: tf.Tensor) -> tf.Tensor:
    """Pillow's bilinear resizing, byte for byte: even its rounding moves a model's scores."""
    columns = _resampled(tf.transpose(pictures, (2, 1, 0, 3)), extent[1])
    rows = _resampled(tf.transpose(columns, (1, 0, 2, 3)), extent[0])
    resized = tf.cast(tf.transpose(rows, (2, 0, 1, 3)), tf.float32)
    return tf.ensure_shape(resized, (None, None, None, 3))


def _resampled(lines: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Along the first of four axes, in fixed point."""
    length = tf.shape(lines)[0]
    scale = length / count
    reach = tf.maximum(scale, 1)
    centres = (tf.cast(tf.range(count), tf.float64)[:, None] + 0.5) * scale
    taps = tf.floor(centres - reach + 0.5) + tf.range(2 * tf.math.ceil(reach) + 1)
    weights = tf.nn.relu(1 - tf.abs(taps - centres + 0.5) / reach)
    places = tf.cast(taps, tf.int32)
    weights *= tf.cast((places >= 0) & (places < length), tf.float64)
    weights /= tf.reduce_sum(weights, axis=1, keepdims=True)
    whole = tf.cast(weights * 2**FRACTION_BITS + 0.5, tf.int32)

    def term(tap: tf.Tensor | int) -> tf.Tensor:
        taken = tf.gather(lines, tf.clip_by_value(places[:, tap], 0, length - 1))
        return tf.cast(taken, tf.int32) * whole[:, tap, None, None, None]

    _, total = tf.while_loop(
        lambda tap, _: tap < tf.shape(places)[1],
        lambda tap, total: (tap + 1, total + term(tap)),
        (1, term(0) + 2 ** (FRACTION_BITS - 1)),
        shape_invariants=(tf.TensorShape([]), tf.TensorShape([None] * 4)),
        parallel_iterations=1,
    )
    return tf.cast(tf.minimum(tf.bitwise.right_shift(total, FRACTION_BITS), 255), tf.uint8)


def _deep_png(contents: tf.Tensor, value_range: ValueRange | None) -> tuple[tf.Tensor, tf.Tensor]:
    samples = tf.cast(tf.io.decode_png(contents, 4, tf.uint16), tf.float32)
    levels = tf.constant(WHITE_LEVELS, tf.float32)
    own = tf.reduce_min(tf.where(levels >= tf.reduce_max(samples[..., :3]), levels, levels[-1]))
    black, white = value_range or (0.0, own)
    opaque = tf.where(tf.reduce_max(samples[..., 3]) == white, white, levels[-1])
    colour = (samples[..., :3] - black) * 255 / (white - black)
    alpha = samples[..., 3:] * 255 / opaque
    picture = tf.cast(tf.round(tf.clip_by_value(tf.concat([colour, alpha], -1), 0, 255)), tf.uint8)
    return picture, tf.where((own < levels[-1]) & (not value_range), GUESSED_RANGE, "")


def _on_white(picture: tf.Tensor) -> tf.Tensor:
    ink, alpha = (tf.cast(part, tf.uint16) for part in (255 - picture[..., :3], picture[..., 3:]))
    return 255 - tf.cast(tf.truncatediv(ink * alpha + 127, 255), tf.uint8)


def _has_other_profile(start: tf.Tensor) -> tf.Tensor:
    """Than sRGB. A PNG's is compressed, so only its name can tell."""
    has = functools.partial(headers.contains, start)
    is_plain = has(b"ICC_PROFILE\0") | (headers.starts_with(start, b"RIFF") & has(b"ICCP"))
    is_packed = headers.starts_with(start, b"\x89PNG") & has(b"iCCP")
    return (is_plain & ~has(SRGB_RED)) | (is_packed & ~has(b"iCCPsRGB"))


def _is_turned_by_xmp(start: tf.Tensor) -> tf.Tensor:
    has = functools.partial(headers.contains, start)
    return has(b"tiff:Orientation") & ~has(b':Orientation="1') & ~has(b":Orientation>1")
