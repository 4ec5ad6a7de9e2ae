"""Decodes pictures for a run's model, and passes the unreadable ones around the model."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from bcn_keras.common.batches import Arrays
from bcn_keras.common.hardware import in_parallel
from bcn_keras.dataset.pictures import Picture
from bcn_keras.features.engine import DECODED_AHEAD
from bcn_keras.images.decoding import UnreadableError
from bcn_keras.images.framing import contrast

# Returns a picture's framed pixels and any note on its decoding, or raises `UnreadableError`.
PictureReader = Callable[[Picture], tuple[np.ndarray, str]]
# A picture's `logits`, `vector`, `contrast` and `note`, or the reason why it cannot be read.
PictureOutput = Arrays | UnreadableError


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


def read_inputs(
    pictures: Iterable[Picture], read: PictureReader
) -> Iterator[ModelInput | UnreadableError]:
    """Decodes the pictures on all cores, and yields each one's input or its error."""

    def try_to_read(picture: Picture) -> ModelInput | UnreadableError:
        try:
            pixels, note = read(picture)
        except UnreadableError as error:
            return UnreadableError(str(error))  # Without the traceback, which holds the file.
        return ModelInput(pixels, float(contrast(pixels[np.newaxis])[0]), note)

    return in_parallel(try_to_read, pictures, DECODED_AHEAD)


def apply_model(
    model: Callable[[Iterator[ModelInput]], Iterator[Arrays]],
    inputs: Iterable[ModelInput | UnreadableError],
) -> Iterator[PictureOutput]:
    """Runs the `model` on the readable inputs, and yields each output or error in order."""
    in_order, for_model = itertools.tee(inputs)  # The model reads ahead to fill its batches.
    outputs = model(picture for picture in for_model if isinstance(picture, ModelInput))
    for picture in in_order:
        if isinstance(picture, ModelInput):
            yield next(outputs) | {"contrast": picture.contrast, "note": picture.note}
        else:
            yield picture
