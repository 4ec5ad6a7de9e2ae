"""Plain copies of the pictures that TensorFlow cannot decode: TIFF, HEIC, AVIF and the like."""

import io
import warnings

import numpy as np
import pillow_heif
from PIL import Image, ImageOps

from bcn_keras.data.decoding import MAX_PIXELS

MAX_SHORTER_SIDE = 1024  # Over twice the papers' largest input.

pillow_heif.register_heif_opener()
# Pillow refuses at twice this setting, and below that only warns.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS // 2
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def to_plain_png(contents: bytes) -> bytes:
    """The first frame as upright 8-bit RGB, with any transparency laid on white."""
    with Image.open(io.BytesIO(contents)) as opened:
        picture = ImageOps.exif_transpose(opened)
    if picture.mode.startswith(("I", "F")):  # Pillow would clip deep grey, not scale it.
        depth = np.asarray(picture, np.float32)
        white = 65535 if picture.mode.startswith("I;16") else max(depth.max(), 1)
        picture = Image.fromarray((np.clip(depth / white, 0, 1) * 255).round().astype(np.uint8))
    if picture.has_transparency_data:
        backdrop = Image.new("RGBA", picture.size, "white")
        picture = Image.alpha_composite(backdrop, picture.convert("RGBA"))
    picture = picture.convert("RGB")
    if min(picture.size) > MAX_SHORTER_SIDE:
        picture = ImageOps.cover(picture, (MAX_SHORTER_SIDE, MAX_SHORTER_SIDE))
    picture.info.clear()
    png = io.BytesIO()
    picture.save(png, "PNG", compress_level=1)
    return png.getvalue()
