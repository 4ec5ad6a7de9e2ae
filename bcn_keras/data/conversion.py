"""Plain copies of the pictures that TensorFlow cannot decode, or not as a viewer does."""

import io
import logging
import warnings
from typing import NamedTuple

import imagecodecs
import numpy as np
import pillow_heif
from PIL import Image, ImageOps

from bcn_keras.data.boxes import Box, cut_out
from bcn_keras.data.depth import Shown, to_8_bits
from bcn_keras.data.limits import MAX_PIXELS
from bcn_keras.data.profiles import changes_colours, to_srgb
from bcn_keras.data.tiff import read_tiff

MAX_SHORTER_SIDE = 1024  # Over twice the papers' largest input.
JPEG_START, JPEG_END = b"\xff\xd8\xff", b"\xff\xd9"
NATIVE_STARTS = (JPEG_START, b"\x89PNG", b"GIF8", b"RIFF", b"BM")  # What TensorFlow decodes.
# Bytes that a JPEG decoder takes for pixels if it still lacks some, whichever restart it awaits.
JPEG_NOISE = b"".join(bytes([*range(7, 255, 5), 0xFF, 0xD0 + n % 8]) for n in range(9))

pillow_heif.register_heif_opener()
# Pillow refuses at twice this setting, and below that only warns.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
logging.getLogger("imagecodecs").setLevel(logging.ERROR)


class Converted(NamedTuple):
    """`is_guess` says that the file left open which value is white."""

    png: bytes
    is_guess: bool


def needs_conversion(contents: bytes) -> bool:
    """Whether TensorFlow's decoding, if it succeeds, is not enough."""
    try:
        with Image.open(io.BytesIO(contents), formats=("JPEG", "PNG", "WEBP")) as picture:
            return _is_deep_png(contents) or changes_colours(picture)
    except Exception:  # What is wrong with it shows when it is decoded.
        return False


def convert(contents: bytes, box: Box = ()) -> Converted:
    picture, is_guess = _copy(contents, box)
    picture.info.clear()
    png = io.BytesIO()
    picture.save(png, "PNG", compress_level=1)
    return Converted(png.getvalue(), is_guess)


def as_trained(contents: bytes, min_side: int, box: Box = ()) -> Shown:
    """The picture that `decoding.decode` gives, of the file itself or of its plain copy."""
    if contents.startswith(NATIVE_STARTS) and not (box or needs_conversion(contents)):
        return _shown(contents, min_side, "black" if contents.startswith(b"GIF8") else "white")
    return _copy(contents, box)


def _copy(contents: bytes, box: Box) -> Shown:
    # A small box needs every pixel, and may be given in them.
    picture, is_guess = _shown(contents, MAX_PIXELS if box else MAX_SHORTER_SIDE)
    picture = cut_out(picture, box) if box else picture
    if min(picture.size) > MAX_SHORTER_SIDE:
        picture = ImageOps.cover(picture, (MAX_SHORTER_SIDE, MAX_SHORTER_SIDE))
    return Shown(picture, is_guess)


def _shown(contents: bytes, min_side: int, ground: str = "white") -> Shown:
    """The first frame as upright 8-bit sRGB, with any transparency laid on `ground`."""
    picture, is_guess = read_tiff(contents) or _read(contents, min_side)
    ImageOps.exif_transpose(picture, in_place=True)
    picture = to_srgb(picture)
    if picture.mode == "RGBA":
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, ground), picture)
    return Shown(picture.convert("RGB"), is_guess)


def to_plain_png(contents: bytes) -> bytes:
    return convert(contents).png


def _read(contents: bytes, min_side: int) -> Shown:
    if contents.startswith(JPEG_START):
        return Shown(_read_jpeg(contents, min_side))
    opened = Image.open(io.BytesIO(contents))
    opened.load()
    if _is_deep_png(contents):  # Pillow keeps only the top byte of deep colour.
        samples = np.atleast_3d(imagecodecs.png_decode(contents))
    elif opened.mode.startswith(("I", "F")):  # Pillow would clip deep grey, not scale it.
        samples = np.asarray(opened)[..., None]
    else:
        return Shown(opened)
    has_alpha = samples.shape[-1] in (2, 4)
    shown = to_8_bits(samples[..., :-1], samples[..., -1]) if has_alpha else to_8_bits(samples)
    shown.picture.info = {key: opened.info[key] for key in {"exif", "icc_profile"} & {*opened.info}}
    return shown


def _is_deep_png(contents: bytes) -> bool:
    return contents.startswith(b"\x89PNG") and contents[24:25] == b"\x10"


def _read_jpeg(contents: bytes, min_side: int) -> Image.Image:
    """One that lacks only its end marker is whole: what follows it changes no pixel."""
    try:
        return _decode_jpeg(contents, min_side)
    except OSError:
        body = contents.removesuffix(JPEG_END[:1])
        endings = (JPEG_END, JPEG_NOISE + JPEG_END)
        side = max(min_side, MAX_SHORTER_SIDE)
        picture, other = (_decode_jpeg(body + end, side) for end in endings)
        if picture.tobytes() != other.tobytes():
            raise
        return picture


def _decode_jpeg(contents: bytes, min_side: int) -> Image.Image:
    picture = Image.open(io.BytesIO(contents))
    picture.draft(None, (min_side, min_side))
    picture.load()
    return picture
