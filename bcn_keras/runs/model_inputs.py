"""Passes the pictures that cannot be read around a run's model."""

import collections
from collections.abc import Callable, Iterable, Iterator, Sequence

from bcn_keras.common.batches import Arrays
from bcn_keras.dataset.pictures import ModelInput, Picture
from bcn_keras.images.decoding import UnreadableError

# Decodes pictures, and gives each one's input or the reason why it has none.
PictureReader = Callable[[Sequence[Picture]], Iterable[ModelInput | UnreadableError]]
# A picture's `logits`, `vector`, `contrast` and `note`, or the reason why it cannot be read.
PictureOutput = Arrays | UnreadableError


def apply_model(
    model: Callable[[Iterator[ModelInput]], Iterator[Arrays]],
    inputs: Iterable[ModelInput | UnreadableError],
) -> Iterator[PictureOutput]:
    """Runs the `model` on the readable inputs, and yields each output or error in order."""
    # The model reads ahead to fill its batches. The others wait here, without their pixels.
    waiting = collections.deque[ModelInput | UnreadableError]()

    def readable() -> Iterator[ModelInput]:
        for picture in inputs:
            if isinstance(picture, ModelInput):
                waiting.append(picture._replace(pixels=None))
                yield picture
            else:
                waiting.append(picture)

    for output in model(readable()):
        picture = waiting.popleft()
        while isinstance(picture, UnreadableError):
            yield picture
            picture = waiting.popleft()
        yield output | {"contrast": picture.contrast, "note": picture.note}
    yield from (error for error in waiting if isinstance(error, UnreadableError))
