"""Reads from a photo's EXIF when it was taken, and with which camera."""

import contextlib
import datetime
import os

from PIL import ExifTags

from bcn_keras.common.shards import file_of, open_bytes
from bcn_keras.images.decoding import Image


def time_taken(path: str) -> datetime.datetime | None:
    """Returns the time in a photo's EXIF, if any. The file's own only tells when it was copied."""
    if not os.path.isfile(file_of(path)):
        return None
    # Each of Pillow's decoders fails in a way of its own, and an unset clock writes zeros.
    with contextlib.suppress(Exception), open_bytes(path) as file, Image.open(file) as picture:
        exif = picture.getexif()
        original = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal)
        written = (original or exif[ExifTags.Base.DateTime]).strip("\0 ")
        return datetime.datetime.fromisoformat(written[:10].replace(":", "-") + written[10:19])
    return None


def camera_of(path: str) -> str:
    """Gives the camera's make, model and serial number, as far as the photo's EXIF has them."""
    if not os.path.isfile(file_of(path)):
        return ""
    with contextlib.suppress(Exception), open_bytes(path) as file, Image.open(file) as picture:
        exif = picture.getexif()
        serial = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.BodySerialNumber)
        names = exif.get(ExifTags.Base.Make), exif.get(ExifTags.Base.Model), serial
        return " ".join(str(name).strip("\0 ") for name in names if name)
    return ""
