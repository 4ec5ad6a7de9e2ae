"""Decodes a path, a file's bytes, a PIL picture or an array to the picture that a viewer shows."""

import io
import logging
import os
import stat
import threading
import warnings
from typing import Any, TypeAlias

import imagecodecs
import numpy as np
import pi_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from bcn_keras.common.errors import first_line
from bcn_keras.common.shards import file_of, open_bytes
from bcn_keras.images.boxes import Box, cut_out
from bcn_keras.images.depth import Decoded, ValueRange, to_8_bits
from bcn_keras.images.profiles import to_srgb
from bcn_keras.images.tiff import MAX_PIXELS, read_tiff

Source: TypeAlias = str | bytes | Image.Image | np.ndarray

MAX_FILE_BYTES = 2**30
JPEG_START = b"\xff\xd8\xff"
JPEG_END = b"\xff\xd9"
PNG_BIT_DEPTH_OFFSET = 24
# Bytes that a JPEG decoder takes for pixels if it still lacks some, whichever restart it awaits.
JPEG_NOISE = b"".join(bytes([*range(7, 255, 5), 0xFF, 0xD0 + n % 8]) for n in range(9))
CUT_BY_PILLOW = "Pillow may have cut or misread a picture of more than 8 bits, so give its path"
_REWIND_LOCK = threading.Lock()  # A caller may give one PIL picture many times.

pi_heif.register_heif_opener()
# Pillow refuses at twice this setting, and below that only warns.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
logging.getLogger("imagecodecs").setLevel(logging.ERROR)


class UnreadableError(Exception):
    """The error for a picture that cannot be used. Its message says why in a few words."""


def read_file(path: str) -> bytes:
    """Returns a file's bytes.

    Raises:
        UnreadableError: If it cannot be read, is no regular file, or is empty or too large.
    """
    try:
        status = os.stat(file_of(path))
        if not stat.S_ISREG(status.st_mode):  # To read a pipe would wait for ever.
            raise UnreadableError("not a regular file")
        if status.st_size > MAX_FILE_BYTES and file_of(path) == path:
            raise UnreadableError("over the limit of 1 GB")
        with open_bytes(path) as file:
            contents = file.read()
    except (OSError, ValueError) as error:
        raise UnreadableError(getattr(error, "strerror", "not a path").lower()) from None
    if not contents:
        raise UnreadableError("empty file")
    return contents


def decode(
    source: Source, value_range: ValueRange | None = None, box: Box = (), min_side: int = 0
) -> Decoded:
    """Returns the first frame as upright 8-bit sRGB, with any transparency on a plain background.

    Args:
        source: The picture. An array is (height, width, channels).
        value_range: The values of black and white in the data set's pictures of more than 8 bits.
        box: The part to keep.
        min_side: If set, a JPEG may be decoded at a smaller scale that keeps this many pixels a
            side. That is faster but moves a model's scores, so no answer is made from it. Most
            of a large JPEG's time goes on its entropy code, which no smaller scale skips.

    Raises:
        UnreadableError: With what is wrong.
    """
    source = read_file(source) if isinstance(source, str) else source
    try:
        picture, extent, note = _decode_to_8_bits(source, value_range, 0 if box else min_side)
        background = "black" if picture.format == "GIF" else "white"  # As the SavedModel must.
        # A step at a time, so that a large photo is never held more than twice.
        if isinstance(source, Image.Image):  # The caller's picture stays as it is.
            picture = ImageOps.exif_transpose(picture)
        else:
            ImageOps.exif_transpose(picture, in_place=True)
        picture = to_srgb(picture)
        if picture.mode == "RGBA":
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, background), picture)
            picture = picture.convert("RGB")
        return Decoded(cut_out(picture, box) if box else picture, extent, note)
    except UnidentifiedImageError:
        raise UnreadableError("not a picture") from None
    except MemoryError:
        raise UnreadableError("too large for the memory") from None
    except Exception as error:  # Each of Pillow's decoders fails in a way of its own.
        raise UnreadableError(first_line(error)) from None


def _decode_to_8_bits(
    source: bytes | Image.Image | np.ndarray, value_range: ValueRange | None, min_side: int
) -> Decoded:
    """Decodes any source to 8 bits. Its orientation and colour profile are not yet applied."""
    if isinstance(source, np.ndarray):
        return _from_samples(source, value_range, {})
    if not isinstance(source, Image.Image):
        return _from_bytes(source, value_range, min_side)
    contents = _contents_if_unloaded(source)
    if contents:
        return _from_bytes(contents, value_range, min_side)
    decoded = _from_pillow(source, value_range)
    if _may_have_lost_bits(source, value_range):
        return decoded._replace(note=CUT_BY_PILLOW)
    return decoded


def _from_bytes(contents: bytes, value_range: ValueRange | None, min_side: int) -> Decoded:
    """Decodes a file with Pillow, or with another library where Pillow would lose bits."""
    if contents.startswith(JPEG_START):
        return Decoded(_read_jpeg(contents, min_side))
    tiff = read_tiff(contents, value_range)
    if tiff is not None:
        return tiff
    opened = Image.open(io.BytesIO(contents))
    opened.load()
    if opened.format == "PNG" and contents[PNG_BIT_DEPTH_OFFSET] == 16:
        # Pillow keeps only the top byte of colour.
        samples = np.atleast_3d(imagecodecs.png_decode(contents))
        return _from_samples(samples, value_range, opened.info)
    return _from_pillow(opened, value_range)


def _contents_if_unloaded(picture: Any) -> bytes | None:
    """Returns the file of a PNG or TIFF that is open and untouched, since Pillow may drop bits."""
    if picture.format not in ("PNG", "TIFF") or not picture.tile or picture.tell():
        return None
    with _REWIND_LOCK:
        picture.fp.seek(0)
        return picture.fp.read()


def _may_have_lost_bits(picture: Any, value_range: ValueRange | None) -> bool:
    """Returns whether a picture that Pillow has loaded may have had more than 8 bits.

    A loaded PNG no longer shows its depth, so it is suspected if the data set has a value range.
    """
    if picture.format == "TIFF":
        return max(picture.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))) > 8
    return bool(value_range) and picture.format == "PNG" and picture.mode in ("RGB", "RGBA")


def _from_pillow(picture: Image.Image, value_range: ValueRange | None) -> Decoded:
    """Scales a deep grey PIL picture to 8 bits, and leaves any other as it is."""
    if picture.mode.startswith(("I", "F")):  # Pillow would clip deep grey, and not scale it.
        return _from_samples(np.asarray(picture)[..., None], value_range, picture.info)
    return Decoded(picture)


def _from_samples(samples: np.ndarray, value_range: ValueRange | None, info: Any) -> Decoded:
    """Makes a picture of (height, width, channels), with the EXIF and profile in `info`."""
    alpha = samples[..., -1] if samples.shape[-1] in (2, 4) else None
    colour = samples if alpha is None else samples[..., :-1]
    white = 255 if samples.dtype == np.uint8 else None
    decoded = to_8_bits(colour, value_range, alpha=alpha, white=white)
    decoded.picture.info = {key: info[key] for key in ("exif", "icc_profile") if key in info}
    return decoded


def _read_jpeg(contents: bytes, min_side: int) -> Image.Image:
    """Decodes a JPEG, which may lack its end marker but no more.

    Such a file is whole if what follows it changes no pixel.
    """
    try:
        return _decode_jpeg(contents, min_side)
    except OSError:
        body = contents.removesuffix(JPEG_END[:1])
        picture = _decode_jpeg(body + JPEG_END, min_side=0)
        with_noise = _decode_jpeg(body + JPEG_NOISE + JPEG_END, min_side=0)
        if picture.tobytes() != with_noise.tobytes():
            raise
        return picture


def _decode_jpeg(contents: bytes, min_side: int) -> Image.Image:
    picture = Image.open(io.BytesIO(contents))
    if min_side:
        picture.draft(None, (min_side, min_side))
    picture.load()
    return picture
