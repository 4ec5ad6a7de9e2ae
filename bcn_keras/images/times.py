"""When a photo was taken, by its camera's clock."""

import contextlib
import datetime
import os

from PIL import ExifTags

from bcn_keras.images.decoding import Image


def time_taken(path: str) -> datetime.datetime | None:
    """From its EXIF. The file's own time would only tell when it was copied."""
    if not os.path.isfile(path):
        return None
    # Each of Pillow's decoders fails in a way of its own, and an unset clock writes zeros.
    with contextlib.suppress(Exception), Image.open(path) as picture:
        exif = picture.getexif()
        original = exif.get_ifd(ExifTags.IFD.Exif).get(ExifTags.Base.DateTimeOriginal)
        written = (original or exif[ExifTags.Base.DateTime]).strip("\0 ")
        return datetime.datetime.fromisoformat(written[:10].replace(":", "-") + written[10:19])
    return None
