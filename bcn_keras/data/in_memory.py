"""Pictures as a Python caller holds them. Each is encoded, so that all are read alike."""

import io
import os
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from PIL import Image, ImageOps

from bcn_keras.data.dataset import Record
from bcn_keras.data.depth import Shown
from bcn_keras.data.picture_settings import PictureSettings
from bcn_keras.data.pixels import UnreadableError, decode_picture, framed, read_file
from bcn_keras.data.settings import ImagesSettings
from bcn_keras.data.sources.images import LIST_SUFFIXES, list_images
from bcn_keras.errors import UserError

Images: TypeAlias = str | os.PathLike[str] | Image.Image | np.ndarray | Iterable[Any]
Picture: TypeAlias = str | Record | Image.Image | bytes


def each_picture(images: Images) -> Iterator[Picture]:
    """Paths and PIL pictures. A path that names no file stays, and gets its error later."""
    if isinstance(images, str | os.PathLike):
        path = os.fspath(images)
        is_list = os.path.isfile(path) and path.lower().endswith(LIST_SUFFIXES)
        is_many = os.path.isdir(os.path.expanduser(path)) or is_list or "*" in path
        yield from list_images(ImagesSettings(path)) if is_many else [path]
    elif isinstance(images, Record | Image.Image):
        yield images
    elif hasattr(images, "shape") and (array := np.asarray(images)).dtype.kind in "uif":
        yield from map(_from_array, array if array.ndim == 4 else [array])
    elif isinstance(images, Iterable) and not isinstance(images, bytes):
        for each in images:
            yield from each_picture(each)
    else:
        raise UserError(
            f"A picture must be a path, a PIL picture or an array, not {type(images).__name__}."
        )


def _from_array(array: np.ndarray) -> Image.Image:
    if not (array.size and (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4)))):
        raise UserError(f"A picture's shape must be (height, width, channels), not {array.shape}.")
    if array.dtype.kind == "f" and array.max() <= 1:
        array = 255 * array
    if not (array.min() >= 0 and array.max() < 255.5):
        raise UserError("A picture's values must run from 0 to 255. Do not normalise them.")
    return Image.fromarray(
        np.rint(array[..., 0] if array.shape[2:] == (1,) else array).astype(np.uint8)
    )


def name_of(picture: Picture) -> str:
    if isinstance(picture, Record):
        return picture.path
    return picture if isinstance(picture, str) else str(getattr(picture, "filename", ""))


def decoded(picture: Picture, settings: PictureSettings) -> Shown:
    """At no more pixels than `settings` need. It raises `UnreadableError`."""
    if not isinstance(picture, Record):
        return decode_picture(contents_of(picture), settings)
    if picture.problem:
        raise UnreadableError(picture.problem)
    return decode_picture(contents_of(picture.path), settings, picture.box)


def read_pixels(picture: Picture, settings: PictureSettings) -> np.ndarray:
    return framed(decoded(picture, settings).picture, settings)


def contents_of(picture: str | Image.Image | bytes) -> bytes:
    """A PIL picture is encoded without loss."""
    if not isinstance(picture, Image.Image):
        return picture if isinstance(picture, bytes) else read_file(picture)
    upright, file = ImageOps.exif_transpose(picture), io.BytesIO()
    kind = "TIFF" if upright.mode in ("CMYK", "F", "I", "YCbCr", "LAB") else "PNG"
    upright.save(file, kind, compress_level=0)
    return file.getvalue()
