"""Opens the pictures that records name, or that a Python caller holds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from bcn_keras.common.console import caveat, some
from bcn_keras.common.hardware import Result, in_parallel
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.images.decoding import Image, Source, UnreadableError, decode, read_file
from bcn_keras.images.depth import Decoded
from bcn_keras.images.digests import picture_digest
from bcn_keras.images.framing import PictureSpec, contrast, framed

Picture: TypeAlias = Record | Source

REPLACED = "the file holds another picture now"
SIZES_SAMPLED = 64


def name_of(picture: Picture) -> str:
    """Returns a picture's path, for its answer and for messages, or "" if it has none."""
    if isinstance(picture, Record):
        return picture.path
    if isinstance(picture, str):
        return picture
    return str(getattr(picture, "filename", ""))


def open_picture(picture: Picture, spec: PictureSpec, min_side: int = 0) -> Decoded:
    """Decodes a picture with the value range of `spec`. `min_side` is as for `decode`.

    Raises:
        UnreadableError: If it cannot be decoded, or if a record's file holds another picture than
            its digest says.
    """
    if not isinstance(picture, Record):
        return decode(picture, spec.levels, min_side=min_side)
    if picture.problem:
        raise UnreadableError(picture.problem)
    contents = read_file(picture.path)
    if picture.digest and picture.digest != picture_digest(contents):
        raise UnreadableError(REPLACED)
    return decode(contents, spec.levels, picture.box, min_side)


def read_pixels(picture: Picture, spec: PictureSpec) -> np.ndarray:
    """Decodes and frames a picture as the model's input, or raises `UnreadableError`."""
    return framed(open_picture(picture, spec).picture, spec)


def glance_at(
    pictures: Iterable[Picture], spec: PictureSpec, look: Callable[[Image.Image], Result]
) -> Iterator[Result | None]:
    """Yields what `look` makes of each picture, or `None` for one that cannot be read.

    The pictures are decoded in parallel, and a JPEG at the smallest scale that `spec` allows.
    """

    def glance(picture: Picture) -> Result | None:
        try:
            return look(open_picture(picture, spec, spec.image_size).picture)
        except UnreadableError:
            return None

    return in_parallel(glance, pictures)


def contrasts(pictures: Dataset, spec: PictureSpec) -> Iterator[float]:
    """Yields each picture's `contrast`.

    A picture that has gone since it was checked gets infinity, so that it is not taken for blank.
    """

    def measure(picture: Record) -> float:
        try:
            return float(contrast(read_pixels(picture, spec)[None])[0])
        except UnreadableError:
            return np.inf

    return in_parallel(measure, pictures.records())


def sample_sizes(dataset: Dataset) -> tuple[tuple[int, int], ...]:
    """Returns the (width, height) of a few training pictures. Very large ones are given smaller."""
    train = dataset.split("train")
    step = max(len(train) // SIZES_SAMPLED, 1)
    sample = train.take(slice(None, None, step)).records()
    sizes = glance_at(sample, PictureSpec(512), lambda picture: picture.size)
    return tuple(size for size in sizes if size is not None)


def warn_of_notes(notes: Iterable[tuple[str, str]]) -> None:
    """Warns once of each distinct `Decoded.note`, given each picture's (name, note)."""
    by_note = defaultdict(list)
    for name, note in notes:
        by_note[note].append(name or "a picture")
    for note in by_note.keys() - {""}:
        caveat(f"The answer for {some(by_note[note], 3)} may be off: {note}.")
