"""How a picture's file is encoded, which decides whether TensorFlow can read it as it is."""

import io
from typing import NamedTuple, Self

from PIL import ExifTags

from bcn_keras.images.containers import PNG_START, FileParts, split_file
from bcn_keras.images.decoding import JPEG_END, JPEG_START, PNG_BIT_DEPTH_OFFSET, Image
from bcn_keras.images.digests import change_of_view

# The markers of baseline, extended and progressive frames. Other kinds of JPEG are very rare.
COMMON_JPEG_FRAMES = (b"\xff\xc0", b"\xff\xc1", b"\xff\xc2")
TRANSPOSING_ORIENTATIONS = range(5, 9)
LANDMARK_BYTES = 8
MAX_LANDMARK_DISTANCE = 4096


class Encoding(NamedTuple):
    """The facts by which the input pipeline reads a picture. The cache stores them in this order.

    Attributes:
        height: The height of the upright picture, or of its box, in pixels.
        width: Its width.
        codec: `jpeg` or `png` if TensorFlow decodes the whole file to the pixels that Pillow
            gives. Otherwise it is empty.
        is_lossy: Whether the file is a JPEG, HEIC or AVIF, whose pixels are not exact anyway.
        landmark: A few of the file's bytes, in hexadecimal. They show at almost no cost whether
            it still holds the same picture.
        landmark_distance: How far before the end of the file they begin. It counts from there,
            since new keywords go in at the start.
    """

    height: int
    width: int
    codec: str
    is_lossy: bool
    landmark: str
    landmark_distance: int

    @classmethod
    def of(cls, contents: bytes, decoded: Image.Image, is_box: bool) -> Self:
        """Describes a file that has been `decoded`. A whole JPEG may have been so at any scale."""
        width, height = decoded.size
        codec = ""
        if not is_box and contents.startswith((JPEG_START, PNG_START)):
            with Image.open(io.BytesIO(contents)) as header:
                if contents.startswith(JPEG_START):
                    width, height = _upright_size(header)
                codec = _plain_codec(contents, header)
        distance = min(len(contents) // 3 + LANDMARK_BYTES, MAX_LANDMARK_DISTANCE)
        return cls(
            height=height,
            width=width,
            codec=codec,
            is_lossy=contents.startswith(JPEG_START) or contents[4:8] == b"ftyp",
            landmark=contents[-distance:][:LANDMARK_BYTES].hex(),
            landmark_distance=distance,
        )


def _upright_size(header: Image.Image) -> tuple[int, int]:
    if header.getexif().get(ExifTags.Base.Orientation) in TRANSPOSING_ORIENTATIONS:
        return header.height, header.width
    return header.size


def _plain_codec(contents: bytes, header: Image.Image) -> str:
    """Returns the codec of an opaque JPEG or PNG of 8 bits, with no turn or profile."""
    parts = split_file(contents)
    if header.mode not in ("L", "P", "RGB") or change_of_view(contents, parts):
        return ""
    if contents.startswith(JPEG_START):
        return "jpeg" if _is_common_and_whole(parts) else ""
    is_plain = contents[PNG_BIT_DEPTH_OFFSET] == 8 and not header.has_transparency_data
    return "png" if is_plain and parts.image_data[-1][4:8] == b"IEND" else ""


def _is_common_and_whole(jpeg: FileParts) -> bool:
    has_common_frame = any(piece[:2] in COMMON_JPEG_FRAMES for piece in jpeg.image_data)
    return has_common_frame and jpeg.image_data[-1][-2:] == JPEG_END
