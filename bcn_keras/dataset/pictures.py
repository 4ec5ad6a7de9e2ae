"""Opening the pictures that records name, or that a Python caller holds."""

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
    if isinstance(picture, Record):
        return picture.path
    return picture if isinstance(picture, str) else str(getattr(picture, "filename", ""))


def open_picture(picture: Picture, spec: PictureSpec, min_side: int = 0) -> Decoded:
    """Like `decode`. A record's file must still hold the picture that it did."""
    if not isinstance(picture, Record):
        return decode(picture, spec.levels, min_side=min_side)
    if picture.problem:
        raise UnreadableError(picture.problem)
    contents = read_file(picture.path)
    if picture.digest and picture.digest != picture_digest(contents):
        raise UnreadableError(REPLACED)
    return decode(contents, spec.levels, picture.box, min_side)


def read_pixels(picture: Picture, spec: PictureSpec) -> np.ndarray:
    """The model's input. It raises `UnreadableError`."""
    return framed(open_picture(picture, spec).picture, spec)


def glance_at(
    pictures: Iterable[Picture], spec: PictureSpec, look: Callable[[Image.Image], Result]
) -> Iterator[Result | None]:
    """What `look` makes of each, decoded quickly for `spec`. `None` for one that cannot be read."""

    def glance(picture: Picture) -> Result | None:
        try:
            return look(open_picture(picture, spec, spec.image_size).picture)
        except UnreadableError:
            return None

    return in_parallel(glance, pictures)


def contrasts(pictures: Dataset, spec: PictureSpec) -> Iterator[float]:
    """Each picture's `contrast`. One that has gone since it was checked is not taken for blank."""

    def of(picture: Record) -> float:
        try:
            return float(contrast(read_pixels(picture, spec)[None])[0])
        except UnreadableError:
            return np.inf

    return in_parallel(of, pictures.records())


def sample_sizes(dataset: Dataset) -> tuple[tuple[int, int], ...]:
    """The (width, height) of a few training pictures. Very large ones are given smaller."""
    train = dataset.split("train")
    sample = train.take(slice(None, None, max(len(train) // SIZES_SAMPLED, 1))).records()
    return tuple(filter(None, glance_at(sample, PictureSpec(512), lambda picture: picture.size)))


def warn_of_notes(notes: Iterable[tuple[str, str]]) -> None:
    """Takes each picture's name and its `note`."""
    by_note = defaultdict(list)
    for name, note in notes:
        by_note[note].append(name or "a picture")
    for note in by_note.keys() - {""}:
        caveat(f"The answer for {some(by_note[note], 3)} may be off: {note}.")
