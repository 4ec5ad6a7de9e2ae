"""Opens the pictures that records name, or that a Python caller holds."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self, TypeAlias

import numpy as np

from bcn_keras.common.console import caveat, some
from bcn_keras.common.parallel import Result, in_lists, in_parallel, in_processes
from bcn_keras.dataset.inspection import REPLACED
from bcn_keras.dataset.table import Dataset, Record
from bcn_keras.images.boxes import blur, cut_out
from bcn_keras.images.decoding import Image, Source, UnreadableError, decode, read_file
from bcn_keras.images.depth import Decoded
from bcn_keras.images.digests import picture_digest
from bcn_keras.images.framing import PictureSpec, contrast, framed

Picture: TypeAlias = Record | Source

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


def open_for_showing(picture: Picture, spec: PictureSpec, min_side: int = 0) -> Decoded:
    """Does what `open_picture` does, and blurs any people, for a picture that others may see."""
    if not (isinstance(picture, Record) and picture.people):
        return open_picture(picture, spec, min_side)
    decoded = open_picture(picture._replace(box=()), spec)
    for person in picture.people:
        blur(decoded.picture, person)
    try:
        shown = cut_out(decoded.picture, picture.box) if picture.box else decoded.picture
    except ValueError as error:
        raise UnreadableError(str(error)) from None
    return decoded._replace(picture=shown)


def read_pixels(picture: Picture, spec: PictureSpec) -> np.ndarray:
    """Decodes and frames a picture as the model's input, or raises `UnreadableError`."""
    return framed(open_picture(picture, spec).picture, spec)


class ModelInput(NamedTuple):
    """A picture that is ready for the model.

    Attributes:
        pixels: The framed picture. `None` if its features are cached, so it was not decoded.
        contrast: How much its pixels vary. A blank frame has almost none.
        note: Why its answer may be off, such as an odd range of values. Usually empty.
        key: Its name in the cache, if it has one.
    """

    pixels: np.ndarray | None
    contrast: float
    note: str
    key: str = ""

    @classmethod
    def of(cls, decoded: Decoded, spec: PictureSpec) -> Self:
        """Frames a decoded picture, and measures its contrast."""
        pixels = framed(decoded.picture, spec)
        return cls(pixels, float(contrast(pixels[np.newaxis])[0]), decoded.note)


def read_inputs(
    pictures: Sequence[Picture], spec: PictureSpec, job_size: int = 0
) -> Iterator[ModelInput | UnreadableError]:
    """Decodes the pictures on all cores, and yields each one's input or its error.

    `job_size` is as for `in_processes`.
    """
    read = functools.partial(_read_inputs, spec=spec)
    if all(isinstance(picture, Record | str | bytes) for picture in pictures):
        return in_processes(read, pictures, job_size)
    # To send arrays to a process would take longer than to frame them.
    return itertools.chain.from_iterable(in_parallel(read, in_lists(pictures, 1)))


def _read_inputs(pictures: list[Picture], spec: PictureSpec) -> list[ModelInput | UnreadableError]:
    inputs: list[ModelInput | UnreadableError] = []
    for picture in pictures:
        try:
            inputs.append(ModelInput.of(open_picture(picture, spec), spec))
        except UnreadableError as error:
            inputs.append(UnreadableError(str(error)))  # Its traceback would hold the file.
    return inputs


def glance_at(
    pictures: Iterable[Picture],
    spec: PictureSpec,
    look: Callable[[Image.Image], Result],
    opened_by: Callable[[Picture, PictureSpec, int], Decoded] = open_picture,
) -> Iterator[Result | None]:
    """Yields what `look` makes of each picture, or `None` for one that cannot be read.

    The pictures are decoded in parallel, and a JPEG at the smallest scale that `spec` allows.
    """

    def glance(picture: Picture) -> Result | None:
        try:
            return look(opened_by(picture, spec, spec.image_size).picture)
        except UnreadableError:
            return None

    return in_parallel(glance, pictures)


def contrasts(pictures: Dataset, spec: PictureSpec) -> Iterator[float]:
    """Yields each picture's `contrast`.

    A picture that has gone since it was checked gets infinity, so that it is not taken for blank.
    """
    for picture in read_inputs(pictures.records(), spec):
        yield picture.contrast if isinstance(picture, ModelInput) else np.inf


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
