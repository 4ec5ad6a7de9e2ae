"""Copies of pictures that Pillow makes once, in the cache or in memory, for TensorFlow to read.

TensorFlow ignores EXIF and colour profiles, and reads no HEIC, TIFF or deep picture. A copy is
upright 8-bit sRGB, cut to its box, and no larger than training can make use of.
"""

import dataclasses
import functools
import io
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from bcn_keras.common.cache import cache_entry, write_checked
from bcn_keras.common.console import progress
from bcn_keras.common.parallel import in_processes
from bcn_keras.dataset.pictures import open_picture, read_pixels
from bcn_keras.dataset.table import Record
from bcn_keras.images.augmentation import CROP_AREA_RANGE, CROP_ASPECT_RANGE, AugmentationSpec
from bcn_keras.images.decoding import Image, UnreadableError
from bcn_keras.images.framing import PictureSpec

VERSION = 1  # Rises when the same picture would get another copy.
SPARE_RESOLUTION = 2  # With so many times the model's pixels, to resize twice does no harm.
CONVERTED_JPEG = {"quality": 95, "subsampling": "4:4:4"}
SHRUNK_JPEG = {"quality": 85}


class CopyOrder(NamedTuple):
    """A picture to copy, with the copy's (height, width) and, if it is not for memory, its file."""

    picture: Record
    size: tuple[int, int]
    file: str = ""


@dataclasses.dataclass(frozen=True)
class CopyRule:
    """How the copies of a job are made.

    Attributes:
        side: The most pixels on a copy's shorter side. It is `None` where no random crop is taken,
            and a copy is framed as the model sees it.
        shrinks: Whether the user has asked for `side`, so that every larger picture is copied.
    """

    spec: PictureSpec
    side: int | None
    shrinks: bool

    @classmethod
    def of(cls, spec: PictureSpec, augmenting: AugmentationSpec) -> Self:
        """Returns the rule whose copies have all the pixels that the smallest crop needs."""
        side = None
        if augmenting.crops:
            factor = SPARE_RESOLUTION / spec.crop_fraction
            if augmenting.augmentation == "resized_crop":
                factor = (CROP_AREA_RANGE[0] * CROP_ASPECT_RANGE[0]) ** -0.5
            side = augmenting.shrink_to or math.ceil(factor * spec.image_size)
        return cls(spec, side, shrinks=bool(augmenting.shrink_to))

    @property
    def is_framed(self) -> bool:
        """Whether a copy is the model's input already."""
        return self.side is None

    def sizes_of_copies(self, sizes: np.ndarray) -> np.ndarray:
        """Returns the (height, width) of the copy of each picture of these `sizes`."""
        if self.side is None:
            return np.full_like(sizes, self.spec.image_size)
        scales = np.minimum(self.side / sizes.min(axis=1, keepdims=True), 1)
        return np.round(sizes * scales).astype(sizes.dtype)

    def folder(self) -> Path:
        """Returns the cache entry of the copies' files."""
        return cache_entry("copies", VERSION, self)

    def suffix(self, is_lossy: bool) -> str:
        """Returns the suffix of a copy's file. It loses no detail unless its original has."""
        return ".jpg" if not self.is_framed and (is_lossy or self.shrinks) else ".png"

    def make(self, orders: Sequence[CopyOrder]) -> Iterator[np.ndarray | UnreadableError | None]:
        """Makes the copies on all cores. Yields for each its pixels, or `None` if it has a file."""
        copies = in_processes(functools.partial(_make_copies, self), orders)
        return iter(progress("Preparing", len(orders), iterable=copies))


def _make_copies(
    rule: CopyRule, orders: list[CopyOrder]
) -> list[np.ndarray | UnreadableError | None]:
    results: list[np.ndarray | UnreadableError | None] = []
    for order in orders:
        try:
            pixels = _pixels_of_copy(rule, order)
        except UnreadableError as error:
            results.append(UnreadableError(str(error)))
            continue
        if order.file:
            write_checked(Path(order.file), _encoded(pixels, order.file, rule))
        results.append(None if order.file else pixels)
    return results


def _pixels_of_copy(rule: CopyRule, order: CopyOrder) -> np.ndarray:
    if rule.is_framed:
        return read_pixels(order.picture, rule.spec)
    height, width = order.size
    picture = open_picture(order.picture, rule.spec, min_side=min(height, width)).picture
    return np.asarray(picture.resize((width, height), Image.Resampling.LANCZOS))


def _encoded(pixels: np.ndarray, file: str, rule: CopyRule) -> bytes:
    """Returns the contents of a copy's file, in the format that its suffix names."""
    contents = io.BytesIO()
    if os.path.splitext(file)[1] == ".png":
        Image.fromarray(pixels).save(contents, "PNG", compress_level=1)
    else:
        settings = SHRUNK_JPEG if rule.shrinks else CONVERTED_JPEG
        Image.fromarray(pixels).save(contents, "JPEG", **settings)
    return contents.getvalue()
