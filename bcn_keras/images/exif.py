"""Reads from a photo's EXIF when it was taken, and with which camera."""

import contextlib
import datetime
import os
import struct

from PIL import ExifTags

from bcn_keras.common.shards import file_of, open_bytes
from bcn_keras.images.decoding import Image

# By the start of the note: where the time lies, its layout, and the fields after the hour.
RECONYX_TIMES = {
    b"\x01\xf1": (22, "<6H", ("month", "day", "year")),  # HyperFire.
    b"\xf1\x01": (22, ">6H", ("month", "day", "year")),
    b"RECONYXUF": (0x3B, "<5BH", ("day", "month", "year")),  # UltraFire.
    b"RECONYXH2": (0x3E, "<6H", ("day", "month", "year")),  # HyperFire 2.
}


def time_taken(path: str) -> datetime.datetime | None:
    """Returns the time in a photo's EXIF, if any. The file's own only tells when it was copied."""
    if not os.path.isfile(file_of(path)):
        return None
    # Each of Pillow's decoders fails in a way of its own, and an unset clock writes zeros.
    with contextlib.suppress(Exception), open_bytes(path) as file, Image.open(file) as picture:
        exif = picture.getexif()
        details = exif.get_ifd(ExifTags.IFD.Exif)
        original = details.get(ExifTags.Base.DateTimeOriginal)
        noted = None if original else _time_in_makers_note(details.get(ExifTags.Base.MakerNote))
        if noted:
            return noted
        written = (original or exif[ExifTags.Base.DateTime]).strip("\0 ")
        return datetime.datetime.fromisoformat(written[:10].replace(":", "-") + written[10:19])
    return None


def _time_in_makers_note(note: object) -> datetime.datetime | None:
    """Returns the time that a Reconyx camera keeps in its maker's note, and often nowhere else."""
    for start, (offset, layout, fields) in RECONYX_TIMES.items():
        if isinstance(note, bytes) and note.startswith(start):
            with contextlib.suppress(struct.error, ValueError):
                numbers = struct.unpack_from(layout, note, offset)
                time = dict(zip(("second", "minute", "hour", *fields), numbers, strict=True))
                return datetime.datetime(**time)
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
