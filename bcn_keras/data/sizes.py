"""How large a set's pictures are."""

import contextlib
import os

from PIL import Image

from bcn_keras.data.dataset import Dataset

SAMPLE = 64


def sample_sizes(dataset: Dataset) -> tuple[tuple[int, int], ...]:
    """The (width, height) of a few training pictures, from their headers."""
    files, sizes = dataset.split("train").files, []
    for file in filter(os.path.isfile, files[:: max(len(files) // SAMPLE, 1)]):
        with (
            contextlib.suppress(OSError, ValueError, Image.DecompressionBombError),
            Image.open(file) as picture,
        ):
            sizes.append(picture.size)
    return tuple(sizes)
