"""From a picture's file to the model's input, without TensorFlow, which takes seconds to load.

It gives the pixels that `transforms.prepare` gives for a checked file.
"""

import contextlib
import math
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, UnidentifiedImageError

from bcn_keras.data.boxes import Box
from bcn_keras.data.conversion import as_trained
from bcn_keras.data.depth import Shown
from bcn_keras.data.limits import MAX_FILE_BYTES
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.errors import first_line


class UnreadableError(Exception):
    """Says in a few words what is wrong with a picture."""


def read_file(path: str) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # To read a pipe would wait for ever.
            raise UnreadableError("not a regular file")
        if status.st_size > MAX_FILE_BYTES:
            raise UnreadableError("over the limit of 1 GB")
        contents = Path(path).read_bytes()
    except (OSError, ValueError) as error:
        raise UnreadableError(getattr(error, "strerror", "not a path").lower()) from None
    if not contents:
        raise UnreadableError("empty file")
    return contents


@contextlib.contextmanager
def decoding() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise UnreadableError("not a picture") from None
    except Exception as error:  # Each of Pillow's decoders fails in a way of its own.
        raise UnreadableError(first_line(error)) from None


def decode_picture(contents: bytes, settings: PictureSettings, box: Box = ()) -> Shown:
    with decoding():
        return as_trained(contents, math.ceil(settings.image_size / settings.crop_fraction), box)


def framed(picture: Image.Image, settings: PictureSettings) -> np.ndarray:
    """Float32 RGB from 0 to 255."""
    size, shape = settings.image_size, np.array(picture.size)
    whole = np.full(2, shape.min()) if settings.framing == "crop" else shape
    extent = np.ceil(whole.astype(np.float32) * np.float32(settings.crop_fraction)).astype(int)
    corner = (shape - extent + 1) // 2
    kept = picture.crop((*corner, *corner + extent))
    if settings.framing != "pad":
        return _resized(kept, size, size)

    width, height = np.round(size * extent / extent.max()).astype(int).clip(1)
    inner = _resized(kept, width, height)
    edge = np.concatenate([inner[0], inner[-1], inner[:, 0], inner[:, -1]])
    pixels = np.full((size, size, 3), np.sort(edge, axis=0)[len(edge) // 2])
    top, left = (size - height) // 2, (size - width) // 2
    pixels[top : top + height, left : left + width] = inner
    return pixels


def _resized(picture: Image.Image, width: int, height: int) -> np.ndarray:
    """Each channel as floats, which Pillow does not round."""
    planes = (
        x.convert("F").resize((width, height), Image.Resampling.BILINEAR) for x in picture.split()
    )
    return np.dstack(list(map(np.asarray, planes)))
