"""How large a set's pictures are."""

import contextlib

from PIL import Image

from bcn_keras.data.index import Index

SAMPLE = 64


def sample_sizes(index: Index) -> tuple[tuple[int, int], ...]:
    """The (width, height) of a few training pictures, from their headers."""
    files, sizes = index.split("train").files, []
    for file in files[:: max(len(files) // SAMPLE, 1)]:
        with (
            contextlib.suppress(OSError, ValueError, Image.DecompressionBombError),
            Image.open(file) as picture,
        ):
            sizes.append(picture.size)
    return tuple(sizes)
