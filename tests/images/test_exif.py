"""The time that a photo was taken."""

import datetime
import struct

import pytest
from PIL import ExifTags, Image

from bcn_keras.images.exif import time_taken

HYPERFIRE = (0xF101, *[0] * 10, 5, 30, 4, 6, 21, 2023)


@pytest.mark.parametrize(
    "note",
    [
        struct.pack("<17H", *HYPERFIRE),
        struct.pack(">17H", *HYPERFIRE),
        b"RECONYXUF".ljust(0x3B, b"\0") + struct.pack("<5BH", 5, 30, 4, 21, 6, 2023),
        b"RECONYXH2".ljust(0x3E, b"\0") + struct.pack("<6H", 5, 30, 4, 21, 6, 2023),
    ],
)
def test_a_reconyx_camera_has_it_in_the_makers_note(tmp_path, note):
    times = []
    for contents in (note, note[:-4]):
        exif = Image.Exif()
        exif[ExifTags.IFD.Exif] = {ExifTags.Base.MakerNote: contents}
        Image.new("RGB", (4, 4)).save(tmp_path / "a.jpg", exif=exif)
        times.append(time_taken(str(tmp_path / "a.jpg")))
    assert times == [datetime.datetime(2023, 6, 21, 4, 30, 5), None]
